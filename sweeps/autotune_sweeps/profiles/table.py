"""The table that `key_averages().table()` prints, as pasted.

It lists the same GPU time under the kernel, the operator that launched it, and each annotation around that.
"""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import limits
from autotune_sweeps.grid import Reading
from autotune_sweeps.profiles.operators import (
    ENGINE,
    ENGINE_CALL,
    OPERATORS,
    Call,
    Operator,
    call_of,
    operator_named,
    reading_of,
    why_no_problems,
)
from autotune_sweeps.profiles.summary import Kernel, Profile

_HEADER = re.compile(r"(.*?)\bname\s+(self\s+cpu\s+%.{0,999}?#\s+of\s+calls)", re.IGNORECASE)
_COLUMN = re.compile(r"# of calls|(?:self )?[a-z]+(?: mem| total %| total| time avg| %)?")
_CELL = r"\s+(-?\d[\d.,]*(?:\s?(?:%|[nuμm]?s|[kmg]?b))?|nan%?)(?!\S)"
_TOTAL = re.compile(r"self\s+(?:cuda|device)\s+time\s+total:\s*(\d[\d.,]*\s?[nuμm]?s)", re.IGNORECASE)
_MICROSECONDS = {"n": 1e-3, "u": 1.0, "μ": 1.0, "m": 1e3, "": 1e6}
_ANNOTATION = re.compile(r"ProfilerStep|## |nccl:|Optimizer\.|Torch-Compiled Region|DistributedDataParallel", re.I)
_NOT_AN_OPERATOR = re.compile(r"cu(da)?[A-Z]|.* ")  # runtime calls, and the profiler's own overheads
_ROUNDING = 0.005


@dataclass(frozen=True)
class _Row:
    name: str
    calls: int
    host_us: float
    gpu_us: float
    """Its own, without that of what it calls."""
    rest: str


@dataclass
class _Table:
    line: int
    rows: list[_Row] = field(default_factory=list)
    total_us: float | None = None


def is_profiler_table(text: str) -> bool:
    return re.search(r"name[\s|]+self\s+cpu\s+%", text, re.IGNORECASE) is not None


def read_table_calls(text: str) -> Reading:
    table, notes = _first_table(text)
    reading = reading_of(_calls(table.rows))
    return Reading(reading.grids, notes + reading.notes)


def read_table_profile(text: str) -> Profile:
    table, notes = _first_table(text)
    rows = _kernel_rows(table, notes)
    if not rows:
        rows = [row for row in table.rows if row.gpu_us and row.host_us and not _NOT_AN_OPERATOR.match(row.name)]
        notes.append("the table lists no kernels, so operators stand in for them")
    unlisted = (table.total_us or 0) - sum(row.gpu_us for row in rows)
    return Profile(
        kernels=[Kernel(row.name, row.calls, row.gpu_us) for row in rows],
        unlisted_us=unlisted if unlisted > _ROUNDING * (table.total_us or 0) else 0.0,
        step_count=max((row.calls for row in table.rows if row.name.startswith("ProfilerStep")), default=0),
        why_no_shapes=why_no_problems(_calls(table.rows)),
        notes=notes,
    )


def _first_table(text: str) -> tuple[_Table, list[str]]:
    table, *others = _tables(text)
    return table, [f"only the table at line {table.line} is read, of {len(others) + 1}"] if others else []


def _kernel_rows(table: _Table, notes: list[str]) -> list[_Row]:
    """A row with no host time is a kernel, or an annotation, which also has a row with host time."""
    on_host = {row.name: row.gpu_us for row in table.rows if row.host_us}
    rows = [
        row
        for row in table.rows
        if row.gpu_us and not row.host_us and not _ANNOTATION.match(row.name)
        # torch.compile gives a Triton kernel an operator of the same name and the same GPU time.
        if math.isclose(on_host.get(row.name, row.gpu_us), row.gpu_us, rel_tol=_ROUNDING)
    ]
    listed = len(rows)
    # A row limit may have cut an annotation's other row. The total, which leaves annotations out, gives it away.
    while table.total_us and (excess := sum(row.gpu_us for row in rows) - table.total_us) > _ROUNDING * table.total_us:
        annotation = min(
            rows, key=lambda row: (_is_surely_a_kernel(row), row.name not in on_host, abs(row.gpu_us - excess))
        )
        rows.remove(annotation)
        limits.require_within(listed - len(rows), limits.MAX_ANNOTATIONS, "rows that exceed a table's own total")
        notes.append(f"{annotation.name} is taken for an annotation, since with it the rows exceed the table's total")
    return rows


