"""Notes which problems a program calls, and how often, for a later sweep."""

import atexit
import json
import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import InvalidInputError

active: list[Counter[AttentionProblem]] = []
"""The counts of each recording under way. The dispatcher calls `note` only while there is one."""

_lock = threading.Lock()
_LINE_START = b'{"problem":'


def note(problem: AttentionProblem) -> None:
    with _lock:
        for calls in active:
            calls[problem] += 1


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Counts the attention calls of every thread, and adds them to the file at the end, for `autotune sweep PATH`.

    The file is only ever appended to, so several runs or processes may share one.
    """
    file = _checked(path)
    calls: Counter[AttentionProblem] = Counter()
    with _lock:
        active.append(calls)
    try:
        yield
    finally:
        with _lock:
            active[:] = [other for other in active if other is not calls]
        lines = (json.dumps({"problem": problem.to_json(), "calls": count}) for problem, count in calls.most_common())
        with file.open("ab", buffering=0) as stream:  # one write, so that processes do not interleave
            stream.write("".join(f"{line}\n" for line in lines).encode())


def _checked(path: str | os.PathLike[str]) -> Path:
    """Fails before the program's work, not after it."""
    file = Path(os.path.expanduser(path)).absolute()
    try:
        with file.open("a+b") as stream:
            stream.seek(0)
            start = stream.read(len(_LINE_START))
    except OSError as error:
        raise InvalidInputError(f"cannot record to {file}: {error.strerror}") from error
    if start not in (b"", _LINE_START):
        raise InvalidInputError(f"cannot record to {file}: it holds something else, so name a new file")
    return file


def _forget_parents_calls() -> None:
    global _lock
    _lock = threading.Lock()
    for calls in active:
        calls.clear()


def _record_until_exit(path: str) -> None:
    from multiprocessing.util import Finalize, register_after_fork

    def close_at_exit(stack: ExitStack) -> None:
        Finalize(None, stack.close, exitpriority=0)  # a process that multiprocessing has forked skips `atexit`

    stack = ExitStack()
    try:
        stack.enter_context(record(path))
    except InvalidInputError as error:
        warnings.warn(f"AUTOTUNE_RECORD is ignored: {error}", stacklevel=2)
        return
    atexit.register(stack.close)
    close_at_exit(stack)
    register_after_fork(stack, close_at_exit)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_calls)
if _path := os.environ.get("AUTOTUNE_RECORD"):
    _record_until_exit(_path)
