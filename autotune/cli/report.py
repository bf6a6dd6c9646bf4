"""`autotune report`."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.capture.stored import ops_named, with_axes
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

    store = store_or_note(db)
    ops = with_axes(ops_named(selection.reference, store), selection.axes_for)
    title = next(iter(ops)).name if len(ops) == 1 else selection.reference
    arch, comparisons = arch_named(gpu), read_comparisons(bench or [], list(ops))
    if not force:
        require_own(output, is_own=is_page(start_of(output)), what="a report")
    with replacing(output) as draft:
        page = render_page(store, title, ops, arch=arch, comparisons=comparisons, messages=True)
        draft.write_text(page, encoding="utf-8", errors="replace")
    print_line(f"Wrote {output}")
