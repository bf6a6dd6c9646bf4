"""Timing launches so that contenders compare fairly.

A card reaches its power cap within 50 ms, and any idle moment flatters whoever runs next. So every contender's CUDA
graph is captured first, and the graphs are then replayed in bursts, back to back, in shuffled order.
"""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

Call: TypeAlias = Callable[[], object]

BURST_US = 25_000.0
GRAPH_US = 1_000.0  # a shorter graph would time its own launch
MAX_ROTATION = 128
ROUNDS_AT_ONCE = 3
SETTLED_ERROR = 0.0075
SIGNIFICANCE = 3.5  # standard errors: the best of several equals is often two or three ahead
CLEAR_LOSS = 1.3


@dataclass(frozen=True)
class Timing:
    latency_us: float
    """The median of the bursts, for one call."""
    spread: float = 0.0
    """The standard deviation of the bursts, as a share of the latency."""
    bursts: int = 1

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        median = statistics.median(samples)
        return cls(median, statistics.stdev(samples) / median if len(samples) > 1 else 0.0, len(samples))

    @property
    def error(self) -> float:
        """The standard error of the median, as a share of it."""
        return 1.25 * self.spread / math.sqrt(self.bursts)

    def clearly_beats(self, other: "Timing", margin: float = 0.0) -> bool:
        """Whether this is faster by more than both `margin` and the noise."""
        return other.latency_us / self.latency_us - 1 > max(margin, SIGNIFICANCE * math.hypot(self.error, other.error))


class Clock(Protocol):
    def capture(self, calls: Sequence[Call]) -> Call:
        """One call that does the work of all of these."""

    def time(self, bursts: Sequence[tuple[Call, int]]) -> list[float]:
        """Runs each call so many times, with no pause between bursts. Returns the microseconds of each burst."""


class CudaClock:
    """CUDA graphs and events, on the current device."""

    def capture(self, calls: Sequence[Call]) -> Call:
        import torch

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in calls:
                call()
        return graph.replay

    def time(self, bursts: Sequence[tuple[Call, int]]) -> list[float]:
        import torch

        marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(bursts) + 1)]
        marks[0].record()
        for (call, repeats), mark in zip(bursts, marks[1:], strict=True):
            for _ in range(repeats):
                call()
            mark.record()
        marks[-1].synchronize()
        return [1000 * start.elapsed_time(end) for start, end in itertools.pairwise(marks)]


class HostClock:
    """For work that is done when its call returns."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self._now = now

    def capture(self, calls: Sequence[Call]) -> Call:
        return lambda: [call() for call in calls]

    def time(self, bursts: Sequence[tuple[Call, int]]) -> list[float]:
        marks = [self._now()]
        for call, repeats in bursts:
            for _ in range(repeats):
                call()
            marks.append(self._now())
        return [1e6 * (end - start) for start, end in itertools.pairwise(marks)]


@dataclass(frozen=True)
class _Graph:
    replay: Call
    calls: int
    replay_us: float

    @classmethod
    def capture(cls, rotation: Sequence[Call], clock: Clock) -> "_Graph":
        # Each first run is thrown away: it compiles, loads or uploads.
        eager_us = clock.time([(rotation[0], 1)] * 2)[1]
        calls = list(rotation) * math.ceil(GRAPH_US / max(eager_us, 50.0) / len(rotation))
        replay = clock.capture(calls)
        return cls(replay, len(calls), max(clock.time([(replay, 1)] * 2)[1], 1.0))


def rotation_size(touched_bytes: int, held_bytes: int, l2_bytes: int, spare_bytes: int) -> int:
    """How many sets of inputs to rotate over, so that no call finds its own in the L2 cache, if memory allows.

    One call reads and writes `touched_bytes` of a set that takes up `held_bytes`.
    """
    wanted = math.ceil(3 * l2_bytes / max(touched_bytes, 1))
    return max(1, min(wanted, spare_bytes // max(held_bytes, 1), MAX_ROTATION))


def _joint_error(timings: Sequence[Timing]) -> float:
    """A few bursts can agree by chance, so only the noise of all the contenders together is believed."""
    return math.sqrt(statistics.fmean(timing.error**2 for timing in timings))


def are_precise(timings: Sequence[Timing]) -> bool:
    return _joint_error(timings) < SETTLED_ERROR


def show_the_fastest(timings: Sequence[Timing]) -> bool:
    best, *others = sorted(timing.latency_us for timing in timings)
    return are_precise(timings) or (bool(others) and others[0] / best - 1 > 6 * _joint_error(timings))


def time_together(
    contenders: Sequence[Sequence[Call]],
    clock: Clock | None = None,
    *,
    max_rounds: int = 30,
    until: Callable[[Sequence[Timing]], bool] = show_the_fastest,
) -> list[Timing]:
    """Times each contender, given as one call for each set of inputs. The calls must be fit for a CUDA graph.

    A round is one burst of each. They come a few at a time, until the timings are good enough.
    """
    clock = clock or CudaClock()
    graphs = [_Graph.capture(rotation, clock) for rotation in contenders]
    samples: list[list[float]] = [[] for _ in graphs]
    shuffler = random.Random(0)
    warm_up = list(range(len(graphs))) * math.ceil(3 / len(graphs))
    while True:
        rounds = min(ROUNDS_AT_ONCE, max_rounds - len(samples[0]))
        order = [index for _ in range(rounds) for index in shuffler.sample(range(len(graphs)), len(graphs))]
        latencies = _time_bursts([graphs[index] for index in warm_up + order], BURST_US, clock)
        for index, latency in zip(order, latencies[len(warm_up) :], strict=True):
            samples[index].append(latency)
        timings = [Timing.of(own) for own in samples]
        if len(samples[0]) >= max_rounds or until(timings):
            return timings
        warm_up = warm_up[:1]


def time_briefly(rotation: Sequence[Call], clock: Clock, best_us: float = math.inf) -> Timing:
    """A few milliseconds' look at one candidate, or less if it clearly loses to `best_us`."""
    graph = _Graph.capture(rotation, clock)
    if graph.replay_us / graph.calls > CLEAR_LOSS * best_us:
        return Timing(graph.replay_us / graph.calls)
    return Timing.of(_time_bursts([graph] * 4, GRAPH_US, clock)[1:])


def _time_bursts(graphs: Sequence[_Graph], burst_us: float, clock: Clock) -> list[float]:
    repeats = [max(1, round(burst_us / graph.replay_us)) for graph in graphs]
    elapsed = clock.time([(graph.replay, count) for graph, count in zip(graphs, repeats, strict=True)])
    return [total / (count * graph.calls) for total, graph, count in zip(elapsed, graphs, repeats, strict=True)]
