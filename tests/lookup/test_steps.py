"""A step's winners, from a sweep to each place that shows them."""

import csv
import json

import pytest

import autotune
from autotune import lookup
from autotune.devices import select_gpu
from autotune_sweeps import load_workload

LAYER = {"head_dim": 32, "heads": 8, "kv_heads": 2}
FLAGS = ("--head-dim", 32, "--heads", "8/2")
MIX = "38*1:~1000+2*1:3000"


@pytest.fixture
def arch(cli, tmp_path, monkeypatch):
    """Its one winner, for MIX, has been through an export and an import."""
    arch = next(arch for arch in ("sm86", "sm89") if not select_gpu(arch).is_local)
    cli("sweep", "--gpu", arch, *FLAGS, "--mix", MIX, "--trials", 1)
    cli("db", "export", tmp_path / "results.jsonl")
    monkeypatch.setenv("AUTOTUNE_DB", str(tmp_path / "imported.db"))
    cli("db", "import", tmp_path / "results.jsonl")
    lookup.reload()
    return arch


def test_a_swept_step_is_listed_and_served(cli, arch, tmp_path):
    (listed,) = json.loads(printed := cli("query", "--json"))
    assert (listed["problem"]["mix"], listed["source"], listed["stale"]) == (MIX, "compiled", False)
    assert json.loads(cli("query", "--json", "--batch", 50, "--seqlen", "5k")) == [listed]
    assert json.loads(cli("query", "--json", "--batch", 70)) == []

    served = autotune.best_config(gpu=arch, phase="step", batch=50, seqlen=5000, **LAYER)
    assert (served.source, served.config) == ("compiled", listed["config"])
    explained = cli("query", "--gpu", arch, *FLAGS, "--mix", "50*1:5k", "--explain")
    assert f"{MIX} page 16, 0.0 doublings away" in explained
    assert f"step long={served.config['long']} short={served.config['short']}" in explained

    (row,) = csv.DictReader((table := cli("query", "--csv")).splitlines())
    assert (row["mix"], json.loads(row["config"])) == (MIX, served.config)
    for text in (printed, table):
        (tmp_path / "workload").write_text(text)
        assert [each.all_fields() for each in load_workload([tmp_path / "workload"]).problems] == [listed["problem"]]

    assert "Dropped 0 winners and 0 measurements" in cli("db", "prune", "--drop-winners")


def test_a_swept_step_is_in_the_report_and_the_service(cli, arch, tmp_path):
    client = pytest.importorskip("fastapi.testclient")
    from autotune.service.app import create_app

    cli("report", "-o", tmp_path / "report.html", "--phase", "step", "--batch", 40)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert MIX in page
    assert page.count('<tr class="winner">') == 1

    service = client.TestClient(create_app(None, token=None, hosts=["testserver"], max_body_bytes=1))
    best = service.get(f"/v1/best?gpu={arch}&head_dim=32&heads=8/2&mix={MIX}").json()  # + arrives as a space
    assert (best["problem"]["mix"], best["source"]) == (MIX, "compiled")
    assert service.get("/v1/winners?phase=step&batch=40").json() == [best]
