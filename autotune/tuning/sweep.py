"""A sweep: which problems are worked on when, and on which lane."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal

from autotune.devices import Gpu
from autotune.lookup import Choice
from autotune.lookup.catalog import choices_among, shelves_in
from autotune.ops import AnyOp
from autotune.tuning.backend import EXPECTED, BackendLostError, ProblemSkippedError
from autotune.tuning.budget import MEASURED, Budget, Quota
from autotune.tuning.finals import hold_finals
from autotune.tuning.gains import gain_over
from autotune.tuning.lane import Lane
from autotune.tuning.ledger import Ledger, cost_of
from autotune.tuning.runner import Runner
from autotune.tuning.search import Search, Strategy
from autotune.tuning.task import Task
from autotune_db import Measurement, Store, Winner, canonical
from autotune_kernels.op import Config

MIN_OPEN, MAX_OPEN = 3, 16
FINALS_SECONDS = 0.7
FLOPS_PER_BYTE = 100
"""Roughly where a GPU stops being bound by memory, and starts being bound by arithmetic."""


@dataclass(frozen=True)
class Result:
    problem: Hashable
    state: Literal["tuned", "kept", "skipped", "failed", "unreached"]
    """`kept` is a winner of an earlier sweep, and `failed` means that no config passed."""
    winner: Winner | None = None
    reason: str = ""
    trials: int = 0
    faults: tuple[Measurement, ...] = ()
    """The first trial with each status that a sound kernel would not have."""
    fault_counts: Mapping[str, int] = field(default_factory=dict)
    incumbent: Measurement | None = None
    """How the config that was the winner before has now done."""
    gain_over_served: float | None = None
    """The time of the config that lookup gave before the sweep, over the winner's."""


@dataclass(eq=False)
class _Job:
    problem: Hashable
    kind: str
    quota: Quota
    stake: float | None = None
    """For a problem that is being refined: the time that hangs on each further trial."""


