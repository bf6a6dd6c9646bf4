"""Large databases. `benchmarks/tuning/lookup_scale.py` has the times."""

import csv
import io
import json
from dataclasses import replace

import pytest

from autotune.lookup.answers import in_order, list_winners
from autotune.lookup.listing import stored_answers
from autotune.ops import load_op
from autotune.tables import shipped_winners
from autotune_db import Store, codec
from autotune_db.files import write_export
from autotune_sweeps import parse_axes
from tests.store.factories import attention_winner
from tests.store.test_mishaps import python

PEAK_MEMORY = """
import re, sys
from autotune.cli import main
sys.stdout = open("/dev/null", "w")
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.__stdout__)
"""


def many(count, **changes):
    one = attention_winner(**changes)
    return [replace(one, problem=one.problem | {"seqlen": 4096 + number}) for number in range(count)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The second holds 60 MB more than the first. Long messages get there with few records."""
    made = []
    for count in (2000, 8000):
        made.append(folder := tmp_path_factory.mktemp("scale"))
        Store(folder / "many.db", writable=True).add(records := many(count, message="x" * 10_000))
        write_export(folder / "many.jsonl", records)
    return made


@pytest.mark.parametrize(
    "command",
    [
        "db export {}/many.jsonl --db {}/many.db",
        "db export {}/frozen.db --db {}/many.db",
        "db import {}/many.jsonl --db {}/from-lines.db",
        "db import {}/many.db --db {}/from-database.db",
        "db prune --db {}/many.db",
        "query --json --explain --db {}/many.db",
        "query --csv --db {}/many.db",
        "query --db {}/many.db",
    ],
)
def test_memory_does_not_grow_with_the_records(folders, command):
    results = [python("-c", PEAK_MEMORY, *command.replace("{}", str(folder)).split()) for folder in folders]
    assert [result.stderr for result in results] == ["", ""]
    small_kib, large_kib = (int(result.stdout) for result in results)
    assert large_kib - small_kib < 20_000


@pytest.fixture
def decoded(monkeypatch):
    """The rows that have been decoded, which is what takes the time."""
    rows, from_row = [], codec.from_row
    monkeypatch.setattr(codec, "from_row", lambda record_type, row: rows.append(row) or from_row(record_type, row))
    return rows


@pytest.mark.parametrize(
    "flag",
    [
        "--head-dim=64",
        "--seqlen=409",
        "--batch=2,3",
        "--dtype=fp16",
        "--kv-quant=none",
        "--window=5/0",
        "--heads=32/8",
        "--v-head-dim=64",
        "--q-len=2",
        "--causal=false",
    ],
)
def test_a_listing_that_matches_nothing_decodes_nothing(cli, store, location, decoded, flag):
    store.add(many(20))
    assert json.loads(cli("query", flag, "--json", "--db", location)) == []
    assert decoded == []


def test_the_services_first_winner_is_all_that_it_decodes(decoded):
    testclient = pytest.importorskip("fastapi.testclient")
    from autotune.service.app import create_app

    Store(writable=True).add(many(500))
    client = testclient.TestClient(create_app(None, token=None, hosts=["testserver"], max_body_bytes=1))
    assert len(client.get("/v1/winners?limit=1").json()) == 1
    assert len(decoded) == 2  # the second shows that the first has no rival


def test_the_database_leaves_out_no_match(store, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_TABLES")
    op, winners = load_op("attention"), shipped_winners("sm90")
    store.add(winners)
    problems = [answer.problem.all_fields() for answer in list_winners(op, winners, {})]
    values = {(name, str(value)) for problem in problems for name, value in problem.items()}
    assert len(values) > 50
    for given in [*({name: value} for name, value in values), {"heads": "16/8,32", "kv_quant": "none,q8_0"}]:
        axes = parse_axes(given)
        assert in_order(stored_answers(store, op, axes)) == list_winners(op, winners, axes) != [], given


def test_a_listing_too_long_to_sort_is_whole_in_every_form(cli, monkeypatch):
    monkeypatch.setattr("autotune.cli.query._MAX_SORTED", 2)
    Store(writable=True).add(many(5))
    seqlens = list(range(4096, 4101))
    assert [row["problem"]["seqlen"] for row in json.loads(cli("query", "--json"))] == seqlens
    assert [int(row["seqlen"]) for row in csv.DictReader(io.StringIO(cli("query", "--csv")))] == seqlens
    assert [line.split()[5] for line in cli("query").splitlines()[1:]] == [f"s{seqlen}" for seqlen in seqlens]
    assert cli("query", "--explain").count("evidence:") == 5
