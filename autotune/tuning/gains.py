"""What a new winner gains over the config that was served before it."""

from autotune.lookup import Choice
from autotune.tuning.backend import ProblemSkippedError
from autotune.tuning.ledger import candidate_of
from autotune.tuning.task import Task
from autotune_db import Winner, canonical
from autotune_kernels.op import Config


async def gain_over(task: Task, winner: Winner, served: Choice, default: Config | None) -> float | None:
    """From timings taken together, since a brief screening can be off by more than the gain."""
    if served.config == winner.config:
        return 1.0
    if served.source == "default" or served.config == default:  # the finals have timed the first that fits
        return winner.gain
    trial = task.ledger.trials.get(canonical(served.config))
    if trial is None or not trial.ok:
        return None
    try:
        async with task.lane.turn() as measurer:
            before, now = await measurer.race(task.problem, [candidate_of(trial), candidate_of(winner)])
    except ProblemSkippedError:
        return None
    return before.timing.latency_us / now.timing.latency_us if before.timing and now.timing else None
