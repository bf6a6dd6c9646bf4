"""The export format: a header, one record a line, and an end mark that gives a cut file away.

Lines are sorted, and the frame holds no count or date, so that exports diff and merge well in git.
"""

import io
import json
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any, NoReturn

from autotune_db import codec
from autotune_db.errors import StoreError
from autotune_db.records import Measurement, Winner, canonical
from autotune_db.replacing import SQLITE_MAGIC
from autotune_db.spool import Spool
from autotune_db.streams import as_stream

FORMAT = "autotune"
VERSION = 1
MAX_LINE_MIB = 4
_MAX_LINE = MAX_LINE_MIB * 2**20
_CHUNK_BYTES = 2**16
_HEADER = {"format": FORMAT, "version": VERSION}
_END = {"end": True}
_RECORD_TYPES: dict[str, type[Measurement]] = {"winner": Winner, "measurement": Measurement}


def dump(records: Iterable[Measurement]) -> Iterator[bytes]:
    """In chunks. All the records are read before this returns, so one that fails does so before anything is sent."""
    lines = Spool(((_record_line(record),) for record in records), width=1).rows(sort=True)

    def chunks() -> Iterator[bytes]:
        chunk = bytearray(_line(_HEADER))
        for (line,) in lines:
            chunk += line
            if len(chunk) >= _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        yield bytes(chunk + _line(_END))

    return chunks()


def load(content: bytes, name: str) -> list[Measurement]:
    return list(read(io.BytesIO(content), name))


def read(stream: IO[bytes], name: str) -> Iterator[Measurement]:
    """Raises a StoreError that names the first bad line, so nothing may be kept until this has ended."""
    lines = _lines(stream, name)
    _check_header(next(lines, (1, ""))[1], name)
    is_open = True
    for number, line in lines:
        try:
            fields = _parse(line)
            if "format" in fields and not is_open:  # exports joined end to end
                _check_header(line, f"{name}, line {number},")
                is_open = True
            elif not is_open:
                raise ValueError("it follows the end mark")
            elif fields == _END:
                is_open = False
            else:
                yield _record(fields)
        except ValueError as error:
            raise StoreError(f"{name} is damaged at line {number}: {error}. Export it again") from error
    if is_open:
        raise StoreError(f"{name} is cut short: its last line should be {json.dumps(_END)}. Copy or export it again")


def is_export(start: bytes) -> bool:
    """Whether a file begins as an export of any version does."""
    first_line = start.decode(json.detect_encoding(start), errors="replace").lstrip().partition("\n")[0]
    return _header(first_line).get("format") == FORMAT


def _lines(stream: IO[bytes], name: str) -> Iterator[tuple[int, str]]:
    start = stream.read(len(SQLITE_MAGIC))
    if start == SQLITE_MAGIC:
        raise StoreError(f"{name} is a SQLite database, which cannot be streamed: give `autotune db import` its name")
    whole = as_stream(chain([start], iter(partial(stream.read, _CHUNK_BYTES), b"")))  # a pipe cannot seek back
    text = io.TextIOWrapper(whole, json.detect_encoding(start), newline="\n")
    try:
        for number, line in enumerate(iter(partial(text.readline, _MAX_LINE + 1), ""), 1):
            if len(line) > _MAX_LINE:
                raise StoreError(
                    f"{name} is not an autotune export: line {number} is longer than the limit of {MAX_LINE_MIB} MiB"
                )
            if not line.isspace():
                yield number, line
    except UnicodeError:
        raise StoreError(f"{name} is not an autotune export: it is not text. If it is compressed, unpack it") from None


def _header(line: str) -> dict[str, Any]:
    try:
        return _parse(line)
    except ValueError:
        return {}


def _check_header(line: str, name: str) -> None:
    header = _header(line)
    version = header.get("version")
    if header.get("format") != FORMAT or type(version) is not int or version < 1:
        raise StoreError(
            f"{name} is not an autotune export, whose first line is {json.dumps(_HEADER)}: "
            "make one with `autotune db export FILE`"
        )
    if version > VERSION:
        raise StoreError(
            f"{name} is from a newer release (format {version}, this one reads {VERSION}): upgrade autotune"
        )


def _record(fields: dict[str, Any]) -> Measurement:
    record_type = _RECORD_TYPES.get(str(fields.pop("record", None)))
    if record_type is None:
        raise ValueError(f"record must be one of {', '.join(_RECORD_TYPES)}")
    return codec.from_json(record_type, fields)


def _record_line(record: Measurement) -> bytes:
    fields = codec.to_json(record)
    for name in ("kind", "problem", "config"):
        fields[name] = json.loads(canonical(fields[name]))
    return _line({"record": "winner" if isinstance(record, Winner) else "measurement", **fields})


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")


_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode


def _parse(line: str) -> dict[str, Any]:
    try:
        fields = _decode(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}, column {error.colno})") from error
    except ValueError as error:
        if "integer string conversion" in str(error):
            raise ValueError(f"a number is longer than the limit of {sys.get_int_max_str_digits():,} digits") from None
        raise
    except RecursionError:
        raise ValueError(codec.TOO_DEEP) from None
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    codec.require_shallow(fields, line)
    return fields
