"""Notes which problems a program calls, and how often, for a later sweep."""

import atexit
import os
import threading
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.util import Finalize
from pathlib import Path

from autotune.ops import AnyOp
from autotune.recording_file import Call, RecordingFile
from autotune_kernels.errors import InvalidInputError

_SAVE_EVERY_S = 2.0

active: list["_Recording"] = []
"""The recordings under way. The dispatcher calls `note` only while there is one."""

_lock = threading.Lock()


def note(op: AnyOp, problem: Hashable, launch: str = "") -> None:
    """`launch` is a JSON object, for an op that cannot make inputs from a problem alone."""
    with _lock:
        for recording in active:
            recording.unsaved[op, problem, launch] += 1
            if recording.at_exit is None:
                recording.start_saving()


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Counts every thread's calls of any op, and adds them to the file as it goes, for `autotune sweep PATH`.

    What the file holds is kept, so several runs or processes may share one.
    """
    recording = _begin(path)
    try:
        yield
    finally:
        recording.end()


@contextmanager
def paused() -> Iterator[None]:
    """Leaves out every thread's calls, such as a warm-up's, which say nothing of the program's work."""
    with _lock:
        under_way, active[:] = active[:], []
    try:
        yield
    finally:
        with _lock:
            active.extend(under_way)


class _Recording:
    """A thread saves its counts, so that no call waits for the disk and a killed process loses only the last ones."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(os.path.expanduser(path)).absolute()
        self.start_afresh()
        self._file.add(Counter())  # a bad path fails before the program's work, not after it

    def start_afresh(self) -> None:
        self.unsaved: Counter[Call] = Counter()
        self.at_exit: Finalize | None = None
        self._file = RecordingFile(self._path)
        self._ended, self._file_lock = threading.Event(), threading.Lock()

    def start_saving(self) -> None:
        """Waits for the first call, so that a process that makes none gets no thread."""
        self.at_exit = Finalize(None, self.end, exitpriority=0)  # a child that multiprocessing forked skips `atexit`
        with suppress(RuntimeError):  # Python is exiting, and `end` is near
            threading.Thread(target=self._keep_saving, name="autotune.record", daemon=True).start()

    def end(self) -> None:
        with _lock:
            if self not in active:
                return
            active.remove(self)
        if self.at_exit is not None:
            self.at_exit.cancel()
        self._ended.set()
        self._save()

    def _keep_saving(self) -> None:
        while not self._ended.wait(_SAVE_EVERY_S):
            try:
                self._save()
            except InvalidInputError as error:
                warnings.warn(f"{error}. The counts are kept, and will be tried again", RuntimeWarning, stacklevel=1)

    def _save(self) -> None:
        with self._file_lock:
            with _lock:
                calls, self.unsaved = self.unsaved, Counter()
            try:
                if calls:
                    self._file.add(calls)
            finally:
                with _lock:
                    self.unsaved.update(calls)


def _begin(path: str | os.PathLike[str]) -> _Recording:
    recording = _Recording(path)
    with _lock:
        active.append(recording)
    return recording


def _forget_parents_calls() -> None:
    global _lock
    _lock = threading.Lock()
    for recording in active:
        recording.start_afresh()


def _record_until_exit(path: str) -> None:
    try:
        atexit.register(_begin(path).end)
    except InvalidInputError as error:
        warnings.warn(f"AUTOTUNE_RECORD is ignored: {error}", stacklevel=2)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_calls)
if _path := os.environ.get("AUTOTUNE_RECORD"):
    _record_until_exit(_path)
