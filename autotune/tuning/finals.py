"""Choosing the winner: the best few are checked many times, on ragged lengths too, and then timed together.

Where a call's lengths may be ragged without the dispatcher knowing, the winner is the fastest on average over both.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence

from autotune.tuning.backend import Measurer, Outcome
from autotune.tuning.ledger import candidate_of, cost_of
from autotune.tuning.task import Task
from autotune_db import Measurement, canonical
from autotune_kernels.op import Config

CHALLENGERS = 3
NOISY_CHALLENGERS = 6
CONTENTION = 0.08  # a brief timing may be off by this much from a sustained one
LEAST_GAIN = 0.015  # how closely a kernel repeats its own time from run to run
LEAST_ESTIMATED_GAIN = 0.2  # an estimate is off by about half of this


async def hold_finals(task: Task, default: Config | None) -> None:
    """Crowns a winner if any config passes. A gain inside the noise keeps the earlier winner, or else the default."""
    ledger = task.ledger
    incumbent = ledger.winner.config if ledger.winner else None
    keepers = [canonical(config) for config in (incumbent, default) if config is not None]
    vetted: set[str] = set()
    is_timed_twice = task.gpu.device.is_card and task.op.hides_lengths(task.problem)
    while finalists := _finalists(task, keepers, of_each_variant=is_timed_twice):
        unvetted = [trial for trial in finalists if canonical(trial.config) not in vetted]
        vetted.update(canonical(trial.config) for trial in unvetted)
        await _compile_ahead(task, finalists)
        async with task.lane.turn() as measurer:
            if not await _vet(task, measurer, unvetted):
                continue
            outcomes = await _race(task.problem, measurer, finalists)
            on_twin = (
                await _race(task.op.ragged_twin(task.problem), measurer, finalists) if is_timed_twice else outcomes
            )
        outcomes = [own if twin.ok else twin for own, twin in zip(outcomes, on_twin, strict=True)]
        for trial, outcome in zip(finalists, outcomes, strict=True):
            _amend(task, trial, dataclasses.replace(outcome, error=trial.error))
        if all(outcome.ok for outcome in outcomes):
            judged = map(_on_average, outcomes, on_twin)
            results = {canonical(trial.config): outcome for trial, outcome in zip(finalists, judged, strict=True)}
            best = min(results, key=lambda name: _cost(results[name]))
            kept = (name for name in keepers if name in results and not _beats(results[best], results[name]))
            baseline = ledger.trials[keepers[-1]] if default is not None and keepers[-1] in results else None
            winner = ledger.trials[next(kept, best)]
            ledger.crown(winner, baseline, await task.lane.binaries.compiler.fingerprint(task.problem, winner.config))
            return
    # A winner that only failed to compile stays: it has compiled before, so the fault is this machine's.
    if ledger.has_fresh_winner and (failed := ledger.trials.get(keepers[0])) and failed.shared_memory is not None:
        ledger.depose()


def _finalists(task: Task, keepers: Sequence[str], *, of_each_variant: bool) -> list[Measurement]:
    """With `of_each_variant`, also each one's best that is in contention: the ranking saw equal lengths alone."""
    if not (ranking := task.ledger.ranking()):
        return []
    noise = max(trial.spread or 0.0 for trial in ranking[:CHALLENGERS])
    limit = cost_of(ranking[0]) * (1 + max(CONTENTION, 3 * noise))
    challengers = ranking[: NOISY_CHALLENGERS if 3 * noise > CONTENTION else CHALLENGERS]
    if of_each_variant:
        challengers += {task.op.variant(trial.config): trial for trial in reversed(ranking)}.values()
    return [
        trial
        for trial in ranking
        if (trial in challengers and cost_of(trial) <= limit) or canonical(trial.config) in keepers
    ]


async def _compile_ahead(task: Task, finalists: Sequence[Measurement]) -> None:
    """Else the measuring worker would compile, with the GPU idle, what an earlier sweep timed."""
    if task.gpu.device.is_card:
        problems = (task.problem, task.op.ragged_twin(task.problem))
        pairs = [(problem, trial.config) for problem in problems for trial in finalists]
        await task.compiled([task.request(*pair) for pair in pairs if task.op.is_legal(*pair, task.gpu.target)])


async def _vet(task: Task, measurer: Measurer, trials: Sequence[Measurement]) -> bool:
    """Whether all pass."""
    failed = []
    for problem in dict.fromkeys((task.op.ragged_twin(task.problem), task.problem)):
        for trial in trials:
            if trial not in failed and task.op.is_legal(problem, trial.config, task.gpu.target):
                outcome = await measurer.vet(problem, candidate_of(trial))
                if not outcome.ok:
                    where = "" if problem == task.problem else f"on {task.op.describe(problem)}: "
                    _amend(task, trial, dataclasses.replace(outcome, message=where + outcome.message))
                    failed.append(trial)
    return not failed


async def _race(problem: Hashable, measurer: Measurer, finalists: Sequence[Measurement]) -> list[Outcome]:
    candidates = [candidate_of(trial) for trial in finalists]
    outcomes = await measurer.race(problem, candidates)
    if len(candidates) > 1 and not any(outcome.ok for outcome in outcomes):  # one has brought down all
        return [(await measurer.race(problem, [candidate]))[0] for candidate in candidates]
    return outcomes


def _amend(task: Task, trial: Measurement, outcome: Outcome) -> None:
    task.ledger.record(trial.config, dataclasses.replace(outcome, resources=candidate_of(trial).resources))


def _on_average(first: Outcome, second: Outcome) -> Outcome:
    if not (first.timing and second.timing):
        return first
    latency_us = math.sqrt(first.timing.latency_us * second.timing.latency_us)
    noisier = max(first.timing, second.timing, key=lambda timing: timing.error)
    return dataclasses.replace(first, timing=dataclasses.replace(noisier, latency_us=latency_us))


def _cost(outcome: Outcome) -> float:
    return outcome.timing.latency_us if outcome.timing else outcome.estimate or math.inf


def _beats(challenger: Outcome, keeper: Outcome) -> bool:
    if challenger.timing and keeper.timing:
        return challenger.timing.clearly_beats(keeper.timing, LEAST_GAIN)
    return (challenger.estimate or 0.0) * (1 + LEAST_ESTIMATED_GAIN) < (keeper.estimate or 0.0)
