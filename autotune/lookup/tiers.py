"""The order in which stored winners and an op's defaults are offered for a problem."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from autotune.devices import Gpu
from autotune.lookup.choice import Choice, Source
from autotune.lookup.toolchain import staleness
from autotune.ops import AnyOp
from autotune.ops.configs import default_configs
from autotune_db import Device, Snapshot, Winner, best_first, canonical
from autotune_db.records import precedence
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json

MAX_DISTANCE = 5.0
"""In doublings, added up over the sizes: a tuned problem serves others up to 32 times as large or as small."""

_Devices = Callable[[Device], bool]


class Tuned(NamedTuple):
    problem: Any
    winner: Winner


@dataclass(eq=False)
class Shelf:
    """Winners of one architecture from one origin. A kind's problems are decoded once, when a neighbour is sought."""

    snapshot: Snapshot
    is_shipped: bool
    decoded: dict[Hashable, list[Winner]] = field(default_factory=dict)
    """Winners that a request has found. Searches that found none are not kept, so it cannot outgrow the snapshot."""
    _problems: dict[tuple[str, str], list[Any]] = field(default_factory=dict)

    def problems(self, op: AnyOp, kind: Json) -> list[Any]:
        key = (op.name, canonical(kind))
        if key not in self._problems:
            problems = (_understood(op, fields) for fields in self.snapshot.problems(op.name, kind))
            self._problems[key] = [problem for problem in problems if problem is not None and op.kind(problem) == kind]
        return self._problems[key]

    def is_known_to_lack(self, op: AnyOp, canonical_kind: str) -> bool:
        return self._problems.get((op.name, canonical_kind)) == []


def usable(op: AnyOp, winners: Iterable[Winner]) -> Iterator[Tuned]:
    """Skips the winners whose problems this release of the op does not understand."""
    for winner in winners:
        problem = _understood(op, winner.problem)
        if problem is not None and op.kind(problem) == winner.kind:
            yield Tuned(problem, winner)


def _understood(op: AnyOp, fields: Json) -> Any:
    try:
        return op.problem_from_json(fields)
    except InvalidInputError:
        return None


class Request:
    """One problem on one GPU."""

    def __init__(self, op: AnyOp, problem: Any, gpu: Gpu, shelves: Sequence[Shelf]) -> None:
        self._op, self._problem, self._gpu = op, problem, gpu
        self._kind = op.kind(problem)
        canonical_kind = canonical(self._kind)
        self._shelves = [shelf for shelf in shelves if not shelf.is_known_to_lack(op, canonical_kind)]
        self._neighbours: dict[Shelf, list[tuple[float, Any]]] = {}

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
        yield from default_choices(self._op, self._problem, self._gpu)

    def _tier(self, source: Source, on: _Devices, *finders: Callable[[Shelf], Iterable[list[Any]]]) -> Iterator[Choice]:
        """A finder gives groups of equally distant problems, the closest first."""
        stale = []
        for shelf in self._shelves:
            groups = (group for find in finders for group in find(shelf))
            for tuned in (tuned for group in groups for tuned in self._tuned(shelf, group, source, on)):
                if not self._may_launch(source, tuned):
                    continue
                better = () if shelf.is_shipped else self._better_shipped(tuned, source, on)
                offers = [*((each, True) for each in better), (tuned, shelf.is_shipped)]
                if staleness(self._op, tuned.winner):
                    stale += offers
                else:
                    yield from (choice_of(self._op, self._problem, source, *each) for each in offers)
        yield from (choice_of(self._op, self._problem, source, *each) for each in stale)

    def _better_shipped(self, own: Tuned, source: Source, on: _Devices) -> Iterator[Tuned]:
        """The database may have a slower winner from an import, which must not displace the shipped one."""
        for shelf in (shelf for shelf in self._shelves if shelf.is_shipped):
            for rival in self._tuned(shelf, [own.problem], source, on):
                if (
                    _outruns(rival.winner, own.winner)
                    and self._may_launch(source, rival)
                    and bool(staleness(self._op, rival.winner)) == bool(staleness(self._op, own.winner))
                ):
                    yield rival

    def _exact(self, _: Shelf) -> Iterator[list[Any]]:
        yield [self._problem]

    def _near(self, shelf: Shelf) -> Iterator[list[Any]]:
        if shelf not in self._neighbours:
            others = (other for other in shelf.problems(self._op, self._kind) if other != self._problem)
            spaced = ((self._op.distance(self._problem, other), other) for other in others)
            self._neighbours[shelf] = sorted((pair for pair in spaced if pair[0] <= MAX_DISTANCE), key=itemgetter(0))
        for _, group in groupby(self._neighbours[shelf], key=itemgetter(0)):
            yield [other for _, other in group]

    def _tuned(self, shelf: Shelf, problems: list[Any], source: Source, on: _Devices) -> list[Tuned]:
        found = (Tuned(problem, winner) for problem in problems for winner in self._winners(shelf, problem, source, on))
        ranked = sorted(found, key=lambda tuned: self._preference(tuned.winner))
        # The fastest of a problem's winners comes first, whatever their dates, so that no import slows it down.
        return best_first(ranked, lambda tuned: tuned.winner) if len(ranked) > 1 else ranked

    def _winners(self, shelf: Shelf, problem: Any, source: Source, on: _Devices) -> list[Winner]:
        key = (self._op.name, problem, source, self._gpu.device)  # the last two decide `on`
        if (winners := shelf.decoded.get(key)) is None:
            winners = list(shelf.snapshot.winners(self._op.name, self._kind, self._op.problem_to_json(problem), on))
            if winners:
                shelf.decoded[key] = winners
        return winners

    def _preference(self, winner: Winner) -> tuple[float, float]:
        """The card most like this one in size, and then the latest result."""
        size_ratio = winner.device.multiprocessors / self._gpu.target.multiprocessors
        return abs(math.log(size_ratio)), -winner.date.timestamp()

    def _may_launch(self, source: Source, tuned: Tuned) -> bool:
        target, config = self._gpu.target, tuned.winner.config
        fits = (tuned.winner.shared_memory or 0) <= target.shared_memory
        if not (fits and self._op.is_legal(self._problem, config, target)):
            return False
        if tuned.problem != self._problem and not self._op.carries_over(config, tuned.problem, self._problem, target):
            return False
        # All that speaks for an untimed config is that its binary fits, which says nothing of another binary.
        return source != "compiled" or _shares_binary(self._op, self._problem, tuned)


def _outruns(rival: Winner, own: Winner) -> bool:
    """A longer time with more gain over the default means a slower card, as under a power cap, not a worse config."""
    if rival.device != own.device or rival.config == own.config or (rival.gain and own.gain and own.gain > rival.gain):
        return False
    return precedence(rival)[0] < precedence(own)[0]


def default_choices(op: AnyOp, problem: Any, gpu: Gpu) -> Iterator[Choice]:
    reason = f"the heuristic's choice: nothing usable is stored for {gpu.target.arch} near this problem"
    for config in default_configs(op, problem, gpu):
        yield Choice(dict(config), "default", False, None, reason)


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
    key = getattr(op, "rough_compile_key", op.compile_key)
    return key(problem, tuned.winner.config) == key(tuned.problem, tuned.winner.config)
