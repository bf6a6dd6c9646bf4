"""One problem's page in the store: what earlier sweeps found, and what this one finds."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable

from autotune.devices import Gpu
from autotune.lookup import Choice, choices_in, staleness, toolchain_of, triton_version
from autotune.lookup.inheriting import inherited_winners
from autotune.lookup.toolchain import IN_A_PROGRAM, Stamp
from autotune.ops import AnyOp
from autotune.tuning.backend import Candidate, Outcome
from autotune_db import Measurement, Store, Winner, canonical
from autotune_db.store import Filter
from autotune_kernels.op import Config, Resources

NEIGHBOURS = 3
RUNNERS_UP = 3


def cost_of(trial: Measurement) -> float:
    """The latency, or the estimate where nothing is timed. Infinite for a failure."""
    return (trial.ok and (trial.latency_us or trial.estimate)) or math.inf


def preferring_this_triton(winners: Iterable[Winner]) -> list[Winner]:
    return sorted(winners, key=lambda winner: winner.toolchain.triton != triton_version())


def candidate_of(trial: Measurement) -> Candidate:
    return Candidate(trial.config, Resources(trial.shared_memory or 0, trial.registers or 0, trial.spill_bytes or 0))


class Ledger:
    def __init__(self, store: Store, op: AnyOp, gpu: Gpu, problem: Hashable, *, writes: bool = True) -> None:
        self._store, self._op, self._gpu, self._problem, self._writes = store, op, gpu, problem, writes
        self._kind, self._fields = op.kind(problem), op.problem_to_json(problem)
        self._unsaved: list[Measurement] = []
        where = Filter(op=op.name, kind=self._kind, problem=self._fields, device=gpu.device)
        stored = store.measurements(**where)
        comparable = (trial for trial in stored if Stamp.of(trial).fingerprint != IN_A_PROGRAM)
        self.trials = {canonical(trial.config): trial for trial in comparable if self._is_fresh(trial)}
        """Under this toolchain, by canonical config."""
        stored_winners = store.winners(**where) + inherited_winners(store, op, where)
        winners = [winner for winner in preferring_this_triton(stored_winners) if self._is_legal(winner)]
        self.winner = next(itertools.chain(filter(self._is_fresh, winners), winners), None)
        """Stale if there is no other."""

    @property
    def has_fresh_winner(self) -> bool:
        return self.winner is not None and self._is_fresh(self.winner)

    def ranking(self) -> list[Measurement]:
        """The trials that passed, best first."""
        return sorted((trial for trial in self.trials.values() if trial.ok), key=cost_of)

    def runners_up(self) -> list[Config]:
        others = self._store.runners_up(self.winner, RUNNERS_UP) if self.winner else []
        return [other.config for other in others if self._is_legal(other)]

    def neighbours(self) -> list[Choice]:
        """What the dispatcher would try: the winners of nearby sizes, of other cards, and of the shipped tables."""
        choices = choices_in(self._store, self._op, self._problem, self._gpu)
        return [choice for choice in itertools.islice(choices, NEIGHBOURS) if choice.source != "default"]

    def record(self, config: Config, outcome: Outcome) -> Measurement:
        trial = Measurement(
            op=self._op.name,
            kind=self._kind,
            problem=self._fields,
            device=self._gpu.device,
            toolchain=toolchain_of(self._op, config),
            config=config,
            status=outcome.status.value,
            message=outcome.message.replace("\0", ""),
            latency_us=outcome.timing.latency_us if outcome.timing else None,
            spread=outcome.timing.spread if outcome.timing else None,
            error=outcome.error,
            estimate=outcome.estimate,
            **(dataclasses.asdict(outcome.resources) if outcome.resources else {}),
        )
        self.trials[canonical(config)] = trial
        self._unsaved.append(trial)
        return trial

    def crown(self, best: Measurement, default: Measurement | None, fingerprint: str) -> None:
        default_us = default.latency_us if default else None
        toolchain = toolchain_of(self._op, best.config, fingerprint)
        best = dataclasses.replace(best, toolchain=toolchain)
        self.winner = Winner.of(best, default_latency_us=default_us, trials=len(self.trials))
        if outline := getattr(self._op, "outline", None):
            self.winner = dataclasses.replace(self.winner, launch=outline(self._problem))
        self._unsaved.append(self.winner)

    def depose(self) -> None:
        """Removes a winner that has failed, and has no successor."""
        if self.winner and self._writes:
            self._store.remove([self.winner])
        self.winner = None

    def save(self) -> None:
        unsaved, self._unsaved = self._unsaved, []
        if unsaved and self._writes:
            self._store.add(unsaved)

    def _is_legal(self, record: Measurement) -> bool:
        return self._op.is_legal(self._problem, record.config, self._gpu.target)

    def _is_fresh(self, record: Measurement) -> bool:
        return self._is_legal(record) and not staleness(self._op, record)
