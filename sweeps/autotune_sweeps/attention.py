"""Attention's schema, which the readers use unless they are given another op's."""

from bisect import bisect_left
from collections.abc import Hashable, Mapping
from typing import Any

from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.op import Json
from autotune_sweeps.axes import Axes, axis_named, parse_axes, parse_value
from autotune_sweeps.schema import Schema

_STEP_CLASSES = {"batch": (4, 64), "q_len": (1, 4, 16, 256), "seqlen": (8192,)}
"""Where each class ends. A step's sizes are buckets already, but an engine fills hundreds of those."""


class _AttentionSchema(Schema):
    def axes(self, given: Mapping[str, Any]) -> Axes:
        return parse_axes(given)

    def value(self, name: str, value: Any) -> Json:
        return parse_value(axis_named(name), value)

    def fields(self, problem: AttentionProblem) -> Json:
        return problem.all_fields()

    def sizes(self, problem: AttentionProblem) -> dict[str, int]:
        return {"seqlen": problem.seqlen, "q_len": problem.q_len, "batch": problem.batch}

    def size_class(self, problem: AttentionProblem) -> Hashable:
        if problem.is_step:
            return tuple(bisect_left(bounds, getattr(problem, name)) for name, bounds in _STEP_CLASSES.items())
        return super().size_class(problem)


ATTENTION_SCHEMA: Schema = _AttentionSchema(ATTENTION)
