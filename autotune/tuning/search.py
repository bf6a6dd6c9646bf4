"""The strategy: which configs of a finite space to try next. It knows of costs only, and nothing of kernels.

Optuna's TPE looks for good values of each parameter anywhere in the space. It is slow to settle the last few percent,
so its proposals take turns with those of a Gaussian process, which looks around the best configs so far.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from autotune.tuning.surrogate import Geometry, Mask, Surrogate
from autotune_kernels.op import Config

TPE_EVERY = 3
TPE_WARM_UP = 8
WORST_RATIO = 2.0  # all that is slower than this, or fails, is equally bad
FAILED = 1000.0  # above the log of any cost

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Searcher(Protocol):
    """Configs are known by their place in the space."""

    def suggest(self, indices: Iterable[int]) -> None:
        """These are likely to be good, so they go first."""

    def ask(self, allowed: Mask) -> int | None:
        """None if none is allowed. What has been asked for or told of is never allowed again."""

    def tell(self, index: int, cost: float | None) -> None:
        """None is a failure. A config may be told again, or without having been asked for."""


Strategy: TypeAlias = Callable[[Sequence[Config], int, int], Searcher]
"""From the space, the place of the default config, and a seed."""


class Search:
    def __init__(self, space: Sequence[Config], start: int, seed: int = 0) -> None:
        self._geometry = Geometry(space)
        self._surrogate = Surrogate(self._geometry, seed)
        self._starts = self._geometry.counterparts(start)
        self._queue = list(self._starts)
        self._log_costs: dict[int, float] = {}
        self._pending: set[int] = set()
        self._proposals = 0
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=0, seed=seed))
        self._distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(0, len(axis.values) - 1)
            if axis.is_ordered
            else CategoricalDistribution(range(len(axis.values)))
            for name, axis in self._geometry.axes.items()
        }

    def suggest(self, indices: Iterable[int]) -> None:
        fresh = [index for index in dict.fromkeys(indices) if index not in self._starts]
        self._starts += fresh
        self._queue[:0] = fresh

    def ask(self, allowed: Mask) -> int | None:
        if not allowed.any():
            return None
        index = next((index for index in self._queue if allowed[index]), None)
        if index is None:
            self._proposals += 1
            is_tpe_turn = len(self._log_costs) >= TPE_WARM_UP and self._proposals % TPE_EVERY == 0
            index = self._ask_tpe(allowed) if is_tpe_turn else self._ask_surrogate(allowed)
        self._pending.add(index)
        return index

    def tell(self, index: int, cost: float | None) -> None:
        self._pending.discard(index)
        self._log_costs[index] = math.inf if cost is None else math.log(cost)

    def _losses(self) -> dict[int, float]:
        """Logs of each cost over the best. TPE would ignore a trial told as failed, so failures get a finite loss."""
        best = min((cost for cost in self._log_costs.values() if cost < math.inf), default=0.0)
        return {index: min(cost - best, math.log(WORST_RATIO)) for index, cost in self._log_costs.items()}

    def _ask_surrogate(self, allowed: Mask) -> int:
        return self._surrogate.most_promising(self._losses(), self._pending, self._starts, allowed)

    def _ask_tpe(self, allowed: Mask) -> int:
        told = {trial.user_attrs.get("index") for trial in self._study.get_trials(deepcopy=False)}
        for index, log_cost in self._log_costs.items():
            if index not in told:
                steps = self._geometry.steps[index]
                trial = optuna.trial.create_trial(
                    params=steps,
                    distributions={name: self._distributions[name] for name in steps},
                    value=min(log_cost, FAILED),
                    user_attrs={"index": index},
                )
                self._study.add_trial(trial)
        proposal = self._study.ask(self._distributions)
        # What TPE proposes is often tried already, or outside the space. The nearest config that is neither stands in.
        self._study.tell(proposal, state=optuna.trial.TrialState.FAIL)
        return int(np.where(allowed, self._geometry.distances_to(proposal.params), np.inf).argmin())


class RandomSearch:
    """What any search must beat."""

    def __init__(self, space: Sequence[Config], start: int, seed: int = 0) -> None:
        self._order = [int(index) for index in np.random.default_rng(seed).permutation(len(space))]

    def suggest(self, indices: Iterable[int]) -> None:
        pass

    def ask(self, allowed: Mask) -> int | None:
        return next((index for index in self._order if allowed[index]), None)

    def tell(self, index: int, cost: float | None) -> None:
        pass
