"""Every measurement and every winner. Each method is one transaction."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypedDict, Unpack

from sqlalchemy import (
    ColumnElement,
    Connection,
    Table,
    Text,
    bindparam,
    delete,
    exists,
    func,
    insert,
    literal_column,
    select,
)

from autotune_db import codec, schema
from autotune_db.codec import Record
from autotune_db.database import LOCK_TIMEOUT_S, Database, default_location
from autotune_db.errors import StoreError
from autotune_db.records import Device, Json, Measurement, Toolchain, Winner, canonical
from autotune_db.snapshot import BETWEEN_COLUMNS, BETWEEN_ROWS, FIRST_COLUMN, Snapshot

_TABLES: dict[type[Measurement], Table] = {Measurement: schema.measurements, Winner: schema.winners}
_BATCH_ROWS = 500
_Row = tuple[str, ...]


class Filter(TypedDict, total=False):
    """What records must match. None matches all. Reading is quickest with `op`, `kind`, and `arch` or `device`."""

    op: str | None
    kind: Json | None
    problem: Json | None
    device: Device | None
    arch: str | None


class Contents(NamedTuple):
    records: list[Measurement]
    unreadable: int
    """Rows that this release cannot use, which stay where they are."""


@dataclass(frozen=True)
class Changes:
    added: int = 0
    replaced: int = 0
    unchanged: int = 0


@dataclass(frozen=True)
class Merged:
    winners: Changes
    measurements: Changes


@dataclass(frozen=True, order=True)
class Holding:
    """How many records there are of one op, on one device, under one toolchain."""

    op: str
    device: Device
    toolchain: Toolchain
    winners: int
    measurements: int


class Store:
    """A file's path or a SQLAlchemy URL; by default `AUTOTUNE_DB`, or else a file in the user's data directory.

    Unless `writable`, nothing is created, and a database that does not exist reads as empty. All failures are
    `StoreError`, and leave the database as it was.
    """

    def __init__(
        self,
        location: str | os.PathLike[str] | None = None,
        *,
        writable: bool = False,
        timeout_s: float = LOCK_TIMEOUT_S,
    ) -> None:
        self._database = Database(location or default_location(), writable=writable, timeout_s=timeout_s)
        self.name = self._database.name
        """The path, or the URL without its password."""
        self.path = self._database.path
        if writable:
            self._database.prepare_to_write()
        self.exists = writable or self._database.has_schema()

    def add(self, records: Iterable[Measurement]) -> None:
        """Stores measurements and winners, each in place of any earlier one with its key."""
        self._write(records, keep_later=False)

    def set_winner(self, winner: Winner) -> None:
        self.add([winner])

    def merge(self, records: Iterable[Measurement]) -> Merged:
        """Of two records with one key the later stays, so merges may be repeated, and come in any order."""
        return self._write(records, keep_later=True)

    def measurements(self, **where: Unpack[Filter]) -> list[Measurement]:
        """Under every toolchain, failures too, the latest first."""
        return self._read(Measurement, where)

    def winners(self, **where: Unpack[Filter]) -> list[Winner]:
        """Under every toolchain, the latest first."""
        return self._read(Winner, where)

    def without_winner(self, **where: Unpack[Filter]) -> list[Measurement]:
        """What was tried for the problems that have no winner on their device, the latest first."""
        tried, won = schema.measurements, schema.winners
        same = (won.c[name] == tried.c[name] for name in schema.COLUMNS[: schema.COLUMNS.index("triton")])
        return self._read(Measurement, where, ~exists().where(*same))

    def runners_up(self, winner: Winner, count: int) -> list[Measurement]:
        """The best other configs that were tried with the winner, best first."""
        tried = self.measurements(op=winner.op, kind=winner.kind, problem=winner.problem, device=winner.device)
        latest: dict[str, Measurement] = {}
        for measurement in tried:
            if measurement.toolchain.triton == winner.toolchain.triton and measurement.config != winner.config:
                latest.setdefault(canonical(measurement.config), measurement)
        ranked = ((m.latency_us if winner.device.is_card else m.estimate, key) for key, m in latest.items() if m.ok)
        return [latest[key] for _, key in sorted(pair for pair in ranked if pair[0] is not None)[:count]]

    def snapshot(self, **where: Unpack[Filter]) -> Snapshot:
        if not self.exists:
            return Snapshot({})
        table = schema.winners
        line = literal_column(f" || '{BETWEEN_COLUMNS}' || ".join(schema.COLUMNS[FIRST_COLUMN:]), Text)
        query = select(table.c.op, table.c.kind, func.aggregate_strings(line, BETWEEN_ROWS))
        with self._database.transaction() as connection:
            kinds = connection.execute(query.where(*_conditions(table, where)).group_by(table.c.op, table.c.kind))
            return Snapshot({(op, kind): text for op, kind, text in kinds})

    def contents(self, *, winners_only: bool = False, **where: Unpack[Filter]) -> Contents:
        """Winners and measurements as they stood at one moment."""
        if not self.exists:
            return Contents([], 0)
        wanted = {
            record_type: table for record_type, table in _TABLES.items() if record_type is Winner or not winners_only
        }
        with self._database.transaction() as connection:
            self._database.require_intact(connection)
            rows = {record_type: _select(connection, table, where) for record_type, table in wanted.items()}
        decoded = [codec.from_row(record_type, row) for record_type in wanted for row in rows[record_type]]
        records = list(filter(None, decoded))
        return Contents(records, len(decoded) - len(records))

    def holdings(self) -> list[Holding]:
        if not self.exists:
            return []
        counts: dict[_Row, list[int]] = {}
        with self._database.transaction() as connection:
            self._database.require_intact(connection)
            for position, table in enumerate((schema.winners, schema.measurements)):
                group = (table.c.op, table.c.device, table.c.triton, table.c.source)
                for *key, count in connection.execute(select(*group, func.count()).group_by(*group)):
                    counts.setdefault(tuple(key), [0, 0])[position] = count
        holdings = []
        for (op, device, triton, source), sizes in counts.items():
            with suppress(ValueError):  # rows that this release cannot use
                holdings.append(Holding(op, codec.device_from_key(device), Toolchain(triton, source), *sizes))
        return sorted(holdings)

    def remove(self, records: Iterable[Measurement]) -> None:
        """Deletes these records, except any that has been replaced since it was read."""
        with self._database.transaction(write=True) as connection:
            for table, rows in _batches(records):
                names = (*table.primary_key.columns.keys(), "date")
                statement = delete(table).where(*(table.c[name] == bindparam(name) for name in names))
                connection.execute(statement, [_named(row) for row in rows])

    def compact(self) -> None:
        self._database.compact()

    def _read(self, record_type: type[Record], where: Filter, *also: ColumnElement[bool]) -> list[Record]:
        if not self.exists:
            return []
        with self._database.transaction() as connection:
            rows = _select(connection, _TABLES[record_type], where, *also)
        records = (codec.from_row(record_type, row) for row in rows)
        return sorted(filter(None, records), key=lambda record: record.date, reverse=True)

    def _write(self, records: Iterable[Measurement], *, keep_later: bool) -> Merged:
        batches = list(_batches(records))  # encoded first, so that the lock is held briefly
        counts = {table: Counter[str]() for table in _TABLES.values()}
        with self._database.transaction(write=True) as connection:
            for table, rows in batches:
                counts[table] += _upsert(connection, table, rows, keep_later)
        return Merged(Changes(**counts[schema.winners]), Changes(**counts[schema.measurements]))


def _select(connection: Connection, table: Table, where: Filter, *also: ColumnElement[bool]) -> Sequence[Sequence[str]]:
    return connection.execute(select(table).where(*_conditions(table, where), *also)).all()


def _conditions(table: Table, where: Filter) -> Iterator[ColumnElement[bool]]:
    device, kind, problem = where.get("device"), where.get("kind"), where.get("problem")
    values = (
        ("arch", where.get("arch")),
        ("arch", device and device.arch),
        ("op", where.get("op")),
        ("kind", None if kind is None else canonical(kind)),
        ("problem", None if problem is None else canonical(problem)),
        ("device", device and codec.device_key(device)),
    )
    return (table.c[name] == value for name, value in values if value is not None)


def _batches(records: Iterable[Measurement]) -> Iterator[tuple[Table, list[_Row]]]:
    """Each is of one table and one kind, so that a single indexed query finds the rows that it may replace."""
    groups: dict[tuple[Table, _Row], list[_Row]] = {}
    for record in records:
        try:
            row = codec.to_row(record)
        except ValueError as error:
            raise StoreError(f"a record of op {record.op!r} cannot be stored: {error}") from error
        groups.setdefault((_TABLES[type(record)], row[:3]), []).append(row)
    for (table, _), rows in groups.items():
        rows.sort(key=lambda row: row[3])
        for start in range(0, len(rows), _BATCH_ROWS):
            yield table, rows[start : start + _BATCH_ROWS]


def _upsert(connection: Connection, table: Table, rows: list[_Row], keep_later: bool) -> Counter[str]:
    key_names = table.primary_key.columns.keys()
    width = len(key_names)
    same_kind = (table.c[name] == value for name, value in zip(("arch", "op", "kind"), rows[0], strict=False))
    query = select(table).where(*same_kind, table.c.problem.in_({row[3] for row in rows}))
    stored = {row[:width]: row for row in map(tuple, connection.execute(query))}
    changed: dict[_Row, _Row] = {}
    for row in rows:
        old = changed.get(row[:width]) or stored.get(row[:width])
        if old is None or (_recency(row) > _recency(old) if keep_later else row != old):
            changed[row[:width]] = row
    replaced = [_named(row) for key, row in changed.items() if key in stored]
    if replaced:
        connection.execute(delete(table).where(*(table.c[name] == bindparam(name) for name in key_names)), replaced)
    if changed:
        connection.execute(insert(table), [_named(row) for row in changed.values()])
    return Counter(added=len(changed) - len(replaced), replaced=len(replaced), unchanged=len(rows) - len(changed))


def _recency(row: _Row) -> tuple[str, _Row]:
    """The date, and the content to break a tie alike everywhere."""
    return row[schema.COLUMNS.index("date")], row


def _named(row: _Row) -> dict[str, str]:
    return dict(zip(schema.COLUMNS, row, strict=True))
