"""`autotune report`."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import ArchOption, BenchOption, DbOption, ForceFlag
from autotune.cli.output import print_line
from autotune.cli.selection import Selection, with_fields
from autotune.cli.stores import store_or_note
from autotune.devices import arch_named
from autotune_db.replacing import replacing, require_own, start_of


@with_fields
def report(
    selection: Selection,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
    gpu: ArchOption = None,
    bench: BenchOption = None,
    force: ForceFlag = False,
    db: DbOption = None,
) -> None:
    """Write the database as one HTML page that needs no network. The fields narrow it."""
    from autotune.report import is_page, read_comparisons, render_page  # Matplotlib is slow to import

    op, axes = selection.op, selection.axes
    arch, comparisons = arch_named(gpu), read_comparisons(bench or [], [op])
    if not force:
        require_own(output, is_own=is_page(start_of(output)), what="a report")
    store = store_or_note(db)
    with replacing(output) as draft:
        page = render_page(store, op, arch=arch, filters=axes, comparisons=comparisons, messages=True)
        draft.write_text(page, encoding="utf-8", errors="replace")
    print_line(f"Wrote {output}")
