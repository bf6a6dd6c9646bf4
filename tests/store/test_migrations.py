"""`frozen/` holds a database of each revision and an export of each format. Never edit them: add new ones."""

import ast
import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect

from autotune_db import Store, Toolchain, codec, jsonl, migrations, schema
from autotune_db.files import read_export
from autotune_db.migrations.config_names import renamed
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from autotune_sweeps import load_workload
from tests.store.conftest import engine_for, execute
from tests.store.factories import SM86, measurement, winner

FROZEN = Path(__file__).parent / "frozen"
FIRST_RELEASE = FROZEN / "0.1.0"  # written by its commands, at commit 8650b96
RECORDS = [
    winner(
        spread=0.02, error=0.001, shared_memory=4096, registers=64, spill_bytes=0, default_latency_us=12.5, trials=2
    ),
    winner(device=SM86, toolchain=Toolchain("3.7.0", "def"), estimate=1.5),
    measurement(tile=32, status="crashed", message="an illegal access", latency_us=None),
]


def first_releases_lines():
    """With its configs in today's names."""
    lines = list(map(json.loads, (FIRST_RELEASE / "export.jsonl").read_text().splitlines()))
    for line in lines[1:-1]:
        config = line["config"]
        if config["variant"] == "hopper":
            config |= {"claims_tiles": config.pop("claims_jobs"), "pack_gqa": config.pop("packs_heads")}
            config |= {"variant": "sm90", "fills_waves": True}
        else:
            config |= {"variant": "portable"} | ({"stream_k": True} if line["kind"]["phase"] == "decode" else {})
    return lines


def test_the_migrations_build_the_schema_that_the_code_uses(store, location):
    with engine_for(location).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert context.get_current_revision() == schema.REVISION == max(migrations.known_revisions())
        assert compare_metadata(context, schema.metadata) == []
        for name, table in schema.metadata.tables.items():
            key = inspect(connection).get_pk_constraint(name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()


def test_no_migration_imports_live_code():
    folder = Path(migrations.__file__).parent
    for script in (folder / "env.py", folder / "config_names.py", *folder.glob("versions/*.py")):
        nodes = ast.walk(ast.parse(script.read_text()))
        imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        assert imports
        assert not [line for line in imports if re.search(r"autotune(?!_db.migrations.config_names)|from \.", line)]


@pytest.mark.parametrize("revision", sorted(migrations.known_revisions()))
@pytest.mark.parametrize("writable", [False, True])
def test_a_database_of_each_revision_opens(tmp_path, revision, writable):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript((FROZEN / f"{revision}.sql").read_text())
    store = Store(tmp_path / "old.db", writable=writable)

    assert sorted(store.contents(), key=repr) == sorted(RECORDS, key=repr)
    assert store.winners(kind=RECORDS[0].kind, problem=RECORDS[0].problem, device=RECORDS[0].device) == RECORDS[:1]


def test_the_first_schema_is_upgraded_with_its_rows_on_either_database(location, monkeypatch):
    upgrade = command.upgrade
    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", lambda config, _: upgrade(config, "0001"))
        Store(location, writable=True).add(RECORDS)
    assert execute(location, f"SELECT * FROM {schema.VERSION_TABLE}") == [("0001",)]

    Store(location, writable=True).merge([rival := winner(tile=32)])
    assert sorted(Store(location).contents(), key=repr) == sorted([*RECORDS, rival], key=repr)


@pytest.mark.parametrize("name", ["working.db", "frozen.db", "export.jsonl"])
def test_what_the_first_release_wrote_is_imported_whole(cli, name):
    cli("db", "import", FIRST_RELEASE / name)
    expected = [line for line in first_releases_lines() if name != "frozen.db" or line.get("record") != "measurement"]
    assert list(map(json.loads, cli("db", "export", "-").splitlines())) == expected


def test_the_first_releases_frozen_file_serves_as_it_is(cli, tmp_path):
    path = Path(shutil.copy(FIRST_RELEASE / "frozen.db", tmp_path))
    path.chmod(0o444)
    flags = ("--gpu", "sm86", "--phase", "decode", "--head-dim", 32, "--seqlen", 256)
    assert [row["config"]["block_n"] for row in json.loads(cli("query", *flags, "--json", "--db", path))] == [64]
    assert len(json.loads(cli("query", "--json", "--db", path))) == 4
    assert path.read_bytes() == (FIRST_RELEASE / "frozen.db").read_bytes()


def test_the_first_releases_database_is_upgraded_whole_by_a_write(cli, isolated_database):
    shutil.copy(FIRST_RELEASE / "working.db", isolated_database)
    assert "winners: 0 added, 0 replaced, 4 unchanged" in cli("db", "import", FIRST_RELEASE / "export.jsonl")
    assert execute(str(isolated_database), f"SELECT * FROM {schema.VERSION_TABLE}") == [(schema.REVISION,)]
    assert list(map(json.loads, cli("db", "export", "-").splitlines())) == first_releases_lines()


def test_the_first_releases_rows_are_renamed_on_either_database(location, monkeypatch):
    upgrade, records = command.upgrade, list(read_export(FIRST_RELEASE / "export.jsonl"))
    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", lambda config, _: upgrade(config, "0001"))
        patch.setattr(codec, "renamed", lambda op, problem, config: config)
        Store(location, writable=True).add(read_export(FIRST_RELEASE / "export.jsonl"))
    assert any("tiled" in config for (config,) in execute(location, "SELECT config FROM autotune_winners"))

    store = Store(location, writable=True)
    assert sorted(store.contents(), key=repr) == sorted(records, key=repr)
    store.remove(records)
    assert list(store.contents()) == []


@pytest.mark.parametrize(
    ("fields", "old", "stream_k"),
    [
        ({"batch": 8}, {"variant": "sliced", "block_m": 16, "block_n": 32, "warps": 2}, True),
        ({"batch": 8, "window": [1023, 0]}, {"variant": "transposed", "block_m": 8, "block_n": 32, "warps": 2}, False),
        ({"seqlen": 500}, {"variant": "transposed", "block_m": 8, "block_n": 32, "warps": 2}, True),
        ({"q_len": 64, "kv_quant": "q8_0"}, {"variant": "hopper_transposed", "block_m": 128, "block_n": 64}, None),
    ],
    ids=str,
)
def test_the_first_releases_other_variants_stay_legal(fields, old, stream_k):
    problem = ATTENTION.problem_from_json({"head_dim": 128, "q_len": 1, "seqlen": 8192} | fields)
    config = renamed("attention", problem.to_json(), old | {"stages": 3, "staged": False, "splits_per_sm": 2})
    assert ATTENTION.is_legal(problem, config, KNOWN_TARGETS["sm90"])
    assert config.get("stream_k") == stream_k
    assert renamed("attention", problem.to_json(), config) == config
    assert renamed("yours", problem.to_json(), old) == old


def test_the_first_releases_recording_is_a_workload():
    workload = load_workload([str(FIRST_RELEASE / "calls.jsonl")])
    found = {(problem.phase, problem.heads, problem.head_dim, problem.seqlen) for problem in workload.problems}
    assert found == {("prefill", 4, 64, 32), ("decode", 4, 64, 32)}


def test_the_export_format_has_not_moved():
    frozen = (FROZEN / f"export-{jsonl.VERSION}.jsonl").read_bytes()
    assert sorted(jsonl.load(frozen, "frozen"), key=repr) == sorted(RECORDS, key=repr)
    assert b"".join(jsonl.dump(RECORDS)) == frozen
