"""Rebuilds the shipped tables: `python -m autotune.tables [ARCH]... [-- SWEEP FLAGS]`."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from autotune.cli.output import counted
from autotune.devices import arch_named
from autotune.lookup.answers import list_winners
from autotune.ops import ATTENTION_OP, load_op
from autotune.tables import MEASURED_PRESETS, PRESETS, tables_folder
from autotune_db import Store
from autotune_db.files import write_export
from autotune_kernels.errors import InvalidInputError

MEASURED = ("sm90",)
COMPILE_ONLY = ("sm80", "sm86", "sm89", "sm120")


def rebuild(arch: str, folder: Path, database: Path, sweep_flags: list[str]) -> int:
    """Sweeps the presets and replaces the table, unless the sweep fails. Returns its exit status."""
    presets = MEASURED_PRESETS if arch in MEASURED else PRESETS
    command = [sys.executable, "-m", "autotune", "sweep", *presets, "--gpu", arch, "--db", str(database), *sweep_flags]
    # Old tables would seed the search, and the new ones are to depend on today's kernels alone.
    environment = os.environ | {"AUTOTUNE_TABLES": str(database.parent / "no-tables")}
    if status := subprocess.call(command + ["--require-gpu"] * (arch in MEASURED), env=environment):
        return status
    op = load_op(ATTENTION_OP)
    answers = list_winners(op, Store(database).winners(arch=arch, op=op.name), {})
    winners = [answer.winner for answer in answers if answer.winner and not answer.choice.stale]
    if not winners:
        print(f"The kernels changed during the sweep for {arch}, so its table stays: run this again", file=sys.stderr)
        return 1
    write_export(folder / f"{arch}.jsonl", winners)
    print(f"Wrote {counted(len(winners), 'winner')} to {folder / f'{arch}.jsonl'}")
    return 0


def _arch(name: str) -> str | None:
    try:
        return arch_named(name)
    except InvalidInputError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def main(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser("python -m autotune.tables", description=__doc__)
    parser.add_argument("arches", nargs="*", type=_arch, metavar="ARCH", default=[*MEASURED, *COMPILE_ONLY])
    parser.add_argument("--output", type=Path, default=tables_folder(), metavar="FOLDER", help="where the tables go")
    parser.add_argument("--db", type=Path, metavar="FILE", help="keep the sweeps here, so that a second run resumes")
    options = parser.parse_args(arguments[:split])
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        database = options.db or Path(scratch, "tables.db")
        statuses = [rebuild(arch, options.output, database, arguments[split + 1 :]) for arch in options.arches]
    return max(status if status >= 0 else 128 - status for status in statuses)  # a signal's is negative


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
