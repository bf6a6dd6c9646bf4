"""Tables that stay readable in a narrow terminal. A cell is never cut short, and into a pipe a row is one line."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

_UNLIMITED_WIDTH = 10_000
_GAP = 3
_LONG_CELL = 30
"""Wider than this, a column is text to read rather than a figure to compare."""
_LEAST_WRAPPED = 40
_INDENT = 2


def render_table(
    console: Console, header: Sequence[str], rows: Sequence[Sequence[Text]], numeric: Sequence[str], title: str
) -> None:
    widths = [max(cell.cell_len for cell in column) for column in zip(map(Text, header), *rows, strict=True)]
    spare = console.width - sum(widths) - _GAP * (len(widths) - 1)
    can_wrap = sum(width > _LONG_CELL for width in widths) == 1 and max(widths) + spare >= _LEAST_WRAPPED
    if not console.is_terminal:
        console = Console(markup=False, emoji=False, highlight=False, width=_UNLIMITED_WIDTH)
    elif spare < 0 and not can_wrap:
        return _render_stacked(console, header, rows, numeric, title, widths)
    columns = (
        Column(name, justify="right" if name in numeric else "left", overflow="fold", no_wrap=width <= _LONG_CELL)
        for name, width in zip(header, widths, strict=True)
    )
    table = Table(*columns, title=title or None, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    table.show_edge = not console.is_terminal
    for row in rows:
        table.add_row(*row)
    console.print(table)


def _render_stacked(
    console: Console,
    header: Sequence[str],
    rows: Sequence[Sequence[Text]],
    numeric: Sequence[str],
    title: str,
    widths: Sequence[int],
) -> None:
    """Each row takes several lines: its name, then its long cells, and then the short ones in columns."""
    named_by = widths.index(max(widths)) if header[0] in numeric else 0  # a figure is no name
    others = (place for place in range(len(header)) if place != named_by)
    filled = [place for place in others if any(row[place].plain not in ("", "-") for row in rows)]
    long = [place for place in filled if widths[place] > _LONG_CELL]
    lines = list(_packed([place for place in filled if place not in long], widths, console.width - _INDENT))

    def show(row: Sequence[Text], style: str = "") -> None:
        console.print(row[named_by], style="bold")
        for place in long:
            console.print(Padding(row[place], (0, 0, 0, _INDENT), expand=False), style=style or "dim")
        for line in lines:
            cells = [row[place].copy() for place in line]
            for place, cell in zip(line, cells, strict=True):
                cell.align("right" if header[place] in numeric else "left", widths[place])
            console.print(Text(" " * _INDENT) + Text("  ").join(cells), style=style)

    if title:
        console.print(title, style="italic")
    show([Text(name) for name in header], "bold")
    console.rule(style="none")
    for row in rows:
        show(row)


def _packed(places: Iterable[int], widths: Sequence[int], room: int) -> Iterator[list[int]]:
    line: list[int] = []
    for place in places:
        if line and sum(widths[each] + 2 for each in line) + widths[place] > room:
            yield line
            line = []
        line.append(place)
    if line:
        yield line
