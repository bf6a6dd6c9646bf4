"""Exports as files: JSON Lines, or a frozen SQLite database."""

import sqlite3
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path

from autotune_db import codec, jsonl
from autotune_db.database import OR_NAME_ANOTHER
from autotune_db.errors import StoreError
from autotune_db.records import Measurement, Winner, canonical
from autotune_db.replacing import OR_FORCE, SQLITE_MAGIC, replacing, require_own, start_of
from autotune_db.spool import Spool
from autotune_db.store import Store

SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_READ_ONLY = 0o444
# SQLite's application id, which tells a frozen export from a write-protected copy of a database.
_FROZEN_MARK = b"atfz"
_MARK_OFFSET = 68


def read_export(path: Path) -> Iterator[Measurement]:
    """Either format, told apart by content. A working database will do as well. Damage may come to light last."""
    try:
        if start_of(path).startswith(SQLITE_MAGIC):
            yield from _read_database(path)
        else:
            with path.open("rb") as file:
                yield from jsonl.read(file, str(path))
    except OSError as error:
        raise StoreError(f"{path} cannot be read: {error.strerror}") from error


def write_export(path: Path, records: Iterable[Measurement]) -> None:
    """The suffix picks the format. Replaces any file but a working database: see `require_nothing_lost`."""
    with replacing(path) as draft:
        if path.suffix.lower() in SQLITE_SUFFIXES:
            _freeze(draft, records)
        else:
            with draft.open("wb") as file:
                file.writelines(jsonl.dump(records))


def require_nothing_lost(path: Path, records: Iterable[Measurement]) -> None:
    """Raises unless `path` is free, or is an earlier export whose problems all have a winner among `records`."""
    start = start_of(path)
    is_frozen = (
        path.suffix.lower() in SQLITE_SUFFIXES
        and start.startswith(_FROZEN_MARK, _MARK_OFFSET)
        and stat.S_IMODE(path.stat().st_mode) == _READ_ONLY  # under any other mode, its user has set it aside
    )
    require_own(path, is_own=is_frozen or jsonl.is_export(start), what="an export", may_be_read_only=is_frozen)
    if not start:
        return
    try:
        both = Spool(chain(_problems_won(read_export(path), "old"), _problems_won(records, "new")), width=2)
    except StoreError as error:
        raise StoreError(f"what {path} holds cannot be checked ({error}): {OR_FORCE}") from error
    # "new" sorts first.
    if lost := sum(next(sides)[1] == "old" for _, sides in groupby(both.rows(sort=True), key=itemgetter(0))):
        raise StoreError(
            f"{path} holds winners for problems or cards that this export lacks ({lost:,} in all): "
            f"merge them first with `autotune db import {path}`, {OR_FORCE}"
        )


def _problems_won(records: Iterable[Measurement], side: str) -> Iterator[tuple[str, str]]:
    for record in records:
        if isinstance(record, Winner):
            yield f"{record.op}\t{canonical(record.problem)}\t{codec.device_key(record.device)}", side


def _read_database(path: Path) -> Iterator[Measurement]:
    try:
        store = Store(path)
        contents = store.contents()
    except StoreError as error:  # --db names the other end of an import
        raise StoreError(str(error).removesuffix(OR_NAME_ANOTHER)) from error
    if not store.exists:
        raise StoreError(f"{path} is a SQLite file with no tables: make an export with `autotune db export FILE`")
    unreadable = contents.size
    for record in contents:
        unreadable -= 1
        yield record
    if unreadable:
        raise StoreError(f"{path} is damaged: {unreadable} of its rows cannot be read. Export it again")


def _freeze(path: Path, records: Iterable[Measurement]) -> None:
    with closing(sqlite3.connect(path)) as connection:
        try:
            connection.execute(f"PRAGMA application_id = {int.from_bytes(_FROZEN_MARK)}")
        except sqlite3.Error as error:
            raise OSError(0, str(error)) from error
    frozen = Store(path, writable=True)
    frozen.merge(records)
    frozen.compact()
    path.chmod(_READ_ONLY)
