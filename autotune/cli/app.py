"""The table of commands, and what all of them share: how they start, and how they fail."""

import pkgutil
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated, Any

import typer

from autotune.cli import output
from autotune_kernels.errors import AutotuneError

# Each is a function or a `typer.Typer`. Only the command that runs is imported, which keeps start-up short.
COMMANDS = {
    "sweep": ("autotune.cli.sweep:sweep", "Tune a workload, and store the winners."),
    "query": ("autotune.cli.query:query", "Show the config that a problem gets, or list the stored winners."),
    "bench": ("autotune.cli.bench:bench", "Time the tuned kernels against the default config and against peers."),
    "verify": ("autotune.cli.verify:verify", "Recheck stale winners, and retune those that slipped."),
    "profile": ("autotune.cli.profile:profile", "Show where a profile's GPU time goes, and what tuning could gain."),
    "report": ("autotune.cli.report:report", "Write the database as one HTML page."),
    "db": ("autotune.cli.db:app", "Inspect, export, import or prune the database."),
    "serve": ("autotune.cli.serve:serve", "Serve the database over HTTP."),
    "doctor": ("autotune.cli.doctor:doctor", "Check the GPU, the versions, the database and what Triton needs."),
}

BAD_INPUT = 2
INTERRUPTED = 130
# Typer exports this class under no name, and takes it from Click or from its own copy, by version.
_UsageError: Any = typer.BadParameter.__base__


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    prints_data = bool({"--json", "--csv"} & set(arguments)) and "--help" not in arguments
    try:
        with output.stdout_for_data_alone() if prints_data else nullcontext():
            status = _app_for(arguments[0])(arguments, prog_name="autotune", standalone_mode=False)
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "autotune"
        output.print_error(f"{error.format_message()} (see `{command} --help`)")
        return BAD_INPUT
    except OSError as error:
        output.print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return BAD_INPUT
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except _named_errors() as error:
        output.print_error(str(error))
        return BAD_INPUT
    return status if isinstance(status, int) else 0


def _named_errors() -> tuple[type[Exception], ...]:
    from autotune_db import StoreError  # only on failure, since it brings SQLAlchemy

    return AutotuneError, StoreError


def _app_for(chosen: str) -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name, (location, summary) in COMMANDS.items():
        command = pkgutil.resolve_name(location) if name == chosen else _only_listed
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, short_help=summary)
        else:
            app.command(name, short_help=summary)(command)
    return app


def _only_listed() -> None:
    raise typer.BadParameter("the command must come first")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("triton-attention-autotune"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Tuned Triton attention kernels for NVIDIA GPUs."""
