"""The order in which stored winners and an op's defaults are offered for a problem."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autotune.devices import Gpu
from autotune.lookup.choice import Choice, Source
from autotune.lookup.toolchain import staleness
from autotune.ops import AnyOp
from autotune_db import Device, Snapshot, Winner, canonical
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json

MAX_DISTANCE = 5.0
"""In doublings, added up over the sizes: a tuned problem serves others up to 32 times as large or as small."""


class Tuned(NamedTuple):
    problem: Any
    winner: Winner


@dataclass
class Shelf:
    """Winners of one architecture from one origin. Each kind is decoded once, when it is first needed."""

    snapshot: Snapshot
    is_shipped: bool
    _decoded: dict[tuple[str, str, Device], list[Tuned]] = field(default_factory=dict)

    def tuned(self, op: AnyOp, kind: Json, device: Device) -> list[Tuned]:
        key = (op.name, canonical(kind), device)
        if key not in self._decoded:
            self._decoded[key] = list(usable(op, self.snapshot.winners(op.name, kind, device)))
        return self._decoded[key]


def usable(op: AnyOp, winners: Iterable[Winner]) -> Iterator[Tuned]:
    """Skips the winners whose problems this release of the op does not understand."""
    for winner in winners:
        try:
            problem = op.problem_from_json(winner.problem)
        except InvalidInputError:
            continue
        if op.kind(problem) == winner.kind:
            yield Tuned(problem, winner)


class Request:
    """One problem on one GPU."""

    def __init__(self, op: AnyOp, problem: Any, gpu: Gpu, shelves: Sequence[Shelf]) -> None:
        self._op, self._problem, self._gpu, self._shelves = op, problem, gpu, shelves
        self._kind = op.kind(problem)

    def choices(self) -> Iterator[Choice]:
        """Best first, each config once."""
        offered = set()
        for choice in self._all_tiers():
            if (key := canonical(choice.config)) not in offered:
                offered.add(key)
                yield choice

    def _all_tiers(self) -> Iterator[Choice]:
        here = self._gpu.device
        if here.is_card:
            yield from self._tier("measured", lambda device: device == here, self._exact)
            yield from self._tier("nearest", lambda device: device == here, self._near)
        yield from self._tier("borrowed", lambda device: device.is_card and device != here, self._exact, self._near)
        yield from self._tier("compiled", lambda device: not device.is_card, self._exact, self._near)
        reason = f"the heuristic's choice: nothing usable is stored for {self._gpu.target.arch} near this problem"
        for config in self._op.default_configs(self._problem, self._gpu.target):
            yield Choice(dict(config), "default", False, None, reason)

    def _tier(
        self,
        source: Source,
        belongs: Callable[[Device], bool],
        *finders: Callable[[Shelf, list[Device]], list[Tuned]],
    ) -> Iterator[Choice]:
        stale = []
        for shelf in self._shelves:
            devices = sorted(filter(belongs, shelf.snapshot.devices(self._op.name, self._kind)))
            for tuned in (tuned for find in finders for tuned in find(shelf, devices)):
                if self._may_launch(source, tuned):
                    choice = choice_of(self._op, self._problem, source, tuned, shelf.is_shipped)
                    if choice.stale:
                        stale.append(choice)
                    else:
                        yield choice
        yield from stale

    def _exact(self, shelf: Shelf, devices: list[Device]) -> list[Tuned]:
        fields = self._op.problem_to_json(self._problem)
        found = (w for device in devices for w in shelf.snapshot.winners(self._op.name, self._kind, device, fields))
        return [Tuned(self._problem, winner) for winner in sorted(found, key=self._preference)]

    def _near(self, shelf: Shelf, devices: list[Device]) -> list[Tuned]:
        others = (tuned for device in devices for tuned in shelf.tuned(self._op, self._kind, device))
        spaced = ((self._op.distance(self._problem, tuned.problem), tuned) for tuned in others)
        near = [(far, tuned) for far, tuned in spaced if far <= MAX_DISTANCE and tuned.problem != self._problem]
        return [tuned for _, tuned in sorted(near, key=lambda pair: (pair[0], self._preference(pair[1].winner)))]

    def _preference(self, winner: Winner) -> tuple[float, float]:
        """The card most like this one in size, and then the latest result."""
        size_ratio = winner.device.multiprocessors / self._gpu.target.multiprocessors
        return abs(math.log(size_ratio)), -winner.date.timestamp()

    def _may_launch(self, source: Source, tuned: Tuned) -> bool:
        target = self._gpu.target
        fits = (tuned.winner.shared_memory or 0) <= target.shared_memory
        if not (fits and self._op.is_legal(self._problem, tuned.winner.config, target)):
            return False
        # All that speaks for an untimed config is that its binary fits, which says nothing of another binary.
        return source != "compiled" or _shares_binary(self._op, self._problem, tuned)


def choice_of(op: AnyOp, problem: Any, source: Source, tuned: Tuned, is_shipped: bool) -> Choice:
    winner, is_exact = tuned.winner, tuned.problem == problem
    subject = "this problem"
    if not is_exact:
        subject = f"{op.describe(tuned.problem)}, {op.distance(problem, tuned.problem):.1f} doublings away,"
    if winner.latency_us is None:
        notes = [f"{subject} was compiled for {winner.device.arch} and fits, but was never timed"]
    else:
        notes = [f"{subject} took {winner.latency_us:.1f} µs on {winner.device.name}"]
    if is_shipped:
        notes.append("from the shipped tables")
    if not is_exact and not _shares_binary(op, problem, tuned):
        notes.append("this shape needs another binary, which is used only if it fits")
    if why_stale := staleness(op, winner):
        notes.append(f"stale: {why_stale}")
    latency_us = winner.latency_us if is_exact else None
    return Choice(dict(winner.config), source, bool(why_stale), latency_us, "; ".join(notes), winner)


def _shares_binary(op: AnyOp, problem: Any, tuned: Tuned) -> bool:
    return op.compile_key(problem, tuned.winner.config) == op.compile_key(tuned.problem, tuned.winner.config)
