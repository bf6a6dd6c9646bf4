"""Records as JSON objects and as table rows. Whatever is decoded is checked, since it may come from anywhere."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, TypeVar

from autotune_db.migrations.config_names import renamed
from autotune_db.records import Device, Json, Measurement, Toolchain, Winner, canonical

Record = TypeVar("Record", bound=Measurement)

MAX_KEY_BYTES = 2600  # PostgreSQL indexes no more
MAX_DEPTH = 32
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
_LARGEST = 2**53
_NANOSECOND_US = 0.001
_REALS = ("latency_us", "spread", "error", "estimate", "default_latency_us")
_COUNTS = ("shared_memory", "registers", "spill_bytes", "trials")
_TEXTS = ("status", "message", "launch")
_EVIDENCE = (*_TEXTS, *_REALS, *_COUNTS)
_IDENTITY = ("op", "device", "kind", "problem", "toolchain", "config")
_ARCH = re.compile(r"[a-z0-9-]{1,32}")


def to_json(record: Measurement) -> Json:
    identity = {name: getattr(record, name) for name in _IDENTITY}
    nested = {"device": dict(vars(record.device)), "toolchain": dict(vars(record.toolchain))}
    return {**identity, **nested, **_evidence(record), "date": _date_text(record.date)}


def from_json(record_type: type[Record], fields: Mapping[str, Any]) -> Record:
    """Raises ValueError, naming what is wrong, for whatever the store would refuse."""
    for name in (*_IDENTITY, "date"):
        if name not in fields:
            raise ValueError(f"{name} is missing")
    for name in fields:
        if name not in record_type.__dataclass_fields__:
            raise ValueError(f"unknown field {name!r:.80}")
    nested = {
        "device": _nested(Device, "device", fields["device"]),
        "toolchain": _nested(Toolchain, "toolchain", fields["toolchain"]),
        "date": _date(fields["date"]),
        "config": renamed(fields["op"], fields["problem"], fields["config"]),
    }
    record = record_type(**{**fields, **nested})
    to_row(record)
    return record


def to_row(record: Measurement) -> tuple[str, ...]:
    """In the order of `schema.COLUMNS`. Raises ValueError for a record that could not be read back."""
    check(record)
    key = (
        record.device.arch,
        record.op,
        canonical(record.kind),
        canonical(record.problem),
        device_key(record.device),
        record.toolchain.triton,
        record.toolchain.source,
        canonical(record.config),
    )
    if len("".join(key).encode()) > MAX_KEY_BYTES:
        raise ValueError(f"its problem and config take more than the limit of {MAX_KEY_BYTES:,} bytes")
    return (*key, _date_text(record.date), canonical(_evidence(record)))


def from_row(record_type: type[Record], row: Sequence[str]) -> Record | None:
    """None for a row that this release cannot use. Evidence that a later release added is ignored."""
    _, op, kind, problem, device, triton, source, config, date, evidence = row
    try:
        known = record_type.__dataclass_fields__
        record = record_type(
            op=op,
            kind=json.loads(kind),
            problem=(fields := json.loads(problem)),
            device=device_from_key(device),
            toolchain=Toolchain(triton, source),
            config=renamed(op, fields, json.loads(config)),
            date=_date(date),
            **{name: value for name, value in json.loads(evidence).items() if name in known},
        )
        check(record)
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    return record


@lru_cache(maxsize=256)
def device_key(device: Device) -> str:
    return canonical(vars(device))


@lru_cache(maxsize=256)
def device_from_key(key: str) -> Device:
    device: Device = _nested(Device, "device", json.loads(key))
    return device


def require_shallow(value: Any, text: str) -> None:
    """`text` is the JSON that it was read from."""
    if text.count("{") + text.count("[") <= MAX_DEPTH:
        return
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        level = [each for each in inner if isinstance(each, dict | list)]
    if level:
        raise ValueError(TOO_DEEP)


def check(record: Measurement) -> None:
    for name in ("kind", "problem", "config"):
        _require(isinstance(getattr(record, name), dict), name, "an object")
    _require(all(isinstance(value, int | float | str | None) for value in record.config.values()), "config", "flat")
    _require(_is_name(record.op) and bool(record.op), "op", "a name")
    _require(_is_name(record.status), "status", "a word")
    for name in ("message", "launch"):
        _require(isinstance(getattr(record, name, ""), str), name, "text")
    _require(_is_name(record.toolchain.triton) and _is_name(record.toolchain.source), "toolchain", "text")
    _check_device(record.device)
    for name in _REALS:
        value = getattr(record, name, None)
        unbounded = name in ("error", "estimate") and isinstance(value, float)
        _require(value is None or unbounded or _is_number(value, int | float), name, "a number from 0")
    for name in _COUNTS:
        value = getattr(record, name, None)
        _require(value is None or _is_number(value, int), name, "a whole number from 0")
    _require(record.latency_us is None or record.latency_us >= _NANOSECOND_US, "latency_us", "a nanosecond or more")
    _require(record.device.is_card or record.latency_us is None, "latency_us", "left out on a device without a name")
    if isinstance(record, Winner):
        _require(record.ok, "a winner's status", "ok")
        _require(record.latency_us is not None or not record.device.is_card, "a winner on a card", "timed")


def _check_device(device: Device) -> None:
    _require(isinstance(device.arch, str) and bool(_ARCH.fullmatch(device.arch)), "arch", "a name such as sm86")
    _require(_is_name(device.name), "a device's name", "text")
    sizes = (device.multiprocessors, device.shared_memory)
    _require(all(_is_number(size, int) and size > 0 for size in sizes), "a device's sizes", "whole numbers from 1")


def _evidence(record: Measurement) -> Json:
    values = ((name, getattr(record, name, None)) for name in _EVIDENCE)
    return {
        name: value
        for name, value in values
        if value is not None and value != "" and not (isinstance(value, float) and not math.isfinite(value))
    }


def _nested(record_type: Any, name: str, fields: Any) -> Any:
    names = record_type.__dataclass_fields__.keys()
    _require(isinstance(fields, dict) and fields.keys() == names, name, f"an object with {', '.join(names)}")
    return record_type(**fields)


def _date(text: Any) -> datetime:
    try:
        date = datetime.fromisoformat(text)
        return (date if date.tzinfo else date.replace(tzinfo=UTC)).astimezone(UTC)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"date must be in ISO 8601 form, not {text!r:.80}") from None


def _date_text(date: datetime) -> str:
    """Of one width and zone, so that text order is time order."""
    return date.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable()


def _is_number(value: Any, number_type: Any) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool) and 0 <= value <= _LARGEST


def _require(holds: bool, name: str, expected: str) -> None:
    if not holds:
        raise ValueError(f"{name} must be {expected}")
