"""`autotune report`."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.axes import with_axes
from autotune.cli.options import ArchOption, BenchOption, DbOption, ForceFlag, OpOption, check_problem_flags
from autotune.cli.output import print_line
from autotune.cli.stores import store_or_note
from autotune.devices import arch_named
from autotune.ops import ATTENTION_OP, load_op
from autotune_db.replacing import replacing, require_own, start_of
from autotune_sweeps import Axes


@with_axes
def report(
    axes: Axes,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
    gpu: ArchOption = None,
    bench: BenchOption = None,
    force: ForceFlag = False,
    op: OpOption = ATTENTION_OP,
    db: DbOption = None,
) -> None:
    """Write the database as one HTML page that needs no network. The axes narrow it."""
    from autotune.report import is_page, read_comparisons, render_page  # Matplotlib is slow to import

    check_problem_flags(op, has_axes=bool(axes))
    arch, comparisons = arch_named(gpu), read_comparisons(bench or [])
    if not force:
        require_own(output, is_own=is_page(start_of(output)), what="a report")
    store, loaded = store_or_note(db), load_op(op)
    with replacing(output) as draft:
        page = render_page(store, loaded, arch=arch, filters=axes, comparisons=comparisons, messages=True)
        draft.write_text(page, encoding="utf-8", errors="replace")
    print_line(f"Wrote {output}")
