"""`autotune report`."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.axes import with_axes
from autotune.cli.options import ArchOption, BenchOption, DbOption, OpOption, check_problem_flags
from autotune.cli.output import print_line
from autotune.cli.stores import store_or_note
from autotune.devices import arch_named
from autotune.ops import ATTENTION_OP, load_op
from autotune_db.files import replacing
from autotune_sweeps import Axes


@with_axes
def report(
    axes: Axes,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page.")] = Path("report.html"),
    gpu: ArchOption = None,
    bench: BenchOption = None,
    op: OpOption = ATTENTION_OP,
    db: DbOption = None,
) -> None:
    """Write the database as one HTML page that needs no network. The axes narrow it."""
    from autotune.report import read_comparisons, render_page  # Matplotlib is slow to import, and --help needs none

    check_problem_flags(op, has_axes=bool(axes))
    arch, comparisons = arch_named(gpu), read_comparisons(bench or [])
    with replacing(output) as draft:
        page = render_page(store_or_note(db), load_op(op), arch=arch, filters=axes, comparisons=comparisons)
        draft.write_text(page, encoding="utf-8", errors="replace")
    print_line(f"Wrote {output}")
