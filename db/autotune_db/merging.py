"""Merging rows into a table. The outcome depends on neither their order nor how often they come."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeAlias

from sqlalchemy import Connection, Table

from autotune_db import codec, schema
from autotune_db.records import Measurement, Winner, precedence, recency

Row: TypeAlias = tuple[str, ...]

_BATCH_ROWS = 120  # the oldest SQLite takes 999 parameters
_BATCH_CHARACTERS = 2**22
_WIDTH = len(schema.KEY)


def merge_rows(connection: Connection, rows: Iterable[Row]) -> dict[Table, Counter[str]]:
    """Each row is a table's name, and then its columns. Counts those added, replaced and unchanged."""
    counts = {table: Counter[str]() for table in schema.metadata.tables.values()}
    for name, own in groupby(rows, key=itemgetter(0)):
        table = schema.metadata.tables[name]
        for batch in _batches(row[1:] for row in own):
            counts[table] += _merge_batch(connection, table, batch)
    return counts


def insert_rows(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    if rows:
        marks = _marks(connection, len(schema.COLUMNS))
        connection.exec_driver_sql(f"INSERT INTO {table.name} ({', '.join(schema.COLUMNS)}) VALUES {marks}", list(rows))


def delete_rows(connection: Connection, table: Table, prefixes: Iterable[Row]) -> None:
    """Those whose first columns are one of these, which are all of one length."""
    for batch in _batches(prefixes):
        names = schema.COLUMNS[: len(batch[0])]
        condition = f"({', '.join(names)}) = {_marks(connection, len(names))}"
        connection.exec_driver_sql(f"DELETE FROM {table.name} WHERE {condition}", batch)


def _batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += len(row[-1])
        if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _merge_batch(connection: Connection, table: Table, rows: list[Row]) -> Counter[str]:
    stored = _stored(connection, table, {row[:_WIDTH] for row in rows})
    changed: dict[Row, Row] = {}
    for row in rows:
        old = changed.get(row[:_WIDTH]) or stored.get(row[:_WIDTH])
        if old is None or (row != old and _rank(table, row) < _rank(table, old)):
            changed[row[:_WIDTH]] = row
    replaced = changed.keys() & stored.keys()
    delete_rows(connection, table, replaced)
    insert_rows(connection, table, list(changed.values()))
    return Counter(added=len(changed) - len(replaced), replaced=len(replaced), unchanged=len(rows) - len(changed))


def _stored(connection: Connection, table: Table, keys: set[Row]) -> dict[Row, Row]:
    # A join, since SQLite answers `(...) IN (VALUES ...)` without the index.
    wanted = ", ".join([_marks(connection, _WIDTH)] * len(keys))
    same = " AND ".join(f"{name} = column{number}" for number, name in enumerate(schema.KEY, 1))
    query = f"SELECT {', '.join(schema.COLUMNS)} FROM (VALUES {wanted}) AS wanted CROSS JOIN {table.name} WHERE {same}"
    found = connection.exec_driver_sql(query, tuple(value for key in keys for value in key))
    return {row[:_WIDTH]: row for row in map(tuple, found)}


def _rank(table: Table, row: Row) -> tuple[Any, ...]:
    """The least stays. A tie goes to the fuller row, since a pull without the token leaves messages out."""
    record = codec.from_row(Winner if table is schema.winners else Measurement, row)
    if record is None:
        return (math.inf, math.inf)
    return (*(precedence(record) if isinstance(record, Winner) else recency(record)), -len(row[-1]), row)


def _marks(connection: Connection, count: int) -> str:
    return f"({', '.join(['?' if connection.dialect.paramstyle == 'qmark' else '%s'] * count)})"
