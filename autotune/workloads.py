"""`load_workload` for any source. `autotune_sweeps` imports no torch, so it is lent the means to run a model."""

import functools
from typing import Any

import autotune_sweeps
from autotune_sweeps.models import Layer


def _trace_layers(config: Any, length: int, notes: list[str]) -> list[Layer]:
    from autotune.transformers.tracing import trace_layers  # only a model's config is worth importing torch for

    return trace_layers(config, length, notes)


load_workload = functools.partial(autotune_sweeps.load_workload, tracer=_trace_layers)
