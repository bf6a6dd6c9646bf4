"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.ops import ATTENTION_OP
from autotune_kernels.errors import InvalidInputError

DbOption = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="FILE|URL",
        help="A file or a SQLAlchemy URL. By default AUTOTUNE_DB, or a file in your data directory.",
    ),
]
OpOption = Annotated[
    str, typer.Option("--op", metavar="MODULE:NAME", help="Your own kernel, in place of attention.", show_default=False)
]
ArchOption = Annotated[str | None, typer.Option("--gpu", metavar="ARCH", help="One architecture only, such as sm86.")]
ForceFlag = Annotated[bool, typer.Option("--force", help="Replace the file even if what it holds would be lost.")]
BenchOption = Annotated[
    list[Path] | None, typer.Option("--bench", metavar="FILE", help="What `autotune bench --json` printed, for peers.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=LIST", help="With --op: a field's values, such as m=1,8,64."),
]


def check_problem_flags(op: str, *, has_axes: bool, has_settings: bool = False) -> None:
    """Workloads and axes name attention's problems, and --set those of any other op."""
    if has_settings and op == ATTENTION_OP:
        raise InvalidInputError("--set goes with --op: attention has flags of its own, such as --seqlen")
    if has_axes and op != ATTENTION_OP:
        raise InvalidInputError("workloads and axis flags are attention's: `sweep` and `query` take --set with --op")
