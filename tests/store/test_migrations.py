"""`frozen/` holds a database of each revision and an export of each format. Never edit them: add new ones."""

import ast
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect

from autotune_db import Store, Toolchain, jsonl, migrations, schema
from tests.store.conftest import engine_for
from tests.store.factories import SM86, measurement, winner

FROZEN = Path(__file__).parent / "frozen"
RECORDS = [
    winner(
        spread=0.02, error=0.001, shared_memory=4096, registers=64, spill_bytes=0, default_latency_us=12.5, trials=2
    ),
    winner(device=SM86, toolchain=Toolchain("3.7.0", "def"), estimate=1.5),
    measurement(tile=32, status="crashed", message="an illegal access", latency_us=None),
]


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
    for script in (folder / "env.py", *folder.glob("versions/*.py")):
        nodes = ast.walk(ast.parse(script.read_text()))
        imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        assert imports
        assert not [line for line in imports if "autotune" in line or "from ." in line]


@pytest.mark.parametrize("revision", sorted(migrations.known_revisions()))
@pytest.mark.parametrize("writable", [False, True])
def test_a_database_of_each_revision_opens(tmp_path, revision, writable):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript((FROZEN / f"{revision}.sql").read_text())
    store = Store(tmp_path / "old.db", writable=writable)

    assert sorted(store.contents().records, key=repr) == sorted(RECORDS, key=repr)
    assert store.winners(kind=RECORDS[0].kind, problem=RECORDS[0].problem, device=RECORDS[0].device) == RECORDS[:1]


def test_the_export_format_has_not_moved():
    frozen = (FROZEN / f"export-{jsonl.VERSION}.jsonl").read_bytes()
    assert sorted(jsonl.load(frozen, "frozen"), key=repr) == sorted(RECORDS, key=repr)
    assert b"".join(jsonl.dump(RECORDS)) == frozen
