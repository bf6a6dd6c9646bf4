"""A table of shapes, one problem a row, under a header that names the fields."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps import limits
from autotune_sweeps.axes import AXIS_NAMES, LENGTHS, parse_calls, parse_value
from autotune_sweeps.grid import Grid, Reading, located
from autotune_sweeps.readers.left_out import LeftOut

_DELIMITERS = ",;\t| "
_HEADER_WITHIN_LINES = 50
_HEADER_WITHIN_CHARACTERS = 2**16
_OTHER_NAMES = {
    "batch": "b bs batchsize",
    "seqlen": "s seq sequencelength seqlength seqlenk seqlenkv kvlen kvseqlen nctx",
    "q_len": "seqlenq qseqlen querylength",
    "head_dim": "d dim headsize headdimension",
    "v_head_dim": "dv headdimv",
    "heads": "h nhead nheads numheads qheads numqheads numattentionheads",
    "kv_heads": "hkv nheadsk nheadkv nkvheads numkvheads numkeyvalueheads",
    "causal": "iscausal",
    "calls": "calls count weight",
}
_COLUMNS = {name.replace("_", ""): name for name in AXIS_NAMES} | {
    other: name for name, others in _OTHER_NAMES.items() for other in others.split()
}
# Such a column changes the problem, but its title does not say how its values count.
_UNCLEAR = {
    "window": ("window",),
    "softcap": ("softcap",),
    "sink": ("sinks",),
    "alibi": ("bias",),
    "^nkv$": ("seqlen", "kv_heads"),
}
_GROUPED_DIGITS = re.compile(r"\d{1,3}([,' \u2019]\d{3})+")
_SCIENTIFIC = re.compile(r"\d(?:[.,](\d{1,15}))?[eE]\+?(0?\d)")
_SUMMARY = re.compile(
    r"\**((.{1,99} )?(sub-?)?totals?|sum|mean|average|avg\.?|median)( all| ?\(.{0,99}\))?[:*]*", re.IGNORECASE
)
_RANK = re.compile(r"#\d")
_POINT_OR_GROUP = re.compile(r"[1-9]\d{0,2}\.\d{3}")


@dataclass(frozen=True)
class Header:
    line: int
    """Counted from 0."""
    delimiter: str


def find_header(text: str) -> Header | None:
    """The line and the delimiter that give the most known columns, so a title may stand above it."""
    best, most = None, 1
    for index, line in enumerate(text.split("\n", _HEADER_WITHIN_LINES)[:_HEADER_WITHIN_LINES]):
        for delimiter in _DELIMITERS:
            cells = [cell for cell in line[:_HEADER_WITHIN_CHARACTERS].split(delimiter) if cell.strip()]
            known = sum(_column(cell) is not None for cell in cells)
            # Prose has spaces too, so with those every word must be a column.
            if known > most and (delimiter != " " or known == len(cells)):
                best, most = Header(index, delimiter), known
    return best


def read_csv(text: str, header: Header) -> Reading:
    rows = _rows(text, header)
    where, titles = next(rows)
    with located(where):
        columns, notes = _columns(titles)
    grids, needed = [], max((index + 1 for index, column in enumerate(columns) if column), default=0)
    left_out = LeftOut()
    for where, cells in rows:
        if not "".join(cells).strip("-:= ") or [_column(cell) for cell in cells] == columns:
            continue  # a rule, or the header again
        if why := _why_no_problem(columns, needed, cells):
            left_out.add(where, why)
            continue
        with located(where):
            fields = _fields(columns, needed, cells)
            calls = fields.pop("calls", None)
        if "heads" in fields and "kv_heads" not in fields:
            fields["kv_heads"] = fields["heads"]
        grids.append(Grid.point(fields, where, calls))
        limits.require_problems(len(grids))
    if not grids:
        raise InvalidInputError(f"there are no rows under the header on line {header.line + 1}")
    return Reading(grids, notes + left_out.notes())


def _why_no_problem(columns: list[str | None], needed: int, cells: list[str]) -> str | None:
    is_label = columns[0] is None and len(cells) >= needed and _RANK.match(cells[0])  # as in "#1 chat"
    if cells[0].startswith("#") and not is_label:
        return "a comment"
    return "a summary of other rows" if _SUMMARY.fullmatch(next(filter(None, cells))) else None


def _rows(text: str, header: Header) -> Iterator[tuple[str, list[str]]]:
    body = io.StringIO(text.split("\n", header.line)[-1])
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield f"line {header.line + reader.line_num}", [cell.strip().strip("'") for cell in cells]
    except csv.Error as error:
        raise InvalidInputError(f"line {header.line + reader.line_num}: {error}: look for an open quote") from error


def _bare(title: str) -> str:
    return re.sub(r"\(.{0,99}?\)|\[.{0,99}?\]|[^a-z0-9]", "", title.lower())


def _column(title: str) -> str | None:
    return _COLUMNS.get(_bare(title))


def _columns(titles: list[str]) -> tuple[list[str | None], list[str]]:
    columns = [_column(title) for title in titles]
    ignored = [title for title, column in zip(titles, columns, strict=True) if title and not column]
    for column in columns:
        if column and columns.count(column) > 1:
            raise InvalidInputError(f"two columns stand for {column}: remove one")
    for title in ignored:
        for close in get_close_matches(_bare(title), _COLUMNS, n=1, cutoff=0.85):
            if _COLUMNS[close] not in columns:
                raise InvalidInputError(f"unknown column {title!r}: did you mean {_COLUMNS[close]}?")
        for pattern, names in _UNCLEAR.items():
            if re.search(pattern, _bare(title)) and (missing := [name for name in names if name not in columns]):
                raise InvalidInputError(f"unknown column {title!r}: give it as {' or '.join(missing)}, or remove it")
    return columns, [f"these columns are ignored: {', '.join(ignored)}"] if ignored else []


def _fields(columns: list[str | None], needed: int, cells: list[str]) -> Json:
    if len(cells) < needed or any(cells[len(columns) :]):
        raise InvalidInputError(
            f"the row has {len(cells)} cells, but the header {len(columns)}: complete it, or start it with # to skip it"
        )
    given = {column: cell for column, cell in zip(columns, cells, strict=False) if column and cell}
    fields = {"calls": parse_calls(_ungrouped("calls", given["calls"]))} if "calls" in given else {}
    for name in AXIS_NAMES:
        if name in given:
            fields |= parse_value(name, _ungrouped(name, given[name]))
    return fields


def _ungrouped(name: str, cell: str) -> str:
    """Reads 4,096 as a number, but not 256,512, which may be a list, nor 12.000, which may be twelve."""
    if name == "calls" and _POINT_OR_GROUP.fullmatch(cell):
        raise InvalidInputError(f"calls {cell} is ambiguous: write {cell.replace('.', '')} or {cell}0")
    if (match := _SCIENTIFIC.fullmatch(cell)) and (value := float(cell.replace(",", "."))).is_integer():
        decimals = match[1] or ""
        if name != "calls" and decimals.strip("0") and len(decimals) < int(match[2]):  # 4.10E+03 was 4096
            raise InvalidInputError(f"{name} {cell} may be rounded: format the column as whole numbers, and save again")
        return str(int(value))
    if name not in (*LENGTHS, "calls") or not _GROUPED_DIGITS.fullmatch(cell):
        return cell
    number = limits.whole_number(re.sub(r"\D", "", cell))
    is_number = name == "calls" or number < 10_000 or number % 1000 == 0 or number % 1024 == 0
    return str(number) if is_number else cell
