"""Rebuilds the shipped tables: `python -m autotune.tables [ARCH]... [--preset NAME]... [-- SWEEP FLAGS]`."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Hashable
from pathlib import Path

from autotune.cli.output import counted
from autotune.devices import arch_named, select_gpu
from autotune.lookup.answers import list_winners
from autotune.ops import load_op
from autotune.tables import MEASURED_PRESETS, PACKAGE_FOLDER, PRESETS, tables_folder
from autotune.tuning.restamping import restamped
from autotune.tuning.verify import stale_winners
from autotune_db import Device, Measurement, Store, StoreError, Winner, canonical, jsonl
from autotune_db.files import read_export, write_export
from autotune_db.replacing import OR_FORCE, require_own, start_of
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps import preset_names

MEASURED = ("sm90",)
COMPILE_ONLY = ("sm80", "sm86", "sm89", "sm120")


def rebuild(arch: str, path: Path, database: Path, presets: list[str], sweep_flags: list[str], force: bool) -> int:
    """Sweeps, and replaces the table unless that fails. Given `presets`, the table's other winners stay."""
    swept = presets or (MEASURED_PRESETS if arch in MEASURED else PRESETS)
    command = [sys.executable, "-m", "autotune", "sweep", *swept, "--gpu", arch, "--db", str(database), *sweep_flags]
    listing = subprocess.run([*command, "--dry-run", "--json"], stdout=subprocess.PIPE, check=False)
    if listing.returncode:
        return listing.returncode
    op = load_op("attention")
    problems = set(map(op.problem_from_json, json.loads(listing.stdout)))
    # Before the sweep, so that a refusal costs no GPU time.
    if not force:
        require_own(path, is_own=jsonl.is_export(start_of(path)), what="a table")
        if not presets and path.parent.resolve() != PACKAGE_FOLDER.resolve():  # whose tables follow the presets
            _require_all_swept(
                path, {_key(op.name, op.problem_to_json(each), select_gpu(arch).device) for each in problems}
            )
    if presets:
        _records(path)  # raises if it is damaged
    # Old tables would seed the search, and the new ones are to depend on today's kernels alone.
    environment = os.environ | {"AUTOTUNE_TABLES": str(database.parent / "no-tables")}
    if status := subprocess.call(command + ["--require-gpu"] * (arch in MEASURED), env=environment):
        return status
    answers = list_winners(op, Store(database).winners(arch=arch, op=op.name), {})
    fresh = (each for each in answers if not each.choice.stale and (not presets or each.problem in problems))
    winners = {_key_of(each.winner): each.winner for each in fresh if each.winner}
    if not winners:
        print(f"The kernels changed during the sweep for {arch}, so its table stays: run this again", file=sys.stderr)
        return 1
    kept = [record for record in _records(path) if _key_of(record) not in winners] if presets else []
    write_export(path, [*winners.values(), *kept])
    print(f"Wrote {counted(len(winners), 'winner')} to {path}" + f", and kept {len(kept):,}" * bool(presets))
    return 0


def restamp(path: Path) -> int:
    """Renews the winners whose machine code and launches are what they were. Fails if any others are stale."""
    op, records = load_op("attention"), list(read_export(path))
    stale = stale_winners(op, [record for record in records if isinstance(record, Winner)])
    fresh = {_key_of(winner): winner for _, winner in asyncio.run(restamped(op.name, stale))}
    write_export(path, [fresh.get(_key_of(record), record) for record in records])
    print(f"Renewed {len(fresh):,} of {counted(len(stale), 'stale winner')} in {path}")
    for problem, winner in stale:
        if _key_of(winner) not in fresh:
            print(f"Needs a sweep: {op.describe(problem)}", file=sys.stderr)
    return int(len(fresh) < len(stale))


def _records(path: Path) -> list[Measurement]:
    return list(read_export(path)) if jsonl.is_export(start_of(path)) else []


def _key(op: str, problem: Json, device: Device) -> Hashable:
    return op, canonical(problem), device


def _key_of(record: Measurement) -> Hashable:
    return _key(record.op, record.problem, record.device)


def _require_all_swept(path: Path, swept: set[Hashable]) -> None:
    """An export of the user's own looks like a table, and only what it holds tells them apart."""
    if lost := sum(not isinstance(record, Winner) or _key_of(record) not in swept for record in _records(path)):
        raise StoreError(f"{path} holds {counted(lost, 'result')} that this sweep would not replace: {OR_FORCE}")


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
    parser.add_argument(
        "--preset",
        action="append",
        default=[],
        choices=preset_names(),
        metavar="NAME",
        help="sweep this preset, and keep the table's other winners. Repeat it for several",
    )
    parser.add_argument("--force", action="store_true", help="replace a file that is no table, or that holds more")
    parser.add_argument("--restamp", action="store_true", help="sweep nothing, and renew the winners that still hold")
    options, flags = parser.parse_args(arguments[:split]), arguments[split + 1 :]
    statuses = []
    with tempfile.TemporaryDirectory() as scratch:
        database = options.db or Path(scratch, "tables.db")
        for arch in options.arches:
            try:
                options.output.mkdir(parents=True, exist_ok=True)
                path = options.output / f"{arch}.jsonl"
                if options.restamp:
                    statuses.append(restamp(path))
                else:
                    statuses.append(rebuild(arch, path, database, options.preset, flags, options.force))
            except (StoreError, OSError) as error:
                print(f"error: {error}", file=sys.stderr)
                statuses.append(2)
    return max(status if status >= 0 else 128 - status for status in statuses)  # a signal's is negative


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
