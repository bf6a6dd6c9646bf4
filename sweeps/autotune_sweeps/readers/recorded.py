"""Problems as JSON: what `autotune.record` writes, and what `--dry-run --json` and `query --json` print."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import InvalidInputError
from autotune_sweeps.axes import axis_named, parse_calls, parse_value
from autotune_sweeps.calls import reading_of_calls
from autotune_sweeps.grid import Grid, Reading, located


def is_entry(value: dict[str, Any]) -> bool:
    return "problem" in value or ("seqlen" in value and "model_type" not in value)


def read_entries(entries: Sequence[tuple[str, Any]]) -> Reading:
    """Takes each entry with its place in the file."""
    if not entries:
        raise InvalidInputError("the list holds no problems")
    listed = []
    calls: defaultdict[AttentionProblem, float] = defaultdict(float)
    for where, entry in entries:
        with located(where):
            problem = _problem(entry)
            if "calls" in entry:
                calls[problem] += parse_calls(entry["calls"])
            else:
                listed.append(Grid.point(problem.to_json(), where))
    reading = reading_of_calls(calls)
    return Reading(reading.grids + listed, reading.notes)


def _problem(entry: Any) -> AttentionProblem:
    given = entry.get("problem", entry) if isinstance(entry, dict) else entry
    if not isinstance(given, dict):
        raise InvalidInputError('a problem must be an object, such as {"head_dim": 128, "seqlen": 4096}')
    fields: dict[str, Any] = {}
    for name, value in given.items():
        if name != "calls" and value is not None:
            fields |= parse_value(axis_named(name), value)
    return AttentionProblem.from_fields(fields)
