"""The export format: a header, one record a line, and an end mark that gives a cut file away.

Lines are sorted, and the frame holds no count or date, so that exports diff and merge well in git.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from autotune_db import codec
from autotune_db.errors import StoreError
from autotune_db.records import Measurement, Winner, canonical

FORMAT = "autotune"
VERSION = 1
SQLITE_MAGIC = b"SQLite format 3\0"
_HEADER = {"format": FORMAT, "version": VERSION}
_END = {"end": True}
_RECORD_TYPES: dict[str, type[Measurement]] = {"winner": Winner, "measurement": Measurement}


def dump(records: Iterable[Measurement]) -> Iterator[bytes]:
    yield _line(_HEADER)
    yield from sorted(map(_record_line, records))
    yield _line(_END)


def load(content: bytes, name: str) -> list[Measurement]:
    """All of the records, or a StoreError that names the first bad line."""
    if content.startswith(SQLITE_MAGIC):
        raise StoreError(f"{name} is a SQLite database, which cannot be streamed: give `autotune db import` its name")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise StoreError(f"{name} is not an autotune export: it is not text. If it is compressed, unpack it") from None
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
    _check_header(next(lines, (1, ""))[1], name)
    records = []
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
                records.append(_record(fields))
        except (ValueError, RecursionError) as error:
            raise StoreError(f"{name} is damaged at line {number}: {error}. Export it again") from error
    if is_open:
        raise StoreError(f"{name} is cut short: its last line should be {json.dumps(_END)}. Copy or export it again")
    return records


def _check_header(line: str, name: str) -> None:
    try:
        header = _parse(line)
    except (ValueError, RecursionError):
        header = {}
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
    record = codec.from_json(record_type, fields)
    codec.to_row(record)  # refuses now, with a line number, whatever the store would
    return record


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
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    return fields
