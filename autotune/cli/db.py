"""`autotune db`: info, export, import and prune."""

import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from autotune.capture.stored import ops_named
from autotune.cli.options import ArchOption, DbOption, ForceFlag, OpOption
from autotune.cli.output import JsonFlag, counted, print_json, print_line, print_note, print_table
from autotune.cli.stores import existing_store
from autotune.devices import arch_named
from autotune.lookup.answers import is_legal
from autotune.lookup.listing import stored_answers
from autotune.lookup.pruning import outdated
from autotune.lookup.tiers import usable
from autotune.ops import BUILT_IN, DEFAULT_OP, load_op
from autotune.ops.front import front_of
from autotune_db import Contents, Measurement, Merged, Store, Toolchain, Winner, jsonl
from autotune_db.files import read_export, require_nothing_lost, write_export
from autotune_db.folders import write_folder
from autotune_kernels.errors import InvalidInputError

app = typer.Typer(help="Inspect, export, import or prune the database.", add_completion=False, rich_markup_mode="rich")

_WinnersOnlyFlag = Annotated[bool, typer.Option("--winners-only", help="Leave out the other configs that were tried.")]
_Tally = Counter[type[Measurement]]
_STANDARD_STREAM = "-"
_MISLEADING_SUFFIXES = (".csv", ".gz", ".xz", ".zip", ".zst")
_FORMATS = {name: front for front in map(front_of, map(load_op, BUILT_IN)) for name in front.formats}


@app.command()
def info(db: DbOption = None, as_json: JsonFlag = False) -> None:
    """Show where the database is, and what it holds."""
    store = Store(db)
    holdings = store.holdings()
    winners, measurements = sum(h.winners for h in holdings), sum(h.measurements for h in holdings)
    if as_json:
        counts = {"winners": winners, "measurements": measurements, "holdings": list(map(asdict, holdings))}
        print_json({"database": store.name, "exists": store.exists, **counts})
        return
    print_line(f"{store.name}: {_amount(winners, measurements) if store.exists else 'nothing is stored there yet'}")
    if holdings:
        rows = (
            (h.op, h.device.label, h.toolchain.triton, h.toolchain.source, f"{h.winners:,}", f"{h.measurements:,}")
            for h in holdings
        )
        figures = ("winners", "measurements")
        print_table(("op", "device", "Triton", "kernel source", *figures), rows, numeric=figures)


@app.command()
def export(
    destination: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="A .jsonl file, a .db file to freeze, a service's URL, or -. With --format, a folder."
        ),
    ],
    format: Annotated[
        str | None,
        typer.Option(metavar="|".join(_FORMATS), help="Write the config files that this engine reads."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="FIELD=LIST", help="With --format, only the problems that have these values."),
    ] = None,
    gpu: ArchOption = None,
    winners_only: _WinnersOnlyFlag = False,
    force: ForceFlag = False,
    db: DbOption = None,
) -> None:
    """Write the results as JSON Lines, a read-only SQLite file or an engine's config files, or push them."""
    if format is not None:
        return _export_configs(destination, format.strip().lower(), settings or (), arch_named(gpu), force, db)
    if settings:
        raise InvalidInputError(f"--set narrows an engine's config files: add --format {' or '.join(_FORMATS)}")
    store = existing_store(db)
    contents = store.contents(arch=arch_named(gpu), winners_only=winners_only)
    tally = _Tally()
    records = _tallied(contents, tally)
    if destination == _STANDARD_STREAM:
        sys.stdout.buffer.writelines(jsonl.dump(records))
    elif _is_service(destination):
        from autotune.service import client

        _print_merged(f"Pushed to {client.shown(destination)}", client.push(destination, records))
    else:
        path = _file_named(destination)
        if path.suffix.lower() in _MISLEADING_SUFFIXES:
            raise InvalidInputError(f"an export is never {path.suffix}: name a .jsonl or .db file, or - for a pipe")
        if not force:
            if store.path and path.exists() and path.samefile(store.path):
                raise InvalidInputError(f"{destination} is the database itself: name another file")
            if not contents.size and path.is_file():
                raise InvalidInputError(f"no result matches, so {destination} would be emptied: check --gpu and --db")
            require_nothing_lost(path, contents)
        write_export(path, records)
        print_line(f"Wrote {_amount(tally[Winner], tally[Measurement])} to {destination}")
    if unreadable := contents.size - tally.total():
        print_note(f"{unreadable:,} rows that this release cannot read are left out")


