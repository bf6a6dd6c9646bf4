"""The table of commands, and what all of them share: how they start, and how they fail."""

import pkgutil
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from autotune.cli import output
from autotune_kernels.errors import AutotuneError

# Each is a function or a `typer.Typer`. Only the command that runs is imported, which keeps start-up short.
COMMANDS = {
    "sweep": ("autotune.cli.sweep:sweep", "Tune a workload, and store the winners."),
    "run": ("autotune.cli.run:app", "Run a program, and tune its triton.autotune kernels as it goes."),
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
    prints_data = bool({"--json", "--csv"} & set(arguments)) and not {"-h", "--help"} & set(arguments)
    try:
        with output.stdout_for_data_alone() if prints_data else nullcontext():
            status = _app()(arguments, prog_name="autotune", standalone_mode=False)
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


class _Commands(TyperGroup):
    """It lists stand-ins, and imports a command once that is named, to run it or to complete its flags."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, _, rest = super().resolve_command(ctx, args)
        if name is None:
            return None, None, rest
        command = pkgutil.resolve_name(COMMANDS[name][0])
        if not isinstance(app := command, typer.Typer):
            (app := typer.Typer(add_completion=False, rich_markup_mode="rich")).command(name)(command)
        return name, typer.main.get_command(app), rest


def _app() -> typer.Typer:
    settings = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(cls=_Commands, context_settings=settings, pretty_exceptions_enable=False, rich_markup_mode="rich")
    app.callback()(_root)
    for name, (_, summary) in COMMANDS.items():
        app.command(name, short_help=summary)(lambda: None)
    return app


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
