"""Noticing that a card was slow while some configs were timed, as it is until its clocks have risen."""

import math
from collections.abc import Hashable, Sequence

from autotune.tuning.backend import Measurer
from autotune.tuning.ledger import candidate_of, cost_of
from autotune_db import Measurement, canonical

DRIFT = 1.08


class Pacer:
    """One config, timed again after each batch. Its latency then is the pace at which that batch ran."""

    def __init__(self, trial: Measurement, earlier: Sequence[Measurement]) -> None:
        self._trial = trial
        self._pace = self._best_pace = cost_of(trial)
        self._paces = {canonical(each.config): self._pace for each in earlier}

    async def follow(self, measurer: Measurer, problem: Hashable, batch: Sequence[Measurement]) -> None:
        if list(batch) == [self._trial]:
            return
        before, timing = self._pace, (await measurer.screen(problem, candidate_of(self._trial), math.inf)).timing
        self._pace = timing.latency_us if timing else before
        self._best_pace = min(self._best_pace, self._pace)
        self._paces |= {canonical(trial.config): max(before, self._pace) for trial in batch}

    def drifted(self, ranking: Sequence[Measurement]) -> list[Measurement]:
        """Those that may have lost only because the card was slow at the time."""
        slowdowns = ((trial, self._paces.get(canonical(trial.config), 0) / self._best_pace) for trial in ranking)
        return [
            trial
            for trial, slowdown in slowdowns
            if slowdown > DRIFT and cost_of(trial) / slowdown < DRIFT * cost_of(ranking[0])
        ]