@dataclass
class Sweep:
    """Several problems are open on each lane, so that one is measured while others wait for the compiler."""

    op: AnyOp
    gpu: Gpu
    store: Store
    lanes: Sequence[Lane]
    weights: Mapping[Hashable, float]
    budget: Budget = field(default_factory=Budget)
    quota: Quota | None = None
    """In place of the budget's first."""
    writes: bool = True
    compares: bool = False
    """Whether to time each winner against what was served before."""
    strategy: Strategy = Search
    seed: int = 0
    on_result: Callable[[Result], None] = lambda result: None
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.results = {problem: Result(problem, "unreached") for problem in self.weights}
        self.lost: list[str] = []
        """Why lanes were lost, where others went on."""
        quota = self.quota or self.budget.first_quota(self.gpu.device.is_card)
        if quota == MEASURED:
            quota = replace(quota, own_binaries=getattr(self.op, "own_binaries", quota.own_binaries))
        heaviest_first = sorted(self.weights, key=self._likely_time, reverse=True)
        self._waiting = [_Job(problem, canonical(self.op.kind(problem)), quota) for problem in heaviest_first]
        self._open: dict[asyncio.Task[Result], tuple[_Job, Lane]] = {}
        self._runners: dict[_Job, Runner] = {}
        self._kinds_of: dict[Lane, set[str]] = {lane: set() for lane in self.lanes}
        # Read now: each winner of this sweep will change what its neighbours are served.
        self._served = self._served_now() if self.compares and self.gpu.device.is_card else {}
        self.finished = 0
        self._deadline = math.inf
        if seconds := self.budget.seconds:
            finals = FINALS_SECONDS * min(len(self.weights), self._slots(self.lanes[0])) * self.gpu.device.is_card
            self._deadline = self.started + seconds - min(finals, seconds / 4)

    @property
    def progress(self) -> float:
        if self.budget.seconds:
            return min(1.0, (time.monotonic() - self.started) / self.budget.seconds)
        return (self.finished + sum(runner.progress for runner in list(self._runners.values()))) / len(self.weights)

    async def run(self) -> None:
        """Each result is stored as it comes, so an interrupted sweep loses at most the trials under way."""
        try:
            while self._fill_lanes():
                done, _ = await asyncio.wait(self._open, return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in self._open if task in done]:
                    self._close(task)
        finally:
            for task in self._open:
                task.cancel()
            await asyncio.gather(*self._open, return_exceptions=True)
            for lane in self.lanes:
                await lane.binaries.cancel()

    def _served_now(self) -> dict[Hashable, Choice]:
        shelves = shelves_in(self.store, self.gpu)

        def first(problem: Hashable) -> Iterator[Choice]:
            return islice(choices_among(shelves, self.op, problem, self.gpu), 1)

        return {problem: choice for problem in self.weights for choice in first(problem)}

    def _likely_time(self, problem: Hashable) -> float:
        return self.weights[problem] * max(self.op.bytes_moved(problem), self.op.flops(problem) / FLOPS_PER_BYTE, 1)

    def _slots(self, lane: Lane) -> int:
        sharers = sum(other.binaries is lane.binaries for other in self.lanes)
        return min(max(lane.binaries.width // sharers, MIN_OPEN), MAX_OPEN)

    def _fill_lanes(self) -> bool:
        """Whether anything is open."""
        has_opened = time.monotonic() < self._deadline
        while has_opened:
            has_opened = False
            for lane in self._kinds_of:
                if job := self._next_for(lane):
                    self._waiting.remove(job)
                    self._kinds_of[lane].add(job.kind)
                    self._open[asyncio.create_task(self._tune(job, lane))] = job, lane
                    has_opened = True
        return bool(self._open)

    def _next_for(self, lane: Lane) -> _Job | None:
        """The problems of a kind go one after another where they can, each with the last one's binaries and winner."""
        open_kinds = Counter(job.kind for job, its_lane in self._open.values() if its_lane is lane)
        if not self._waiting or open_kinds.total() >= self._slots(lane):
            return None
        jobs = [job for job in self._waiting if job.stake is None]
        jobs = jobs or sorted(self._waiting, key=lambda job: -(job.stake or 0))[:1]
        # A kind that another lane has begun would be compiled again here.
        elsewhere = {job.kind for job, its_lane in self._open.values() if its_lane is not lane} - self._kinds_of[lane]
        job = min(jobs, key=lambda job: (open_kinds[job.kind], job.kind in elsewhere))
        return job if not open_kinds[job.kind] or open_kinds.total() < MIN_OPEN else None

    def _close(self, task: asyncio.Task[Result]) -> None:
        job, lane = self._open.pop(task)
        self._runners.pop(job, None)
        try:
            result = task.result()
        except BackendLostError as error:
            self._waiting.insert(0, job)
            if self._kinds_of.pop(lane, None) is not None:
                self.lost.append(str(error))
            if not self._kinds_of:
                raise
            return
        earlier = self.results[job.problem]
        if job.stake is None or result.state in ("tuned", "failed"):
            self.results[job.problem] = result
            self.finished += job.stake is None
            self.on_result(result)
        has_advanced = job.stake is None or result.trials > earlier.trials
        if result.winner and has_advanced and (quota := self.budget.further_quota(result.trials)):
            stake = self.weights[job.problem] * cost_of(result.winner) / max(result.trials, 1)
            self._waiting.append(_Job(job.problem, job.kind, quota, stake))

    async def _tune(self, job: _Job, lane: Lane) -> Result:
        ledger = Ledger(self.store, self.op, self.gpu, job.problem, writes=self.writes)
        incumbent = ledger.winner
        task = Task(self.op, self.gpu, job.problem, lane, ledger, self._deadline)
        runner = self._runners[job] = Runner(task, job.quota, self._hints(job), self.strategy, self.seed)
        if runner.has_nothing_to_do():
            return Result(job.problem, "kept", incumbent, trials=len(ledger.trials))
        try:
            await runner.run()
            if task.is_late and not (runner.has_tried and ledger.ranking()):
                return Result(job.problem, "unreached")
            await hold_finals(task, runner.default)
        except ProblemSkippedError as error:
            return Result(job.problem, "skipped", reason=str(error))
        finally:
            ledger.save()
        served = self._served.get(job.problem)
        faults = [trial for trial in ledger.trials.values() if trial.status not in EXPECTED]
        winner = ledger.winner if ledger.winner is not incumbent else None
        return Result(
            job.problem,
            "tuned" if winner else "failed",
            winner,
            reason="" if winner else _why_none_passed(faults or list(ledger.trials.values())),
            trials=len(ledger.trials),
            faults=tuple({trial.status: trial for trial in reversed(faults)}.values()),
            fault_counts=Counter(trial.status for trial in faults),
            incumbent=ledger.trials.get(canonical(incumbent.config)) if incumbent else None,
            gain_over_served=await gain_over(task, winner, served, runner.default) if winner and served else None,
        )

    def _hints(self, job: _Job) -> list[Config]:
        """This sweep's winners of other kinds, by how few fields of their problems differ."""
        fields, kind = self.op.problem_to_json(job.problem), self.op.kind(job.problem)
        winners = [result.winner for result in self.results.values() if result.winner and result.winner.kind != kind]
        winners.sort(key=lambda w: sum(w.problem.get(name) != fields.get(name) for name in {*w.problem, *fields}))
        return [winner.config for winner in winners[:8]]


def _why_none_passed(failures: Sequence[Measurement]) -> str:
    if not failures:
        return "the op has no config for it"
    return f"no config passed; the first: {failures[0].message.partition(chr(10))[0]}"
