"""Back ends in this process, for tests of the search and the sweep."""

import asyncio
import functools
from collections import Counter

import toy_op
from toy_workers import CARD

from autotune.tuning.backend import Outcome
from autotune.tuning.budget import Budget
from autotune.tuning.lane import Binaries, Lane
from autotune.tuning.sweep import Sweep
from autotune.tuning.timing import time_briefly, time_together


class SimulatedClock:
    """Each call returns its true microseconds. `disturb` gives the factor by which a burst at some time is off."""

    def __init__(self, disturb=lambda now_us: 1.0):
        self.now_us = 0.0
        self._disturb = disturb

    def capture(self, calls):
        total = sum(call() for call in calls)
        return lambda: total

    def time(self, bursts):
        elapsed = []
        for call, repeats in bursts:
            elapsed.append(call() * repeats * self._disturb(self.now_us))
            self.now_us += elapsed[-1]
        return elapsed


class Simulated:
    width = 2

    def __init__(self, latency_us=toy_op.latency_us, clock=None):
        self.compiled = []
        self.screened = Counter()
        self._latency_us = latency_us
        self._clock = clock or SimulatedClock()

    async def compile(self, problem, config):
        self.compiled.append(toy_op.SOUND.compile_key(problem, config))
        return Outcome(resources=toy_op.resources(config))

    async def fingerprint(self, problem, config):
        return ""

    async def screen(self, problem, candidate, best_us):
        self.screened[problem, *(candidate.config[name] for name in toy_op.DEFAULT)] += 1
        return Outcome(timing=time_briefly(self._calls(problem, candidate), self._clock, best_us), error=0.0)

    async def vet(self, problem, candidate):
        return Outcome()

    async def race(self, problem, candidates):
        timings = time_together([self._calls(problem, candidate) for candidate in candidates], self._clock)
        return [Outcome(timing=timing) for timing in timings]

    def _calls(self, problem, candidate):
        return [functools.partial(self._latency_us, problem, candidate.config)]


def lane_of(backend):
    return Lane(Binaries(backend), backend)


def run_sweep(store, problems, backend=None, *, op=toy_op.SOUND, gpu=CARD, lanes=None, seed=0, **budget):
    weights = problems if isinstance(problems, dict) else dict.fromkeys(problems, 1.0)
    sweep = Sweep(op, gpu, store, lanes or [lane_of(backend or Simulated())], weights, Budget(**budget), seed=seed)
    asyncio.run(sweep.run())
    return sweep.results
