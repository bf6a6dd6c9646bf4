"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from autotune.ops import BUILT_IN
from autotune_kernels.runtime.targets import KNOWN_TARGETS

WORKLOAD_PANEL = "Workload"


def gpu_option(text: str, panel: str | None = None) -> Any:
    text += ' Such as sm86 or "RTX 3060".'
    return typer.Option(
        "--gpu", metavar="GPU", help=text, autocompletion=lambda: list(KNOWN_TARGETS), rich_help_panel=panel
    )


DbOption = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="FILE|URL",
        help="A file or a SQLAlchemy URL. By default AUTOTUNE_DB, or a file in your data directory.",
    ),
]
_OP = typer.Option(
    "--op",
    metavar="OP",
    help=f"{', '.join(BUILT_IN)}, your own kernel as file.py:name or module:name, "
    "or stored or recorded kernels by their name or their package's.",
    autocompletion=lambda: list(BUILT_IN),
    rich_help_panel=WORKLOAD_PANEL,
)
OpOption = Annotated[str, _OP]
AnyOpOption = Annotated[str | None, _OP]
"""Where no --op means each kernel of a recording."""
ArchOption = Annotated[str | None, gpu_option("Only this architecture, or this card's.")]
ForceFlag = Annotated[bool, typer.Option("--force", help="Replace the file even if what it holds would be lost.")]
BenchOption = Annotated[
    list[Path] | None, typer.Option("--bench", metavar="FILE", help="What `autotune bench --json` printed, for peers.")
]
