"""Putting a new file in an old one's place: whole or not at all, and not over what is someone else's."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune_db.errors import StoreError

SQLITE_MAGIC = b"SQLite format 3\0"
OR_FORCE = "name another file, or add --force to replace it"
_ANY_WRITE = 0o222


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file beside `path`. If the block succeeds it takes the place of `path`, and its mode and owner."""
    final = path.resolve()
    draft = final.with_name(f".autotune-{uuid.uuid4().hex}")
    try:
        _require_replaceable(path)
        if not final.parent.is_dir():
            raise StoreError(f"{path} cannot be written: there is no folder {final.parent}")
        old = final.stat() if final.exists() else None
        draft.touch(0o600 if old else 0o666, exist_ok=False)
        try:
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            if old:
                _inherit(draft, old)
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(f"{path} cannot be written: {error.strerror}") from error


def require_own(path: Path, *, is_own: bool, what: str, may_be_read_only: bool = False) -> None:
    """Raises unless `path` is new, empty or our own earlier output, and is not write-protected."""
    _require_replaceable(path)
    if not path.exists():
        return
    if not may_be_read_only and not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
        raise StoreError(f"{path} is write-protected: {OR_FORCE}")
    if path.stat().st_size and not is_own:
        raise StoreError(f"{path} holds something other than {what}: {OR_FORCE}")


def start_of(path: Path, size: int = 1024) -> bytes:
    """Empty for anything but a file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)


def _require_replaceable(path: Path) -> None:
    """Not even by force: a sweep may be writing to a working database."""
    if path.exists() and not path.is_file():
        raise StoreError(f"{path} is not a regular file: name one")
    if start_of(path).startswith(SQLITE_MAGIC) and path.stat().st_mode & _ANY_WRITE:
        raise StoreError(f"{path} is a working database, whose results would be lost: name another file")


def _inherit(draft: Path, old: os.stat_result) -> None:
    is_frozen = not draft.stat().st_mode & _ANY_WRITE
    if hasattr(os, "chown"):
        for owner in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):  # only root may give a file away
                os.chown(draft, *owner)
    draft.chmod(old.st_mode & (0o555 if is_frozen else 0o777))
