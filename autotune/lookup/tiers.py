"""The order in which stored winners and an op's defaults are offered for a problem."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autotune.devices import Gpu
from autotune.lookup.choice import Choice, Source
from autotune.lookup.toolchain import staleness
from autotune_db import Device, Snapshot, Winner, canonical
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json, Op

MAX_DISTANCE = 5.0
"""In doublings, added up over the sizes: a tuned problem serves others up to 32 times as large or as small."""

AnyOp = Op[Any, Any]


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
                    choice = self._choice(source, tuned, shelf)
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
        config, target = tuned.winner.config, self._gpu.target
        if (tuned.winner.shared_memory or 0) > target.shared_memory or not self._op.is_legal(
            self._problem, config, target
        ):
            return False
        # All that speaks for an untimed config is that its binary fits, which says nothing of another binary.
        return source != "compiled" or self._shares_binary(tuned)

    def _shares_binary(self, tuned: Tuned) -> bool:
        config = tuned.winner.config
        return self._op.compile_key(self._problem, config) == self._op.compile_key(tuned.problem, config)

    def _choice(self, source: Source, tuned: Tuned, shelf: Shelf) -> Choice:
        winner, is_exact = tuned.winner, tuned.problem == self._problem
        subject = "this problem"
        if not is_exact:
            distance = self._op.distance(self._problem, tuned.problem)
            subject = f"{self._op.describe(tuned.problem)}, {distance:.1f} doublings away,"
        if winner.latency_us is None:
            notes = [f"{subject} was compiled for {winner.device.arch} and fits, but was never timed"]
        else:
            notes = [f"{subject} took {winner.latency_us:.1f} µs on {winner.device.name}"]
        if shelf.is_shipped:
            notes.append("from the shipped tables")
        if not is_exact and not self._shares_binary(tuned):
            notes.append("this shape needs another binary, which is used only if it fits")
        if why_stale := staleness(self._op, winner):
            notes.append(f"stale: {why_stale}")
        latency_us = winner.latency_us if is_exact else None
        return Choice(dict(winner.config), source, bool(why_stale), latency_us, "; ".join(notes), winner)
