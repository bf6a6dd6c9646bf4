"""Counted calls as a workload."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from autotune_sweeps.attention import ATTENTION_SCHEMA
from autotune_sweeps.grid import Grid, Reading
from autotune_sweeps.schema import Schema

MAX_SIZES_KEPT_APART = 32


def reading_of_calls(calls: Mapping[Any, float], schema: Schema = ATTENTION_SCHEMA) -> Reading:
    """Most called first. A program that generates text calls every length, so crowded sizes are merged."""
    families: defaultdict[str, list[Any]] = defaultdict(list)
    for problem in calls:
        families[repr(schema.fields(problem) | dict.fromkeys(schema.sizes(problem)))].append(problem)
    merged: defaultdict[Any, float] = defaultdict(float)
    for family in families.values():
        stand_ins: dict[object, Any] = {}
        for problem in sorted(family, key=lambda each: (calls[each], *schema.sizes(each).values()), reverse=True):
            bucket = schema.size_class(problem) if len(family) > MAX_SIZES_KEPT_APART else problem
            merged[stand_ins.setdefault(bucket, problem)] += calls[problem]
    ranked = Counter(merged).most_common()
    reading = Reading([Grid.point(schema.op.problem_to_json(problem), calls=count) for problem, count in ranked])
    if len(merged) < len(calls):
        reading.notes.append(f"{len(calls):,} problems are merged into {len(merged)}: the most called of like sizes")
    return reading
