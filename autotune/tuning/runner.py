"""One problem's search: asks for configs in batches, has them compiled and screened, and records what comes of each."""

import asyncio
import dataclasses
import math
from collections.abc import Hashable, Sequence

import numpy as np

from autotune.ops.configs import default_configs
from autotune.tuning.backend import Candidate, Measurer, Outcome, Status, spill_limit
from autotune.tuning.budget import Quota
from autotune.tuning.ledger import candidate_of, cost_of
from autotune.tuning.pacer import Pacer
from autotune.tuning.search import Search, Strategy
from autotune.tuning.task import Task
from autotune_db import Measurement, canonical
from autotune_kernels.op import Config

BATCHES = 5
MIN_BATCH, MAX_BATCH = 3, 32
SMALL_SPACE_ROUNDS = 4


class Runner:
    def __init__(
        self, task: Task, quota: Quota, hints: Sequence[Config] = (), strategy: Strategy = Search, seed: int = 0
    ) -> None:
        """`hints` have won elsewhere, and may not be legal here."""
        self._task, self._hints, self._strategy, self._seed = task, hints, strategy, seed
        self._ledger = ledger = task.ledger
        if quota.retune or not ledger.ranking():  # where all failed, the fault may have been the machine's
            ledger.trials.clear()
        if quota.is_exhaustive:
            ledger.trials = {name: trial for name, trial in ledger.trials.items() if trial.status != Status.SPILLS}
        self._neighbours = ledger.neighbours()
        self._defaults = default_configs(task.op, task.problem, task.gpu)
        self._space = [] if quota.recheck else list(task.op.space(task.problem, task.gpu.target))
        has_neighbour = any(choice.source == "nearest" and not choice.stale for choice in self._neighbours)
        self._quota = quota.fitted(len(self._space), has_neighbour)
        self._own_binaries = 0
        self._spill_limit = math.inf
        self._pacer: Pacer | None = None
        self.default: Config | None = None
        """The first of the op's defaults that fits."""
        self.has_tried = False
        task.lane.binaries.cached.update(self._key(trial.config) for trial in ledger.trials.values())

    @property
    def progress(self) -> float:
        return min(1.0, len(self._ledger.trials) / min(self._quota.trials, len(self._space) or math.inf))

    def has_nothing_to_do(self) -> bool:
        """Whether a stored winner already stands for all the search that the quota would buy."""
        ledger, quota = self._ledger, self._quota
        if not (ledger.has_fresh_winner and ledger.winner and 0 < len(ledger.trials) <= ledger.winner.trials):
            return False
        binaries = {self._key(trial.config) for trial in ledger.trials.values()}
        dropped = {self._key(trial.config) for trial in ledger.trials.values() if self._drops_binary(trial)}
        return (
            len(ledger.trials) >= quota.trials
            or 0 < quota.shared_binaries <= len(binaries)
            or all(canonical(config) in ledger.trials or self._key(config) in dropped for config in self._space)
        )

    async def run(self) -> None:
        ledger = self._ledger
        if not self._defaults:
            return
        musts = self._defaults[:1] + ([ledger.winner.config] if ledger.winner else [])
        seeds = [] if ledger.has_fresh_winner and ledger.trials else ledger.runners_up()
        if not self._quota.recheck:
            seeds += [choice.config for choice in self._neighbours]
            seeds += [config for config in self._defaults if config.keys() != self._defaults[0].keys()][:1]
            seeds += self._defaults if getattr(self._task.op, "tries_every_default", False) else []
            seeds += [hint for hint in self._hints if hint in self._space][:1]
        stored = [trial.config for trial in ledger.trials.values()]
        self._configs = list({canonical(config): config for config in musts + seeds + self._space + stored}.values())
        self._keys = [self._key(config) for config in self._configs]
        self._places = {canonical(config): place for place, config in enumerate(self._configs)}
        self._search = self._strategy(self._configs, 0, self._seed)
        self._search.suggest(self._places[canonical(config)] for config in seeds)
        self._open = np.ones(len(self._configs), dtype=bool)
        for trial in ledger.trials.values():
            self._learn(trial)

        batch = self._ask([self._places[canonical(config)] for config in musts])
        self._compile_small_space()
        await self._find_default()
        batch = [place for place in batch if canonical(self._configs[place]) not in ledger.trials]
        # Defaults that did not fit have used up trials, but an earlier winner is owed one in any case.
        while len(ledger.trials) + len(batch) > self._quota.trials and batch and self._configs[batch[-1]] not in musts:
            batch.pop()
        batch = batch or await self._ask_next()
        while batch and not self._task.is_late:
            await self._try([self._configs[place] for place in batch])
            batch = await self._ask_next()
        await self._retime_drifted()

    def _compile_small_space(self) -> None:
        """All at once, where the cores would otherwise idle, so that the GPU need not wait for each batch."""
        task, binaries = self._task, self._task.lane.binaries
        is_mostly_tried = self._quota.trials >= len(self._space) // 2
        is_small = len(binaries.cached.union(self._keys)) <= SMALL_SPACE_ROUNDS * binaries.width
        # Under a time budget, other problems' defaults would wait behind these, and might never be reached.
        if task.gpu.device.is_card and task.deadline == math.inf and is_mostly_tried and is_small:
            for config in self._space:
                task.request(task.problem, config)

    def _key(self, config: Config) -> Hashable:
        return self._task.op.compile_key(self._task.problem, config)

    async def _ask_next(self) -> list[int]:
        await asyncio.sleep(0)  # choosing takes milliseconds, so the next problem gets the GPU going first
        return [] if self._task.is_late else self._ask([])

    def _ask(self, musts: list[int]) -> list[int]:
        """The next batch, whose binaries start to compile."""
        quota, cached = self._quota, self._task.lane.binaries.cached
        trials_left = quota.trials - len(self._ledger.trials)
        size = min(trials_left, max(MIN_BATCH, min(quota.trials / BATCHES, MAX_BATCH)))
        shared_left = quota.shared_binaries - len(cached.intersection(self._keys))
        binaries_left = max(shared_left, quota.own_binaries - self._own_binaries, 0)
        if quota.recheck:
            size = trials_left
        # New binaries are spread over the batches, so that the later ones are chosen knowing of the earlier.
        share = max(2.0, binaries_left * size / trials_left) if 0 < trials_left < math.inf else math.inf
        last_binary = self._own_binaries + min(binaries_left, share)

        batch: list[int] = []
        musts = [place for place in dict.fromkeys(musts) if self._open[place]]
        while musts or len(batch) < size:
            place: int | None
            if musts:
                place = musts.pop(0)
            elif quota.is_exhaustive:
                place = int(self._open.argmax()) if self._open.any() else None
            elif self._own_binaries < last_binary:
                place = self._search.ask(self._open)
            else:
                place = self._search.ask(self._open & np.array([key in cached for key in self._keys]))
            if place is None:
                break
            batch.append(place)
            self._open[place] = False
            self._own_binaries += self._keys[place] not in cached
            self._task.request(self._task.problem, self._configs[place])
        return batch

    async def _find_default(self) -> None:
        for config in self._defaults:
            if canonical(config) not in self._ledger.trials:
                await self._try([config])
            trial = self._ledger.trials.get(canonical(config))
            if trial is None:
                return
            if trial.ok:
                self.default = config
                self._pacer = self._pacer or Pacer(trial, self._ledger.ranking())
                if not (self._quota.is_exhaustive or self._quota.recheck):
                    self._spill_limit = spill_limit(trial.spill_bytes)
                return
            if trial.status != Status.DOES_NOT_FIT:
                return

    async def _try(self, configs: Sequence[Config]) -> None:
        task = self._task
        configs = [config for config in configs if canonical(config) not in self._ledger.trials]
        compiled = await task.compiled([task.request(task.problem, config) for config in configs])
        try:
            candidates = []
            for config, outcome in zip(configs, compiled, strict=True):
                outcome = outcome and self._judge(outcome)
                if outcome and outcome.ok and outcome.resources:
                    candidates.append(Candidate(config, outcome.resources))
                elif outcome:
                    self._record(config, outcome)
            if candidates:
                async with task.lane.turn() as measurer:
                    await self._screen_batch(measurer, candidates)
        finally:
            self._ledger.save()

    def _judge(self, compiled: Outcome) -> Outcome:
        """Drops what is not worth running."""
        resources, limit = compiled.resources, self._task.gpu.target.shared_memory
        if resources and resources.shared_memory > limit:
            message = f"needs {resources.shared_memory:,} bytes of shared memory, of {limit:,}"
            return Outcome(Status.DOES_NOT_FIT, message, resources)
        if resources and resources.spill_bytes > self._spill_limit:
            return Outcome(Status.SPILLS, f"spills {resources.spill_bytes:,} bytes a thread", resources)
        return compiled

    async def _screen_batch(self, measurer: Measurer, candidates: Sequence[Candidate]) -> None:
        trials = [await self._screen(measurer, candidate) for candidate in candidates if not self._task.is_late]
        passed = [trial for trial in trials if trial.ok]
        if passed and self._task.gpu.device.is_card:
            self._pacer = self._pacer or Pacer(passed[0], self._ledger.ranking())
            await self._pacer.follow(measurer, self._task.problem, passed)

    async def _retime_drifted(self) -> None:
        drifted = self._pacer.drifted(self._ledger.ranking()) if self._pacer else []
        if drifted and not self._task.is_late:
            async with self._task.lane.turn() as measurer:
                for trial in drifted:
                    await self._screen(measurer, candidate_of(trial))

    async def _screen(self, measurer: Measurer, candidate: Candidate) -> Measurement:
        best = min(map(cost_of, self._ledger.trials.values()), default=math.inf)
        outcome = await measurer.screen(self._task.problem, candidate, best)
        return self._record(candidate.config, dataclasses.replace(outcome, resources=candidate.resources))

    def _record(self, config: Config, outcome: Outcome) -> Measurement:
        self.has_tried = True
        trial = self._ledger.record(config, outcome)
        self._learn(trial)
        return trial

    def _learn(self, trial: Measurement) -> None:
        place = self._places.get(canonical(trial.config))
        if place is None:  # a smaller default, outside the space
            return
        self._open[place] = False
        self._search.tell(place, cost_of(trial) if trial.ok else None)
        if self._drops_binary(trial):
            self._open &= np.array([key != self._keys[place] for key in self._keys])

    def _drops_binary(self, trial: Measurement) -> bool:
        """Whether the other configs that share its binary need no trial."""
        is_at_fault = trial.status in (Status.DOES_NOT_FIT, Status.SPILLS) or trial.shared_memory is None
        return is_at_fault and not self._quota.is_exhaustive
