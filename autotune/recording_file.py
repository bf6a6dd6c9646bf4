"""A file of counted calls, which several processes may add to at once."""

import json
import os
import sys
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import TypeAlias

from autotune.ops import AnyOp
from autotune_kernels.errors import InvalidInputError

if sys.platform != "win32":
    import fcntl

Call: TypeAlias = tuple[AnyOp, Hashable, str]
"""An op, a problem, and a launch as JSON or nothing."""

_LINE_START = b'{"problem":'


class RecordingFile:
    """Appends one line for each problem, and then raises that line's count in place, so the file stays small."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[Call, tuple[int, int]] = {}
        """The offset and the count of each line that this object wrote."""

    def add(self, calls: Counter[Call]) -> None:
        """Takes out of `calls` what it has written, so that after an error the rest can be tried again."""
        try:
            with self._opened() as (end, inside):
                for call in calls.keys() & self._lines.keys():
                    if self._raise_count(inside, call, calls[call]):
                        del calls[call]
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

    def _raise_count(self, stream: FileIO, call: Call, more: int) -> bool:
        """False if the line is no longer there, because someone has moved or edited the file."""
        offset, count = self._lines[call]
        stream.seek(offset)
        if stream.read(len(old := _line(call, count))) != old:
            return False
        stream.seek(offset)
        stream.write(_line(call, count + more))
        self._lines[call] = offset, count + more
        return True

    def _append(self, stream: FileIO, calls: Counter[Call]) -> None:
        stream.seek(max(stream.seek(0, os.SEEK_END) - 1, 0))
        if stream.read(1) not in (b"", b"\n"):  # a line was cut short
            stream.write(b"\n")
        lines = {call: _line(call, count) for call, count in calls.most_common()}
        text = b"\n".join([*lines.values(), b""])
        written = stream.write(text)  # in one piece, so that processes do not interleave
        end = stream.tell()
        offset = end - written
        for call, line in lines.items():
            if offset + len(line) <= end:
                self._lines[call] = offset, calls.pop(call)
            offset += len(line) + 1
        if calls:
            self._append(stream, calls)  # a short write names no cause, but the next one fails with it


def _line(call: Call, count: int) -> bytes:
    op, problem, launch = call
    fields, name = (json.dumps(part).encode() for part in (op.problem_to_json(problem), op.name))
    extra = b', "launch": %s' % launch.encode() if launch else b""
    return b'%s %s, "op": %s%s, "calls": %15d}' % (_LINE_START, fields, name, extra, count)
