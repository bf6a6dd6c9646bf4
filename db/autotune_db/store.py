"""Every measurement and every winner. Each method is one transaction."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeAlias, TypedDict, Unpack

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    Table,
    Text,
    exists,
    func,
    literal_column,
    or_,
    select,
    tuple_,
)

from autotune_db import codec, schema
from autotune_db.codec import Record
from autotune_db.contents import TABLES, Contents, row_of
from autotune_db.database import LOCK_TIMEOUT_S, Database, default_location
from autotune_db.merging import Row, delete_rows, insert_rows, merge_rows
from autotune_db.records import Device, Json, Measurement, Toolchain, Winner, best_first, canonical, recency
from autotune_db.snapshot import BETWEEN_COLUMNS, BETWEEN_ROWS, FIRST_COLUMN, Snapshot
from autotune_db.spool import Spool

AnyOf: TypeAlias = Mapping[str, Sequence[Any]]
"""A stored problem matches if one of these fields has one of its values. None stands for a field that is left out."""

_FETCHED_ROWS = 1000
_FIRST_BATCH_ROWS = 128
_BATCH_GROWTH = 16
# What a new record shares with those that it replaces.
_REPLACED_WIDTH = {Measurement: len(schema.KEY), Winner: schema.KEY.index("triton") + 1}


class Filter(TypedDict, total=False):
    """What records must match. None matches all. Reading is quickest with `op`, `kind`, and `arch` or `device`."""

    op: str | None
    kind: Json | None
    problem: Json | None
    device: Device | None
    arch: str | None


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
        """Stores a sweep's results. A winner replaces all those of its problem, device and Triton version."""
        rows: dict[type[Measurement], dict[Row, Row]] = {record_type: {} for record_type in TABLES}
        for record in records:
            row = row_of(record)
            rows[type(record)][row[: _REPLACED_WIDTH[type(record)]]] = row
        with self._database.transaction(write=True) as connection:
            for record_type, table in TABLES.items():
                delete_rows(connection, table, rows[record_type])
                insert_rows(connection, table, list(rows[record_type].values()))

    def set_winner(self, winner: Winner) -> None:
        self.add([winner])

    def merge(self, records: Iterable[Measurement]) -> Merged:
        """Keeps every config's records. Of two for one config, the faster winner or the later measurement stays."""
        rows = Contents.of(records).spool.rows(sort=True)  # first, so that the lock is held briefly
        with self._database.transaction(write=True) as connection:
            counts = merge_rows(connection, rows)
        return Merged(Changes(**counts[schema.winners]), Changes(**counts[schema.measurements]))

    def measurements(self, **where: Unpack[Filter]) -> list[Measurement]:
        """Under every toolchain, failures too, the latest first."""
        return self._read(Measurement, where)

    def winners(self, **where: Unpack[Filter]) -> list[Winner]:
        """Under every toolchain. The problem tuned last comes first, and each problem's best winner before others."""
        return best_first(self._read(Winner, where), lambda winner: winner)

    def each_winner(self, having: Iterable[AnyOf] = (), **where: Unpack[Filter]) -> Iterator[Winner]:
        """By architecture, kind, problem and device. Each batch is a transaction, so a slow caller holds no lock."""
        table = schema.winners
        order = [*table.primary_key.columns]
        order.insert(FIRST_COLUMN, func.length(table.c.problem))  # 512 comes before 4096
        op = where.pop("op", None)
        query = select(table).where(*_conditions(table, where), *map(_has_any, having)).order_by(*order)
        if op is not None:  # given `=`, SQLite sorts a whole architecture before the first row, and not one kind
            query = query.where(table.c.op.between(op, op))
        rest, size = query, _FIRST_BATCH_ROWS
        while self.exists:
            with self._database.transaction() as connection:
                batch = Spool(_streamed(connection, rest.limit(size)), len(schema.COLUMNS))
            for row in batch.rows():
                if winner := codec.from_row(Winner, row):
                    yield winner
            if batch.size < size:
                return
            last = (*row[:FIRST_COLUMN], len(row[FIRST_COLUMN]), *row[FIRST_COLUMN : len(schema.KEY)])
            rest, size = query.where(tuple_(*order) > last), size * _BATCH_GROWTH

    def devices(self, **where: Unpack[Filter]) -> list[Device]:
        """Those that have a winner."""
        if not self.exists:
            return []
        table, devices = schema.winners, []
        with self._database.transaction() as connection:
            for key in connection.scalars(select(table.c.device).where(*_conditions(table, where)).distinct()):
                with suppress(ValueError):  # rows that this release cannot use
                    devices.append(codec.device_from_key(key))
        return devices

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
            return Contents(())
        tables = [schema.winners] if winners_only else TABLES.values()
        queries = {table.name: select(table).where(*_conditions(table, where)) for table in tables}
        with self._database.transaction() as connection:
            self._database.require_intact(connection)
            return Contents((name, *row) for name, query in queries.items() for row in _streamed(connection, query))

    def ops(self) -> set[str]:
        """Those that have a winner."""
        if not self.exists:
            return set()
        with self._database.transaction() as connection:
            return set(connection.scalars(select(schema.winners.c.op).distinct()))

    def holdings(self) -> list[Holding]:
        if not self.exists:
            return []
        counts: dict[tuple[str, str, Toolchain], list[int]] = {}
        with self._database.transaction() as connection:
            self._database.require_intact(connection)
            for position, table in enumerate((schema.winners, schema.measurements)):
                group = (table.c.op, table.c.device, table.c.triton, table.c.source)
                query = select(*group, func.count()).group_by(*group)
                for op, device, triton, source, count in _streamed(connection, query):
                    counts.setdefault((op, device, Toolchain(triton, source).common), [0, 0])[position] += int(count)
        holdings = []
        for (op, device, toolchain), sizes in counts.items():
            with suppress(ValueError):  # rows that this release cannot use
                holdings.append(Holding(op, codec.device_from_key(device), toolchain, *sizes))
        return sorted(holdings)

    def remove(self, records: Iterable[Measurement]) -> None:
        """Deletes these records, except any that has been replaced since it was read."""
        rows = Contents.of(records).spool.rows(sort=True)
        with self._database.transaction(write=True) as connection:
            for name, own in groupby(rows, key=itemgetter(0)):
                delete_rows(connection, schema.metadata.tables[name], (row[1:-1] for row in own))  # all but evidence

    def compact(self) -> None:
        self._database.compact()

    def _read(self, record_type: type[Record], where: Filter, *also: ColumnElement[bool]) -> list[Record]:
        if not self.exists:
            return []
        table = TABLES[record_type]
        with self._database.transaction() as connection:
            rows = connection.execute(select(table).where(*_conditions(table, where), *also)).all()
        records = (codec.from_row(record_type, row) for row in rows)
        return sorted(filter(None, records), key=recency)


def _streamed(connection: Connection, query: Executable) -> Iterator[Row]:
    with connection.execute(query.execution_options(yield_per=_FETCHED_ROWS)) as result:
        yield from map(tuple, result)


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


def _has_any(fields: AnyOf) -> ColumnElement[bool]:
    """Searches the problem's text, which both databases do alike, and which a damaged row cannot make fail."""
    problem = schema.winners.c.problem
    tests = []
    for name, values in fields.items():
        label = f"{json.dumps(name)}:"
        spellings = sorted({re.escape(json.dumps(value, separators=(",", ":"))) for value in values})
        tests.append(problem.regexp_match(f"{re.escape(label)}({'|'.join(spellings)})[,}}]"))
        if None in values:
            tests.insert(0, ~problem.contains(label, autoescape=True))
    return or_(*tests)