@app.command("import")
def import_(
    source: Annotated[str, typer.Argument(metavar="FILE", help="An export of either format, a service's URL, or -.")],
    gpu: ArchOption = None,
    winners_only: _WinnersOnlyFlag = False,
    db: DbOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Merge an export, or pull from a service: all of it or nothing. No winner gives way to a worse one."""
    arch = arch_named(gpu)
    if source == _STANDARD_STREAM:
        records = jsonl.read(sys.stdin.buffer, "standard input")
    elif _is_service(source):
        from autotune.service import client

        records = client.pull(source, arch=arch, winners_only=winners_only)
    else:
        records = read_export(_file_named(source))
    wanted = Contents.of(_wanted(records, arch, winners_only))  # a bad source must not create a database
    store = Store(db, writable=True)
    merged = store.merge(wanted)
    if as_json:
        print_json(asdict(merged))
    else:
        _print_merged(f"Imported into {store.name}", merged)


@app.command()
def prune(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would go, and change nothing.")] = False,
    drop_winners: Annotated[
        bool, typer.Option("--drop-winners/--keep-winners", help="Whether stale winners go too. They still serve.")
    ] = False,
    op: OpOption = DEFAULT_OP,
    db: DbOption = None,
) -> None:
    """Drop an op's measurements of older Triton versions, and of kernels that have changed since."""
    ops, tally, toolchains = ops_named(op, Store(db)), _Tally(), Counter[tuple[str, Toolchain]]()

    def doomed() -> Iterator[Measurement]:
        for record in _tallied((each for one in ops for each in outdated(existing_store(db), one)), tally):
            if drop_winners or not isinstance(record, Winner):
                toolchains[record.op, record.toolchain.common] += 1
                yield record

    old = Contents.of(doomed())
    if old.size and not dry_run:
        store = Store(db, writable=True)
        store.remove(old)
        store.compact()
    print_line(f"{'Would drop' if dry_run else 'Dropped'} {_amount(tally[Winner] * drop_winners, tally[Measurement])}")
    for (name, toolchain), count in sorted(toolchains.items()):
        print_line(f"  {name}, Triton {toolchain.triton}, kernel source {toolchain.source}: {count:,}")
    if tally[Winner] and not drop_winners:
        print_note(f"lookups may still serve {counted(tally[Winner], 'stale winner')}, kept unless --drop-winners")


def _export_configs(
    destination: str, format: str, settings: Sequence[str], arch: str | None, force: bool, db: str | None
) -> None:
    if (front := _FORMATS.get(format)) is None:
        raise InvalidInputError(f"unknown format {format!r}: use {' or '.join(_FORMATS)}, or leave --format out")
    if destination in ("", _STANDARD_STREAM) or _is_service(destination):
        raise InvalidInputError(f"--format {format} writes files with names of their own: name a folder")
    folder, store, op = _file_named(destination), existing_store(db), front.op
    answers = stored_answers(store, op, front.axes({}, settings), arch=arch)
    files, usage, notes = front.export(format, [(each.problem, each.winner) for each in answers if each.winner])
    for note in notes:
        print_note(note)
    if not files:
        raise InvalidInputError(
            f"nothing in {store.name} {'that matches ' * bool(arch or settings)}can be exported for {format}: "
            f"run `autotune sweep MODEL --op {op.name}` on the card"
        )
    write_folder(folder, files, force=force)
    print_line(f"Wrote {counted(len(files), 'file')} to {destination}")
    for name in sorted(files):
        print_line(f"  {name}")
    print_line(f"To use: {usage.format(folder=shlex.quote(str(folder.absolute())))}")


def _wanted(records: Iterable[Measurement], arch: str | None, winners_only: bool) -> Iterator[Measurement]:
    """Ends with a note on whatever will be of no use."""
    arches, taken, unusable = set(), 0, 0
    for record in records:
        arches.add(record.device.arch)
        if arch in (None, record.device.arch) and (isinstance(record, Winner) or not winners_only):
            if isinstance(record, Winner) and record.op in BUILT_IN:
                op = load_op(record.op)
                unusable += not any(is_legal(op, tuned) for tuned in usable(op, [record]))
            taken += 1
            yield record
    if arches and not taken:
        print_note(f"--gpu or --winners-only leaves out every result: they are for {', '.join(sorted(arches))}")
    if unusable:
        print_note(f"{unusable:,} of the winners are outside this release's config space: kept, but never launched")


def _is_service(place: str) -> bool:
    return place.lower().startswith(("http://", "https://"))


def _file_named(place: str) -> Path:
    """An address must not pass for a file's name, nor be shown with its password."""
    if scheme := re.match(r"[\w+]{2,}://", place):
        raise InvalidInputError(f"a {scheme[0]} URL is no file or service: a database's URL goes after --db")
    if re.fullmatch(r"([\w-]+(\.[\w-]+)*|\[[0-9a-f:]+\]):[0-9]{2,5}/?", place):
        raise InvalidInputError(f"{place} looks like an address: write http://{place}, or ./{place} for a file")
    return Path(os.path.expanduser(place))


def _amount(winners: int, measurements: int) -> str:
    return f"{counted(winners, 'winner')} and {counted(measurements, 'measurement')}"


def _tallied(records: Iterable[Measurement], tally: _Tally) -> Iterator[Measurement]:
    for record in records:
        tally[type(record)] += 1
        yield record


def _print_merged(heading: str, merged: Merged) -> None:
    print_line(heading)
    for name, changes in (("winners", merged.winners), ("measurements", merged.measurements)):
        print_line(f"  {name}: {changes.added:,} added, {changes.replaced:,} replaced, {changes.unchanged:,} unchanged")
