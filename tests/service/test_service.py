"""A real `autotune serve` on loopback, and its real client."""

import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pytest

import autotune
from autotune import lookup
from autotune.devices import select_gpu
from autotune.service import client
from autotune_db import Measurement, Store, StoreError, jsonl
from tests.store.conftest import engine_for, execute
from tests.store.factories import DECODE, H100, H100_PCIE, SM86, attention_winner, day, measurement, winner

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

TOKEN = "a-test-token"
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(autouse=True)
def _client_environment(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@contextmanager
def serving(location, *flags, token=TOKEN):
    command = [sys.executable, "-m", "autotune", "serve", "--port", "0", "--db", str(location), *flags]
    environment = os.environ | {"AUTOTUNE_TOKEN": token, "AUTOTUNE_TABLES": f"{location}-no-tables"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0], process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its URL. No test may change its database."""
    path = tmp_path_factory.mktemp("server") / "server.db"
    sizes = [attention_winner(SM86, problem={"seqlen": seqlen}) for seqlen in (512, 1024, 2048)]
    cards = [attention_winner(H100, nth=1), attention_winner(H100_PCIE, nth=2)]
    Store(path, writable=True).add([*sizes, *cards, measurement()])
    content = path.read_bytes()
    with serving(path, "--max-body", "1") as (url, _):
        yield url
    assert path.read_bytes() == content


def test_a_sweep_that_is_pushed_and_pulled_gives_the_same_config(cli, tmp_path, monkeypatch):
    arch = next(arch for arch in ("sm86", "sm89") if not select_gpu(arch).is_local)
    cli("sweep", "--gpu", arch, "--phase", "decode", "--head-dim", 32, "--seqlen", 256, "--trials", 2)
    problem = {"gpu": arch, "phase": "decode", "head_dim": 32, "seqlen": 256}
    swept, before = list(Store().contents()), autotune.best_config(**problem)

    with serving(tmp_path / "server.db") as (url, _):
        assert "winners: 1 added" in cli("db", "export", url)
        assert "winners: 0 added, 0 replaced, 1 unchanged" in cli("db", "export", url)
        served = httpx.get(f"{url}/v1/best", params=problem).json()
        monkeypatch.setenv("AUTOTUNE_DB", str(tmp_path / "pulled.db"))
        cli("db", "import", url)

    lookup.reload()
    assert (before.source, before.config) == ("compiled", served["config"])
    assert autotune.best_config(**problem) == before
    assert list(Store().contents()) == swept


def test_32_clients_lose_no_write(location):
    tls = httpx.create_ssl_context()  # unused, but slow for each client to make

    def push_three(number):
        with httpx.Client(base_url=url, headers=AUTHORIZED, timeout=120, verify=tls) as own:
            bodies = (b"".join(jsonl.dump([winner(3 * number + n), winner(-1, date=day(number))])) for n in range(3))
            return sum(own.post("/v1/results", content=body).json()["winners"]["added"] for body in bodies)

    with serving(location) as (url, _), ThreadPoolExecutor(32) as pool:
        assert sum(pool.map(push_three, range(32))) == 97

    winners = Store(location).winners()
    assert sorted(w.problem["size"] for w in winners) == list(range(-1, 96))
    assert winners[0] == winner(-1, date=day(31))  # of the writes that all made to one problem, the latest


@contextmanager
def commits_held_back(location):
    """Yields a test for whether a writer has written rows and now waits, unable to commit."""
    if "://" not in location:
        with closing(sqlite3.connect(location, isolation_level=None)) as reader:
            reader.executescript("BEGIN; SELECT * FROM autotune_winners;")
            yield Path(f"{location}-journal").exists
        return
    with engine_for(location).connect() as connection:
        connection.exec_driver_sql("BEGIN; LOCK TABLE autotune_winners IN SHARE MODE")  # measurements go in first
        yield lambda: execute(
            location, "SELECT 1 FROM pg_locks WHERE relation = 'autotune_winners'::regclass AND NOT granted"
        )
        connection.exec_driver_sql("ROLLBACK")


def test_a_server_killed_in_mid_push_keeps_none_of_it(location):
    push = [record(size) for record in (measurement, winner) for size in range(1, 300)]
    with serving(location) as (url, process), ThreadPoolExecutor(1) as pool:
        client.push(url, [winner(0)])
        with commits_held_back(location) as is_in_mid_push:
            pushing = pool.submit(client.push, url, push)
            while not is_in_mid_push():
                assert not pushing.done()
                time.sleep(0.02)
            process.kill()
            process.wait()
        with pytest.raises(StoreError, match="does not answer"):
            pushing.result()

    assert list(Store(location).contents()) == [winner(0)]
    assert Store(location, writable=True).merge(push).winners.added == 299


@pytest.mark.parametrize(
    ("asked", "source", "device"),
    [
        ({"gpu": "sm90", "device": H100_PCIE.name}, "measured", H100_PCIE),
        ({"gpu": "sm90", "device": H100.name, "batch": 2}, "nearest", H100),
        ({"gpu": "sm90", "device": "NVIDIA H200"}, "borrowed", H100),
        ({"gpu": "sm86"}, "compiled", SM86),
        ({"gpu": "sm86", "dtype": "fp16"}, "default", SM86),
    ],
)
def test_best(server, asked, source, device):
    answer = httpx.get(f"{server}/v1/best", params=DECODE | asked).json()
    assert (answer["source"], answer["device"]) == (source, device.label)


def test_an_op_that_the_server_was_started_with_is_looked_up_and_no_other(tmp_path):
    reference = f"{Path(__file__).parents[1] / 'tuning' / 'toy_op.py'}:SOUND"
    fields, config = {"size": 6400, "family": 0}, {"tile": 64, "warps": 2, "splits": 4}
    Store(path := tmp_path / "server.db", writable=True).add(
        [winner(kind={"family": 0}, problem=fields, config=config)]
    )
    (planted := tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with serving(path, "--op", reference) as (url, _):
        best = httpx.get(f"{url}/v1/best", params={"op": "toy", "gpu": "sm90", "set": ["size=4k", "family=0"]}).json()
        listed = httpx.get(f"{url}/v1/winners", params={"op": "toy", "set": "size=1,6400"}).json()
        assert (best["config"], [row["problem"] for row in listed]) == (config, [fields])
        assert "size 6400 family 0" in httpx.get(url, params={"op": "toy"}).text
        for route in ("/", "/v1/best", "/v1/winners"):
            refusal = httpx.get(url + route, params={"op": f"{planted}:op", "gpu": "sm90"})
            assert (refusal.status_code, "only attention, vllm-moe, toy" in refusal.text) == (400, True)
    assert not (tmp_path / "ran").exists()


def test_winners_are_filtered_and_paged(server):
    def seqlens(**parameters):
        return [row["problem"]["seqlen"] for row in httpx.get(f"{server}/v1/winners", params=parameters).json()]

    assert seqlens() == [512, 1024, 2048, 4096, 4096]
    assert seqlens(gpu="sm86", offset=1, limit=1) == [1024]
    assert seqlens(seqlen="512,2k") == [512, 2048]


def test_a_pull_of_one_architectures_winners(server):
    assert {record.device for record in client.pull(server, arch="sm90", winners_only=True)} == {H100, H100_PCIE}
    assert len(list(client.pull(server, arch="sm90", winners_only=False))) == 3


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/v1/best?head_dim=64&seqlen=1k", 422, "gpu"),
        ("/v1/best?gpu=sm86&head_dim=64", 400, "seqlen"),
        ("/v1/best?gpu=0&head_dim=64&seqlen=1k", 400, "architecture"),
        ("/v1/best?gpu=sm86&head_dim=64&seqlen=1k,2k", 400, "one value"),
        ("/v1/best?gpu=sm86&head_dim=64&seqlen=1k&op=json:loads", 400, "has no op"),
        ("/v1/winners?dtype=fp64", 400, "fp64"),
        ("/v1/winners?limit=0", 422, "limit"),
        ("/v1/results?head_dim=64", 422, "head_dim"),
    ],
)
def test_a_bad_question(server, path, status, cause):
    response = httpx.get(server + path)
    assert response.status_code == status
    assert cause in json.dumps(response.json()["detail"])


def test_a_bad_push_is_refused(server):
    good = b"".join(jsonl.dump([winner()]))

    def status(content, headers=AUTHORIZED):
        return httpx.post(f"{server}/v1/results", content=content, headers=headers).status_code

    assert status(good, {}) == status(good, {"Authorization": "Bearer é".encode()}) == 401
    assert status(good[:-5]) == status(good.replace(b'"version":1', b'"version":2')) == 400
    assert status(good.replace(b'"size":1', b'"size":' + b"[" * 100_000 + b"]" * 100_000)) == 400
    padded = good + b"\n" * 2**20
    assert status(padded) == status(iter([padded])) == 413  # with its length declared, and without


@pytest.mark.parametrize(("token", "cause"), [("wrong", "401: the token"), ("", "set AUTOTUNE_TOKEN")])
def test_the_client_explains_a_refusal(server, cli, monkeypatch, token, cause):
    Store(writable=True).add([winner()])
    monkeypatch.setenv("AUTOTUNE_TOKEN", token)
    assert cause in cli("db", "export", server, status=2)


def test_a_wrong_url_changes_nothing(server, cli, isolated_database):
    assert "404" in cli("db", "import", f"{server}/elsewhere", status=2)
    assert "--gpu" in cli("db", "import", f"{server}/v1/results?gpu=sm86", status=2)
    assert "no port" in cli("db", "import", f"http://127.0.0.1:{httpx.URL(server).port + 2**16}", status=2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        error = cli("db", "import", f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}", status=2)
    assert "does not answer" in error
    assert "secret" not in error
    assert not isolated_database.exists()


def test_the_front_page_and_the_description(server):
    assert H100_PCIE.name in httpx.get(server, timeout=60).text
    assert H100_PCIE.name not in httpx.get(server, params={"gpu": "sm86"}, timeout=60).text
    paths = httpx.get(f"{server}/openapi.json").json()["paths"]
    assert paths.keys() == {"/", "/v1/best", "/v1/winners", "/v1/results"}
    assert paths["/v1/results"]["post"]["security"]
    assert {"gpu", "kv_quant", "seqlen"} <= {parameter["name"] for parameter in paths["/v1/best"]["get"]["parameters"]}


def test_without_a_token_the_server_only_reads(tmp_path):
    path = tmp_path / "later.db"
    with serving(path, token="") as (url, _):
        with pytest.raises(StoreError, match="403: this server is read-only"):
            client.push(url, [winner()])
        assert not path.exists()
        Store(path, writable=True).add([winner()])
        assert list(client.pull(url, arch=None, winners_only=False)) == [winner()]
        path.write_text("damaged")
        refusal = httpx.get(f"{url}/v1/winners")
        assert (refusal.status_code, str(path) in refusal.text) == (503, False)


def test_messages_and_paths_are_shown_only_with_the_token(tmp_path):
    secret, path = "/home/someone/kernel.py", tmp_path / "server.db"
    failed = attention_winner(H100, nth=1, record_type=Measurement, status="crashed", message=secret, latency_us=None)
    Store(path, writable=True).add(records := [failed, attention_winner(H100, message=secret)])
    with serving(path) as (url, _):
        for route in ("/", "/v1/winners", "/v1/results", f"/v1/best?gpu=sm90&{httpx.QueryParams(DECODE)}"):
            callers = ({}, {"Authorization": "Bearer wrong"}, AUTHORIZED)
            answers = [httpx.get(url + route, headers=headers, timeout=120) for headers in callers]
            assert [(each.status_code, secret in each.text) for each in answers] == [(200, False)] * 2 + [(200, True)]
        httpx.post(f"{url}/v1/results", content=httpx.get(f"{url}/v1/results").content, headers=AUTHORIZED)
        assert list(client.pull(url, arch=None, winners_only=False)) == records
        path.write_text("damaged")
        assert [str(path) in httpx.get(url, headers=headers).text for headers in callers] == [False, False, True]


@pytest.mark.parametrize("route", ["/", "/v1/winners", "/v1/results", "/openapi.json"])
def test_on_loopback_only_its_own_names_are_answered(server, route):
    def status(host):
        return httpx.get(server + route, headers={"Host": host}, timeout=120).status_code

    assert status("other.example") == status("localhost.other.example:8642") == 400
    assert status("localhost:9000") == status("[::1]:8642") == 200


def test_a_proxys_name_can_be_allowed(cli, tmp_path):
    assert "no scheme or port" in cli("serve", "--allow-host", "https://tune.example", status=2)
    with serving(tmp_path / "server.db", "--allow-host", "Tune.example") as (url, _):
        answers = [httpx.get(f"{url}/v1/winners", headers={"Host": host}) for host in ("tune.example", "other.example")]
    assert [answer.status_code for answer in answers] == [200, 400]


def test_another_address_needs_a_token(cli, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_TOKEN")
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it went on to listen"))
    assert "AUTOTUNE_TOKEN" in cli("serve", "--host", "0.0.0.0", status=2)


def test_a_port_in_use(server, cli, isolated_database):
    assert "--port" in cli("serve", "--port", httpx.URL(server).port, status=2)
    assert not isolated_database.exists()
