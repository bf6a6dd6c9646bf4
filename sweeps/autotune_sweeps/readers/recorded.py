"""Problems as JSON: what `autotune.record` writes, and what `--dry-run --json` and `query --json` print."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from json import JSONDecodeError
from typing import Any

from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import limits
from autotune_sweeps.attention import ATTENTION_SCHEMA
from autotune_sweeps.axes import parse_calls
from autotune_sweeps.calls import reading_of_calls
from autotune_sweeps.grid import Grid, Reading, located
from autotune_sweeps.schema import Schema

_LINE_START = '{"problem":'
_BEFORE_AN_ENTRY = re.compile(r'(?=\{"problem":)')


def is_recording(text: str) -> bool:
    """Each line is an entry, or what a full disk left of one."""
    starts = (match[0] for match in re.finditer(r"^.[^{\n]{0,10}", text, re.MULTILINE))
    return text.startswith(_LINE_START) and all(map(_LINE_START.startswith, starts))


def read_recording(text: str, schema: Schema = ATTENTION_SCHEMA) -> Reading:
    cut_lines: list[int] = []
    reading = read_entries(whole_entries(text, cut_lines), schema)
    if cut_lines:
        others = f" and {len(cut_lines) - 1:,} more" if cut_lines[1:] else ""
        reading.notes.append(f"left out what is cut short, as by a full disk: line {cut_lines[0]}{others}")
    return reading


def whole_entries(text: str, cut_lines: list[int]) -> Iterator[tuple[str, Any]]:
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


def read_entries(entries: Iterable[tuple[str, Any]], schema: Schema = ATTENTION_SCHEMA) -> Reading:
    """Takes each entry with its place in the file."""
    listed = []
    calls: defaultdict[Any, float] = defaultdict(float)
    other_ops: dict[str, None] = {}
    for where, entry in entries:
        with located(where):
            if not schema.is_named(op := _op_of(entry, schema)):
                other_ops[op] = None
                continue
            problem = _problem(entry, schema)
            if "calls" in entry:
                calls[problem] += parse_calls(entry["calls"])
            else:
                listed.append(Grid.point(schema.op.problem_to_json(problem), where))
                limits.require_problems(len(listed))
    others = f"the calls of {', '.join(other_ops)}, which need an --op of their own"
    if not calls and not listed:
        rest = f" of {schema.op.name}, only {others}" if other_ops else ", or only one that is cut short"
        raise InvalidInputError(f"the file holds no problems{rest}")
    reading = reading_of_calls(calls, schema)
    return Reading(reading.grids + listed, reading.notes + [f"left out {others}"] * bool(other_ops))


def _op_of(entry: Any, schema: Schema) -> str:
    """A recorded line that names no op is attention's. A problem that is only listed names none."""
    if isinstance(entry, dict) and entry.keys() >= {"problem", "calls"}:
        return str(entry.get("op", ATTENTION_SCHEMA.op.name))
    return schema.op.name


def _problem(entry: Any, schema: Schema) -> Any:
    given = entry.get("problem", entry) if isinstance(entry, dict) else entry
    if not isinstance(given, dict):
        raise InvalidInputError('a problem must be an object, such as {"head_dim": 128, "seqlen": 4096}')
    fields: dict[str, Any] = {}
    for name, value in given.items():
        if name != "calls" and value is not None:
            fields |= schema.value(name, value)
    return schema.op.problem_from_json(fields)
