"""From a problem to launches: the first config that fits, bound once and then launched at the cost of a lookup."""

from autotune.dispatch.preparing import Prepared, prepare, prepare_launches, runs_kernels
from autotune.dispatch.state import call_counts, reload, stats, warm_calls, warn_once

__all__ = [
    "Prepared",
    "call_counts",
    "prepare",
    "prepare_launches",
    "reload",
    "runs_kernels",
    "stats",
    "warm_calls",
    "warn_once",
]
