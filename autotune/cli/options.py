"""Flags that several commands share."""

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
