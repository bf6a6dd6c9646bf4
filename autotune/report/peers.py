"""Peers' timings, from what `autotune bench --json` printed."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from autotune.bench.saved import saved_report
from autotune_kernels.attention.problem import AttentionProblem


class Comparison(NamedTuple):
    device: str
    problem: AttentionProblem
    peer: str
    gain: float
    """The peer's time over ours."""


def read_comparisons(paths: Iterable[Path]) -> list[Comparison]:
    comparisons: list[Comparison] = []
    for path in paths:
        with saved_report(path) as report:
            comparisons += _comparisons(report)
    return comparisons


def _comparisons(report: Any) -> Iterator[Comparison]:
    for row in report["rows"]:
        problem, ours = AttentionProblem.from_fields(row["problem"]), _latency(row)
        for peer, result in row["peers"].items():
            if ours and (theirs := _latency(result)):
                yield Comparison(str(report["device"]), problem, peer, theirs / ours)


def _latency(result: Any) -> float | None:
    latency_us: float | None = result["latency_us"]
    if latency_us is not None and not (isinstance(latency_us, int | float) and 0 < latency_us < math.inf):
        raise ValueError(f"latency_us must be a number above 0, not {latency_us!r}")
    return latency_us
