"""Rename attention's variants and keys, so that a stored row is found under the config that it is read as."""

import json

import sqlalchemy as sa
from alembic import op

from autotune_db.migrations.config_names import renamed

revision = "0003"
down_revision = "0002"

_KEY = ("arch", "op", "kind", "problem", "device", "triton", "source", "config")


def upgrade() -> None:
    connection, same_key = op.get_bind(), " AND ".join(f"{column} = :{column}" for column in _KEY)
    for table in ("autotune_measurements", "autotune_winners"):
        rows = connection.execute(sa.text(f"SELECT {', '.join(_KEY)} FROM {table} WHERE op = 'attention'")).mappings()
        changes = [{**row, "new": new} for row in rows if (new := _new_config(row)) != row["config"]]
        if changes:
            connection.execute(sa.text(f"UPDATE {table} SET config = :new WHERE {same_key}"), changes)


def _new_config(row: sa.RowMapping) -> str:
    try:
        config = renamed(row["op"], json.loads(row["problem"]), json.loads(row["config"]))
        return json.dumps(config, sort_keys=True, separators=(",", ":"))
    except (ValueError, RecursionError):  # a damaged row stays as it is
        return str(row["config"])
