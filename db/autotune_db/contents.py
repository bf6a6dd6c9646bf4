"""Any number of records, kept out of memory and apart from the database that they come from or go to."""

from collections.abc import Iterable, Iterator, Sequence

from autotune_db import codec, schema
from autotune_db.errors import StoreError
from autotune_db.records import Measurement, Winner
from autotune_db.spool import Spool

TABLES = {Measurement: schema.measurements, Winner: schema.winners}
_RECORD_TYPES = {table.name: record_type for record_type, table in TABLES.items()}


class Contents:
    """Can be gone through more than once. Rows that this release cannot use are passed over, but count in `size`."""

    def __init__(self, rows: Iterable[Sequence[str]]) -> None:
        """Each row is a table's name, and then its columns."""
        self.spool = Spool(rows, 1 + len(schema.COLUMNS))
        self.size = self.spool.size

    @classmethod
    def of(cls, records: Iterable[Measurement]) -> "Contents":
        """Reads and checks all of them now."""
        if isinstance(records, Contents):
            return records
        return cls((TABLES[type(record)].name, *row_of(record)) for record in records)

    def __iter__(self) -> Iterator[Measurement]:
        return filter(None, (codec.from_row(_RECORD_TYPES[name], row) for name, *row in self.spool.rows()))


def row_of(record: Measurement) -> tuple[str, ...]:
    try:
        return codec.to_row(record)
    except ValueError as error:
        raise StoreError(f"a record of op {record.op!r} cannot be stored: {error}") from error