def _is_surely_a_kernel(row: _Row) -> bool:
    return re.match(r"void |_Z|triton_|nvjet|(sm\d+|ampere)_|Mem(cpy|set)|.*[<(]", row.name) is not None


def _calls(rows: list[_Row]) -> Counter[Call]:
    """Nothing shows which row calls which, so of PyTorch's operators only the outermost kind is counted."""
    found = {operator: _calls_of(operator, rows) for operator in OPERATORS}
    pytorchs = (found[operator] for operator in OPERATORS if operator.name.startswith("aten::"))
    others = sum((found[operator] for operator in OPERATORS if not operator.name.startswith("aten::")), Counter[Call]())
    engines = Counter({ENGINE_CALL: sum(row.calls for row in rows if operator_named(row.name) is ENGINE)})
    return next(filter(None, pytorchs), Counter[Call]()) + (others or engines)


def _calls_of(operator: Operator, rows: list[_Row]) -> Counter[Call]:
    calls: Counter[Call] = Counter()
    for row in rows:
        # The column is cut at a fixed width, but Q, K and V come first.
        if operator_named(row.name) is operator and (shapes := re.findall(r"\[[\d, ]*\]", row.rest)):
            with suppress(ValueError):
                calls[call_of(operator, [json.loads(shape) for shape in shapes])] += row.calls
    return calls


def _tables(text: str) -> list[_Table]:
    tables: list[_Table] = []
    for number, line in enumerate(text.replace("|", " ").split("\n"), start=1):
        if header := _HEADER.match(line):
            tables.append(_Table(number))
            columns = _COLUMN.findall(" ".join(header[2].lower().split()).replace("device", "cuda"))
            # A logger may have put the same few words before every line.
            prefix = rf"\s*(?:\S+\s+){{{len(header[1].split())}}}"
            row_pattern = re.compile(rf"{prefix}(\S.*?)(?<!\s)(?=\s++\S+%){_CELL * len(columns)}(.*)", re.IGNORECASE)
        elif not tables or tables[-1].total_us is not None:
            continue
        elif total := _TOTAL.search(line):
            tables[-1].total_us = _microseconds(total[1], number)
        elif match := row_pattern.match(line):
            name, *cells, rest = match.groups()
            tables[-1].rows.append(_row(name, dict(zip(columns, cells, strict=True)), rest, number))
        elif re.search(r"\d%\s+\d\S*s\b", line):
            raise InvalidInputError(f"line {number}: the row has fewer cells than the header: paste it unwrapped")
    if not (tables := [table for table in tables if table.rows]):
        raise InvalidInputError("the profiler table has no rows, or its lines are wrapped: paste it as it was printed")
    return tables


def _row(name: str, cells: dict[str, str], rest: str, line: int) -> _Row:
    host_us, gpu_us = (_microseconds(cells.get(column, "0us"), line) for column in ("cpu total", "self cuda"))
    return _Row(name, limits.whole_number(re.sub(r"\D", "", cells["# of calls"]) or "0"), host_us, gpu_us, rest)


def _microseconds(cell: str, line: int) -> float:
    match = re.fullmatch(r"(\d+(?:[.,]\d+)?)\s?([nuμm]?)s", cell.lower())
    if not match:
        raise InvalidInputError(
            f"line {line}: {cell!r} is not a time, such as 12.5us: paste the table as it was printed"
        )
    limits.require_digits(len(match[1]))
    return float(match[1].replace(",", ".")) * _MICROSECONDS[match[2]]
