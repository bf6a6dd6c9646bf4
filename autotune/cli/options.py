"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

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
BenchOption = Annotated[
    list[Path] | None, typer.Option("--bench", metavar="FILE", help="What `autotune bench --json` printed, for peers.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=LIST", help="With --op: a field's values, such as m=1,8,64."),
]
