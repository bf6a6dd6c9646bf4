"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.ops import BUILT_IN

WORKLOAD_PANEL = "Workload"

DbOption = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="FILE|URL",
        help="A file or a SQLAlchemy URL. By default AUTOTUNE_DB, or a file in your data directory.",
    ),
]
OpOption = Annotated[
    str,
    typer.Option(
        "--op",
        metavar="OP",
        help=f"{', '.join(BUILT_IN)}, or your own kernel as file.py:name or module:name.",
        autocompletion=lambda: list(BUILT_IN),
        rich_help_panel=WORKLOAD_PANEL,
    ),
]
ArchOption = Annotated[str | None, typer.Option("--gpu", metavar="ARCH", help="One architecture only, such as sm86.")]
ForceFlag = Annotated[bool, typer.Option("--force", help="Replace the file even if what it holds would be lost.")]
BenchOption = Annotated[
    list[Path] | None, typer.Option("--bench", metavar="FILE", help="What `autotune bench --json` printed, for peers.")
]
