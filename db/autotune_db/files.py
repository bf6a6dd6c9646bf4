"""Exports as files: JSON Lines, or a frozen SQLite database. A file appears whole or not at all."""

import os
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from autotune_db import jsonl
from autotune_db.database import OR_NAME_ANOTHER
from autotune_db.errors import StoreError
from autotune_db.records import Measurement
from autotune_db.store import Store

SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_READ_ONLY = 0o444


def read_export(path: Path) -> list[Measurement]:
    """Either format, told apart by content. A working database will do as well."""
    try:
        if not _is_sqlite(path):
            return jsonl.load(path.read_bytes(), str(path))
    except OSError as error:
        raise StoreError(f"{path} cannot be read: {error.strerror}") from error
    try:
        store = Store(path)
        records, unreadable = store.contents()
    except StoreError as error:  # --db names the other end of an import
        raise StoreError(str(error).removesuffix(OR_NAME_ANOTHER)) from error
    if not store.exists:
        raise StoreError(f"{path} is a SQLite file with no tables: make an export with `autotune db export FILE`")
    if unreadable:
        raise StoreError(f"{path} is damaged: {unreadable} of its rows cannot be read. Export it again")
    return records


def write_export(path: Path, records: Iterable[Measurement]) -> None:
    """The suffix picks the format."""
    try:
        with replacing(path) as draft:
            if path.suffix.lower() in SQLITE_SUFFIXES:
                frozen = Store(draft, writable=True)
                frozen.add(records)
                frozen.compact()
                draft.chmod(_READ_ONLY)
            else:
                with draft.open("wb") as file:
                    file.writelines(jsonl.dump(records))
                    file.flush()
                    os.fsync(file.fileno())
    except OSError as error:
        raise StoreError(f"{path} cannot be written: {error.strerror}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A new name beside `path`, which takes its place if the block succeeds."""
    if path.exists() and not path.is_file():
        raise StoreError(f"{path} is not a regular file: name one")
    if _is_sqlite(path) and (path.stat().st_mode & stat.S_IWUSR or path.suffix.lower() not in SQLITE_SUFFIXES):
        raise StoreError(f"{path} is a working database, whose results would be lost: name another file")
    final = path.resolve()
    if not final.parent.is_dir():
        raise StoreError(f"{path} cannot be written: there is no folder {final.parent}")
    draft = final.with_name(f".autotune-{uuid.uuid4().hex}")
    try:
        yield draft
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)


def _is_sqlite(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(jsonl.SQLITE_MAGIC)) == jsonl.SQLITE_MAGIC
