"""Where commands print. Strings are never read as Rich markup: style with `style=` or `rich.text.Text`."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from itertools import chain
from typing import Annotated, Any, TextIO

import typer
from rich.console import Console
from rich.text import Text

from autotune.cli.tables import render_table

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]

console = Console(markup=False, emoji=False, highlight=False)
"""Results. Under `--json` or `--csv` it goes to standard error, as does any stray `print`."""
error_console = Console(stderr=True, markup=False, emoji=False, highlight=False)
"""Progress, notes and errors."""

_data_stream: ContextVar[TextIO] = ContextVar("data_stream")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def stdout_for_data_alone() -> Iterator[None]:
    token = _data_stream.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _data_stream.reset(token)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False), file=_data_stream.get(sys.stdout), flush=True)


def print_json_list(values: Iterable[Any]) -> None:
    """As `print_json` of a list, one value at a time."""
    stream, is_empty = _data_stream.get(sys.stdout), True
    for value in values:
        stream.write(("[" if is_empty else ",") + json.dumps([value], indent=2, allow_nan=False)[1:-2])
        is_empty = False
    print("[]" if is_empty else "\n]", file=stream, flush=True)


def print_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    writer = csv.writer(_data_stream.get(sys.stdout), lineterminator="\n")
    for row in chain([header], rows):
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in row
        )


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str | Text]], *, numeric: Sequence[str] = (), title: str = ""
) -> None:
    """`numeric` names the columns to align right."""
    cells = [[Text(printable(cell)) if isinstance(cell, str) else cell for cell in row] for row in rows]
    render_table(console, header, cells, numeric, printable(title))


def print_long_table(
    header: Sequence[str], first: Sequence[Sequence[str]], rest: Iterable[Sequence[str]], *, numeric: Sequence[str] = ()
) -> None:
    """Prints rows as they come, which Rich cannot. The first ones decide the columns' widths."""
    widths = [max(map(len, column)) for column in zip(header, *first, strict=True)]
    forms = [f"{'>' if name in numeric else '<'}{width}" for name, width in zip(header, widths, strict=True)]
    for row in chain([header], first, rest):
        print(printable("   ".join(map(format, row, forms))).rstrip())


def print_line(text: str, style: str | None = None) -> None:
    """A result that stays one line, so that it can be copied."""
    console.print(printable(text), style=style, soft_wrap=True)


def print_note(message: str) -> None:
    error_console.print(Text.assemble(("note: ", "yellow"), printable(message)), soft_wrap=True)


def print_error(message: str) -> None:
    error_console.print(Text.assemble(("error: ", "bold red"), printable(message)), soft_wrap=True)


def printable(text: str) -> str:
    """One line, with nothing that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
