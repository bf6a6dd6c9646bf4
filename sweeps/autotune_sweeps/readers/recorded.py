"""Problems as JSON: what `autotune.record` writes, and what `--dry-run --json` and `query --json` print."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from json import JSONDecodeError
from typing import Any

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import limits
from autotune_sweeps.axes import axis_named, parse_calls, parse_value
from autotune_sweeps.calls import reading_of_calls
from autotune_sweeps.grid import Grid, Reading, located

_LINE_START = '{"problem":'
_BEFORE_AN_ENTRY = re.compile(r'(?=\{"problem":)')


def is_recording(text: str) -> bool:
    """Each line is an entry, or what a full disk left of one."""
    starts = (match[0] for match in re.finditer(r"^.[^{\n]{0,10}", text, re.MULTILINE))
    return text.startswith(_LINE_START) and all(map(_LINE_START.startswith, starts))


def read_recording(text: str) -> Reading:
    cut_lines: list[int] = []
    reading = read_entries(_whole_entries(text, cut_lines))
    if cut_lines:
        others = f" and {len(cut_lines) - 1:,} more" if cut_lines[1:] else ""
        reading.notes.append(f"left out what is cut short, as by a full disk: line {cut_lines[0]}{others}")
    return reading


def _whole_entries(text: str, cut_lines: list[int]) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), start=1):
        for entry in filter(None, _BEFORE_AN_ENTRY.split(line)):  # a later run may go on where a line was cut
            with located(where := f"line {number}"):
                limits.Nesting().check(entry.encode())
                try:
                    yield where, limits.JSON_DECODER.decode(entry)
                except JSONDecodeError as error:
                    if entry.count("{") <= entry.count("}"):
                        raise InvalidInputError(f"not valid JSON: {error.msg}, at column {error.colno}") from error
                    cut_lines.append(number)


def is_entry(value: dict[str, Any]) -> bool:
    return "problem" in value or ("seqlen" in value and "model_type" not in value)


def read_entries(entries: Iterable[tuple[str, Any]]) -> Reading:
    """Takes each entry with its place in the file."""
    listed = []
    calls: defaultdict[AttentionProblem, float] = defaultdict(float)
    for where, entry in entries:
        with located(where):
            problem = _problem(entry)
            if "calls" in entry:
                calls[problem] += parse_calls(entry["calls"])
            else:
                listed.append(Grid.point(problem.to_json(), where))
                limits.require_problems(len(listed))
    if not calls and not listed:
        raise InvalidInputError("the file holds no problems, or only one that is cut short")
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
