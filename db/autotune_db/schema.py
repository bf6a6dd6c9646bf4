"""The tables as they stand at `REVISION`. Any change here needs a migration."""

from sqlalchemy import Column, MetaData, Table, Text

REVISION = "0003"
VERSION_TABLE = "autotune_version"

# Both tables have these columns and this key. Records of one kind thus lie side by side.
KEY = ("arch", "op", "kind", "problem", "device", "triton", "source", "config")
COLUMNS = (*KEY, "date", "evidence")

metadata = MetaData()


def _table(name: str) -> Table:
    columns = (Column(column, Text, primary_key=column in KEY, nullable=False) for column in COLUMNS)
    return Table(name, metadata, *columns, sqlite_with_rowid=False)


measurements = _table("autotune_measurements")
winners = _table("autotune_winners")
