"""Sweep files: TOML with `[[grid]]` tables. Fields above the first table hold for all of them."""

import re
import tomllib
from typing import Any

from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import limits
from autotune_sweeps.attention import ATTENTION_SCHEMA
from autotune_sweeps.grid import Grid, Reading, located
from autotune_sweeps.schema import Schema

_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?' r"|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*",
    re.DOTALL,
)


def is_sweep_file(text: str) -> bool:
    return re.search(r"^[ \t]*(\[+\s*grids?\s*\]|grid\s*=)", text, re.MULTILINE | re.IGNORECASE) is not None


def read_sweep_file(text: str, schema: Schema = ATTENTION_SCHEMA) -> Reading:
    _check_limits(text)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"not valid TOML: {error}{_quoting_hint(text, error)}") from error
    tables = [table for key in list(document) if key.lower() == "grid" for table in _listed(document.pop(key))]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise InvalidInputError("a sweep file needs at least one table headed [[grid]]")
    common = Grid(schema.axes(document))
    repeated = len(tables) * sum(map(len, common.axes.values()))
    limits.require_within(repeated, limits.MAX_SWEEP_VALUES, "shared values times grids in a sweep file")
    limits.require_problems(len(tables))
    grids = []
    for number, table in enumerate(tables, start=1):
        with located(where := f"grid {number}"):
            own = schema.axes(table)
        inherited = common.without({name for values in own.values() for name in values[0]})
        grids.append(Grid(inherited.axes | own, where))
    return Reading(grids)


def _check_limits(text: str) -> None:
    """tomllib has no limits of its own: it recurses into lists, and keeps a path for each part of a dotted key."""

    def blank(match: re.Match[str]) -> str:
        if not match[0].startswith("#"):
            limits.require_within(len(match[0]), limits.MAX_SWEEP_STRING, "characters in a sweep file's string")
        return " "

    bare = _STRING_OR_COMMENT.sub(blank, text)
    limits.Nesting().check(bare.encode())
    for word in re.finditer(r"[\w. \t-]+", bare):
        limits.require_nesting(word[0].count("."))
    for number in re.finditer(r"\b\d\w*", bare):
        limits.require_digits(len(number[0]))


def _quoting_hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Flags take 4k and 16/8 bare, so people write them bare here too."""
    place = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else text.rpartition("\n")[2]
    values = re.sub(r""""[^"]*"|'[^']*'|#.*""", "", line).partition("=")[2]
    for word in re.findall(r"[\w/.-]+", values):
        if not re.fullmatch(r"true|false|[\d_.-]+", word):
            return f': write "{word}" in quotes'
    return ""


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
