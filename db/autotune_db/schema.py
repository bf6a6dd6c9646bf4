"""The tables as they stand at `REVISION`. Any change here needs a migration."""

from sqlalchemy import Column, MetaData, Table, Text

REVISION = "0001"
VERSION_TABLE = "autotune_version"

# Both tables have these columns, and a prefix of them as their key. Records of one kind thus lie side by side.
COLUMNS = ("arch", "op", "kind", "problem", "device", "triton", "source", "config", "date", "evidence")

metadata = MetaData()


def _table(name: str, *, last_key: str) -> Table:
    key = COLUMNS[: COLUMNS.index(last_key) + 1]
    columns = (Column(column, Text, primary_key=column in key, nullable=False) for column in COLUMNS)
    return Table(name, metadata, *columns, sqlite_with_rowid=False)


measurements = _table("autotune_measurements", last_key="config")
winners = _table("autotune_winners", last_key="triton")
