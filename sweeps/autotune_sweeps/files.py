"""Opens files as people save them: gzipped or not, in any Unicode encoding, with any line ends."""

import codecs
import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import limits

Binary: TypeAlias = io.BufferedReader | gzip.GzipFile

_HEAD_CHARACTERS = 2**20
_GZIP_MAGIC = b"\x1f\x8b"
# Terminal colours, Markdown fences, and the invisible marks that web pages and joined files leave behind.
_DEBRIS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|^```\w*$|[\u200b\ufeff\x1a]", re.MULTILINE)


@contextmanager
def open_binary(path: Path) -> Iterator[Binary]:
    """Read once from start to end, so a pipe will do."""
    try:
        with path.open("rb") as stream:
            yield gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(_GZIP_MAGIC) else stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidInputError(f"the gzip data is damaged or cut short ({error}): copy the file again") from error
    except OSError as error:
        raise InvalidInputError(f"cannot be read: {error.strerror or error}") from error


class TextFile:
    """Its `head` tells what it is. Then `whole` reads it into memory, or `read` streams it."""

    def __init__(self, stream: Binary) -> None:
        self._text = io.TextIOWrapper(stream, encoding=_encoding(stream.peek(4)[:4]), errors="replace")
        self.head = self._unread = self._text.read(_HEAD_CHARACTERS)
        if not self.head.strip():
            raise InvalidInputError("the file is empty")
        if "\0" in self.head[:1024]:
            raise InvalidInputError("not a text file: save a spreadsheet as CSV, and name a model's folder or config")

    def read(self, size: int) -> bytes:
        """The next characters, in UTF-8."""
        chunk, self._unread = self._unread[:size], self._unread[size:]
        return (chunk or self._text.read(size)).encode()

    def whole(self) -> str:
        content = bytearray()
        while chunk := self.read(_HEAD_CHARACTERS):
            content += chunk
            limits.require_within(len(content) / 2**20, limits.MAX_FILE_MIB, "MiB in a file other than a trace")
        return unicodedata.normalize("NFKC", _DEBRIS.sub("", content.decode()))


def _encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0\0" in (start[::2], start[1::2]):  # ASCII in UTF-16 with no byte-order mark
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"
