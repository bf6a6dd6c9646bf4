"""Counted calls as a workload."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping

from autotune_kernels.attention.problem import AttentionProblem
from autotune_sweeps.grid import Grid, Reading

MAX_SIZES_KEPT_APART = 32
_VARYING = ("batch", "seqlen", "q_len")
_STEP_CLASSES = {"batch": (4, 64), "q_len": (1, 4, 16, 256), "seqlen": (8192,)}
"""Where each class ends. A step's sizes are buckets already, but an engine fills hundreds of those."""


def reading_of_calls(calls: Mapping[AttentionProblem, float]) -> Reading:
    """Most called first. A program that generates text calls every length, so crowded sizes are merged."""
    families: defaultdict[str, list[AttentionProblem]] = defaultdict(list)
    for problem in calls:
        families[repr(problem.all_fields() | dict.fromkeys(_VARYING))].append(problem)
    merged: defaultdict[AttentionProblem, float] = defaultdict(float)
    for family in families.values():
        stand_ins: dict[object, AttentionProblem] = {}
        for problem in sorted(family, key=lambda each: (calls[each], each.seqlen, each.q_len), reverse=True):
            bucket = _size_class(problem) if len(family) > MAX_SIZES_KEPT_APART else problem
            merged[stand_ins.setdefault(bucket, problem)] += calls[problem]
    reading = Reading([Grid.point(problem.to_json(), calls=count) for problem, count in Counter(merged).most_common()])
    if len(merged) < len(calls):
        reading.notes.append(f"{len(calls):,} problems are merged into {len(merged)}: the most called of like sizes")
    return reading


def _size_class(problem: AttentionProblem) -> tuple[int, ...]:
    if problem.is_step:
        return tuple(bisect_left(bounds, getattr(problem, name)) for name, bounds in _STEP_CLASSES.items())
    return tuple((getattr(problem, name) - 1).bit_length() for name in _VARYING)
