"""What a running program shares with others: the database, and who tunes what. No launch waits for either."""

import contextlib
import errno
import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import platformdirs

from autotune.capture import summary
from autotune_db import Measurement, Store, StoreError, default_location

TIMEOUT_S = 10.0

_Result = TypeVar("_Result")


class Shared:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "autotune.store")  # Python lets it finish at exit
        self._unsaved: list[Measurement] = []
        self._saving: Future[None] | None = None
        self._writer: Store | None = None
        self._claims: int | None = None
        self._failed_at = 0.0
        with contextlib.suppress(OSError, RuntimeError):  # then each process tunes for itself
            folder = platformdirs.user_cache_path("autotune", appauthor=False, ensure_exists=True)
            self._claims = os.open(folder / "claims", os.O_RDWR | os.O_CREAT, 0o600)

    def read(self, question: Callable[[Store], _Result]) -> "Future[_Result | None]":
        """None where the database cannot be read, which lookup has warned of."""
        asked_at = time.monotonic()

        def answer() -> _Result | None:
            if asked_at < self._failed_at:  # or the program's exit would wait out one timeout for each problem
                return None
            try:
                return question(Store(timeout_s=TIMEOUT_S))
            except StoreError:
                self._failed_at = time.monotonic()
                return None

        return self._thread.submit(answer)

    def save(self, records: Iterable[Measurement]) -> None:
        self._unsaved += records
        if self._saving is None or self._saving.running() or self._saving.done():
            self._saving = self._thread.submit(self._write)

    def _write(self) -> None:
        """What cannot be written stays for the next time."""
        if records := self._unsaved[:]:
            try:
                self._writer = self._writer or Store(writable=True, timeout_s=TIMEOUT_S)
                self._writer.add(records)
            except StoreError as error:
                summary.note("trouble", f"results could not be stored: {error}")
            else:
                del self._unsaved[: len(records)]

    def claim(self, subject: str) -> bool:
        """False if another process of this machine has it. The system takes a claim back when its process ends."""
        try:
            self._lock(subject, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True

    def release(self, subject: str) -> None:
        with contextlib.suppress(OSError):
            self._lock(subject, fcntl.LOCK_UN)

    def release_once_saved(self, subject: str) -> None:
        self._thread.submit(self.release, subject)

    def _lock(self, subject: str, operation: int) -> None:
        if self._claims is not None:
            digest = hashlib.sha256(f"{default_location()} {subject}".encode(errors="replace")).digest()
            fcntl.lockf(self._claims, operation, 1, int.from_bytes(digest[:7]))


_by_process: dict[int, Shared] = {}


def shared() -> Shared:
    if (pid := os.getpid()) not in _by_process:
        _by_process.setdefault(pid, Shared())
    return _by_process[pid]
