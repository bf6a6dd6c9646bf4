"""What the store holds. It treats kinds, problems and configs as opaque JSON objects."""

import json
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias, TypeVar

Json: TypeAlias = dict[str, Any]
_Item = TypeVar("_Item")

OK = "ok"
_CLOCK_SKEW = timedelta(days=1)

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode


def canonical(value: Json) -> str:
    """The one spelling of a JSON object, which serves as its key."""
    return _encode(value)


@dataclass(frozen=True, order=True)
class Device:
    """A model of card. Without a name it is a bare architecture, for which configs are compiled but never timed."""

    arch: str
    name: str
    multiprocessors: int
    shared_memory: int

    @property
    def is_card(self) -> bool:
        return bool(self.name)

    @property
    def label(self) -> str:
        return f"{self.name or 'compile-only'} ({self.arch})"


@dataclass(frozen=True, order=True)
class Toolchain:
    triton: str
    source: str
    """The hash of the kernel's source. After a colon, a winner adds what is true of it alone."""

    @property
    def common(self) -> "Toolchain":
        """What a winner has in common with the other records of its sweep."""
        return Toolchain(self.triton, self.source.partition(":")[0])


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One config tried on one problem. Trying it again on the same device and toolchain replaces the record."""

    op: str
    kind: Json
    problem: Json
    device: Device
    toolchain: Toolchain
    config: Json
    status: str = OK
    """`ok`, or a word for what went wrong."""
    message: str = ""
    """Why it failed, or what may have disturbed its timing."""
    latency_us: float | None = None
    spread: float | None = None
    """The noise in `latency_us`, as a fraction of it."""
    error: float | None = None
    """Against the reference. One that is not finite is stored as None."""
    estimate: float | None = None
    """The op's cost without a unit, which ranks configs when none can be timed."""
    shared_memory: int | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    date: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def ok(self) -> bool:
        return self.status == OK


@dataclass(frozen=True, kw_only=True)
class Winner(Measurement):
    """The config that a sweep chose. It has a latency exactly when on a card.

    A sweep leaves one for each problem, device and Triton version. A merge may bring rivals, and keeps them all: only
    the machine that looks a problem up can tell which of them are legal and fresh there.
    """

    default_latency_us: float | None = None
    trials: int = 0
    """How many distinct configs were tried."""
    launch: str = ""
    """The shapes and numbers of the call that it won on, where the problem does not say enough to compile it."""

    @classmethod
    def of(cls, best: Measurement, *, default_latency_us: float | None = None, trials: int = 0) -> "Winner":
        """Dated now."""
        decision = {"default_latency_us": default_latency_us, "trials": trials, "date": datetime.now(UTC)}
        return cls(**{**vars(best), **decision})

    @property
    def gain(self) -> float | None:
        """How many times faster than the default."""
        return self.default_latency_us / self.latency_us if self.default_latency_us and self.latency_us else None


def recency(record: Measurement) -> tuple[bool, float]:
    """A sort key, the latest first. A date in the future comes from a wrong clock, and goes last."""
    return record.date > datetime.now(UTC) + _CLOCK_SKEW, -record.date.timestamp()


def precedence(winner: Winner) -> tuple[float, bool, float]:
    """A sort key among the winners of one problem and device: the fastest first, and then the latest."""
    return (winner.latency_us or winner.estimate or math.inf, *recency(winner))


def best_first(items: Iterable[_Item], winner_of: Callable[[_Item], Winner]) -> list[_Item]:
    """Brings the winners of each problem and device together where the first stood, in order of precedence."""
    rivals: dict[Hashable, list[_Item]] = {}
    for item in items:
        winner = winner_of(item)
        rivals.setdefault((winner.op, canonical(winner.problem), winner.device), []).append(item)
    return [item for own in rivals.values() for item in sorted(own, key=lambda item: precedence(winner_of(item)))]
