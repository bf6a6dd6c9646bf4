"""A file of counted calls, which several processes may add to at once."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import InvalidInputError

if sys.platform != "win32":
    import fcntl

_LINE_START = b'{"problem":'


class RecordingFile:
    """Appends one line for each problem, and then raises that line's count in place, so the file stays small."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[AttentionProblem, tuple[int, int]] = {}
        """The offset and the count of each line that this object wrote."""

    def add(self, calls: Counter[AttentionProblem]) -> None:
        """Takes out of `calls` what it has written, so that after an error the rest can be tried again."""
        try:
            with self._opened() as (end, inside):
                for problem in calls.keys() & self._lines.keys():
                    if self._raise_count(inside, problem, calls[problem]):
                        del calls[problem]
                if calls:
                    self._append(end, calls)
        except OSError as error:
            raise InvalidInputError(f"cannot record to {self.path}: {error.strerror}") from error

    @contextmanager
    def _opened(self) -> Iterator[tuple[FileIO, FileIO]]:
        """One stream that appends, and one that writes in place."""
        with FileIO(self.path, "a+") as end, FileIO(self.path, "r+") as inside:
            if sys.platform != "win32":
                with suppress(OSError):  # only a network's file system needs the lock, and not all have one
                    fcntl.lockf(end, fcntl.LOCK_EX)
            if inside.read(len(_LINE_START)) not in (b"", _LINE_START):
                raise InvalidInputError(f"cannot record to {self.path}: it holds something else, so name a new file")
            yield end, inside

    def _raise_count(self, stream: FileIO, problem: AttentionProblem, more: int) -> bool:
        """False if the line is no longer there, because someone has moved or edited the file."""
        offset, count = self._lines[problem]
        stream.seek(offset)
        if stream.read(len(old := _line(problem, count))) != old:
            return False
        stream.seek(offset)
        stream.write(_line(problem, count + more))
        self._lines[problem] = offset, count + more
        return True

    def _append(self, stream: FileIO, calls: Counter[AttentionProblem]) -> None:
        stream.seek(max(stream.seek(0, os.SEEK_END) - 1, 0))
        if stream.read(1) not in (b"", b"\n"):  # a line was cut short
            stream.write(b"\n")
        lines = {problem: _line(problem, count) for problem, count in calls.most_common()}
        text = b"\n".join([*lines.values(), b""])
        written = stream.write(text)  # in one piece, so that processes do not interleave
        end = stream.tell()
        offset = end - written
        for problem, line in lines.items():
            if offset + len(line) <= end:
                self._lines[problem] = offset, calls.pop(problem)
            offset += len(line) + 1
        if calls:
            self._append(stream, calls)  # a short write names no cause, but the next one fails with it


def _line(problem: AttentionProblem, count: int) -> bytes:
    return b'%s %s, "calls": %15d}' % (_LINE_START, json.dumps(problem.to_json()).encode(), count)
