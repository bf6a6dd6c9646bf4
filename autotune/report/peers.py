"""Peers' timings, from what `autotune bench --json` printed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from autotune.bench.saved import saved_report
from autotune.ops import AnyOp
from autotune_kernels.errors import InvalidInputError


class Comparison(NamedTuple):
    device: str
    op: AnyOp
    problem: Any
    peer: str
    gain: float
    """The peer's time over ours."""


def read_comparisons(paths: Iterable[Path], ops: Sequence[AnyOp]) -> list[Comparison]:
    """A row belongs to the first of the ops that knows its problem."""
    comparisons: list[Comparison] = []
    for path in paths:
        with saved_report(path) as report:
            comparisons += _comparisons(report, ops)
    return comparisons


def _comparisons(report: Any, ops: Sequence[AnyOp]) -> Iterator[Comparison]:
    for row in report["rows"]:
        (op, problem), ours = _recognized(row["problem"], ops), _latency(row)
        for peer, result in row["peers"].items():
            if ours and (theirs := _latency(result)):
                yield Comparison(str(report["device"]), op, problem, peer, theirs / ours)


def _recognized(fields: Any, ops: Sequence[AnyOp]) -> tuple[AnyOp, Any]:
    refusals = []
    for op in ops:
        try:
            return op, op.problem_from_json(fields)
        except InvalidInputError as error:
            refusals.append(f"for op {op.name}, {error}")
    raise InvalidInputError("; ".join(refusals))


def _latency(result: Any) -> float | None:
    latency_us: float | None = result["latency_us"]
    if latency_us is not None and not (isinstance(latency_us, int | float) and 0 < latency_us < math.inf):
        raise ValueError(f"latency_us must be a number above 0, not {latency_us!r}")
    return latency_us
