"""Rows set aside, so that any number of them can be sorted, or read again, in little memory."""

import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from autotune_db.errors import SpoolError


class Spool:
    """A private SQLite database. It becomes a file only beyond a few MB, and that file has no name to leave behind."""

    def __init__(self, rows: Iterable[Sequence[str | bytes]], width: int) -> None:
        self._columns = ", ".join(f"c{number}" for number in range(width))
        with _plain_errors():
            # A response is streamed by one thread after another.
            self._connection = sqlite3.connect("", check_same_thread=False)
            weakref.finalize(self, self._connection.close)
            self._connection.execute(f"CREATE TABLE spool ({self._columns})")
            statement = f"INSERT INTO spool VALUES ({', '.join('?' * width)})"
            self.size = self._connection.executemany(statement, rows).rowcount

    def rows(self, *, sort: bool = False) -> Iterator[tuple[Any, ...]]:
        """Sorting is done by the time that this returns."""
        order = self._columns if sort else "rowid"
        with _plain_errors():
            return self._fetched(self._connection.execute(f"SELECT * FROM spool ORDER BY {order}"))

    def _fetched(self, cursor: sqlite3.Cursor) -> Iterator[tuple[Any, ...]]:
        with _plain_errors():
            yield from iter(cursor.fetchone, None)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise SpoolError(error) from error
