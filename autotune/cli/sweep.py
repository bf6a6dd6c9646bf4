"""`autotune sweep`: tune a workload, and store the winners."""

import asyncio
import time
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli.options import DbOption, gpu_option
from autotune.cli.output import JsonFlag, counted, print_json, print_line, print_note, print_table
from autotune.cli.selection import Selection, loadable, with_workload
from autotune.devices import card_memory, select_gpus
from autotune.ops import BUILT_IN, AnyOp
from autotune.ops.front import Footprint
from autotune.ops.loading import is_recorded
from autotune.tuning.backend import BackendLostError
from autotune.tuning.budget import Budget, parse_duration
from autotune.tuning.startup import importing_for_good
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_kernels.runtime.targets import Target

if TYPE_CHECKING:
    from autotune.tuning.rig import Rig

_WHERE, _BUDGET = "Where to tune", "Budget"
_GPU_HELP = "A card, its index, all, or an architecture. With no such card, configs are compiled but not timed."


@with_workload
def sweep(
    selection: Selection,
    gpu: Annotated[str | None, gpu_option(_GPU_HELP, _WHERE)] = None,
    require_gpu: Annotated[
        bool, typer.Option("--require-gpu", help="Fail if nothing can be timed.", rich_help_panel=_WHERE)
    ] = False,
    ray: Annotated[
        str | None, typer.Option("--ray", metavar="ADDRESS", help="Use a Ray cluster.", rich_help_panel=_WHERE)
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Configs for each problem, stored ones too.", rich_help_panel=_BUDGET),
    ] = None,
    duration: Annotated[
        str | None,
        typer.Option("--time", metavar="DURATION", help="For the whole sweep, such as 10m.", rich_help_panel=_BUDGET),
    ] = None,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Try every config.", rich_help_panel=_BUDGET)
    ] = False,
    retune: Annotated[
        bool, typer.Option("--retune", help="Measure again what is stored already.", rich_help_panel=_BUDGET)
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list the problems, and a model's cache sizes.")
    ] = False,
    as_json: JsonFlag = False,
    db: DbOption = None,
) -> None:
    """Search for the best config of each problem, and store it. The same command resumes an interrupted sweep."""
    started = time.monotonic()
    budget = Budget(trials, None if duration is None else parse_duration(duration), exhaustive, retune)
    selections = loadable(wanted := selection.by_op())
    if dry_run:
        return _list_problems(selections, gpu, as_json)
    if ray and any(is_recorded(each.reference) for each in selections):
        raise InvalidInputError("recorded launches are tuned on this machine: leave --ray out")
    rows, is_sound, deadline = [], len(selections) == len(wanted), started + (budget.seconds or 0)
    for done, each in enumerate(selections):
        started = time.monotonic() if done else started
        seconds = budget.seconds and max((deadline - started) / (len(selections) - done), 0.001)
        try:
            own_rows = _sweep_op(each, gpu, ray, require_gpu, replace(budget, seconds=seconds), started, as_json, db)
        except BackendLostError as error:
            if len(selections) == 1:
                raise
            print_note(f"left out {each.op.name}: {str(error).splitlines()[0]}")
            is_sound = False
            continue
        is_sound &= all(row["state"] != "failed" for row in own_rows)
        rows += own_rows
    if as_json:
        print_json(rows)
    if not (is_sound and any(row["config"] is not None for row in rows)):
        raise typer.Exit(1)


def _sweep_op(
    selection: Selection,
    gpu: str | None,
    ray: str | None,
    require_gpu: bool,
    budget: Budget,
    started: float,
    as_json: bool,
    db: str | None,
) -> list[Json]:
    if is_built_in := selection.reference in BUILT_IN:
        _ = selection.workload  # a mistake in it is named before any worker starts

    with open_rigs(selection.reference, gpu, ray) as rigs:
        if require_gpu and not rigs[0].gpu.device.is_card:
            arch = rigs[0].gpu.target.arch
            raise InvalidInputError(f"there is no {arch} card here: without --require-gpu, configs are only compiled")
        with importing_for_good():  # while the workers import torch
            from autotune.cli import sweep_display as display
            from autotune.tuning.sweep import Sweep
            from autotune_db import Store

            op, weights = selection.op, selection.workload.weights
            if not is_built_in:
                _try_out(op, weights, rigs[0].gpu.target)
        if hasattr(op, "default_trials") and budget == Budget(retune=budget.retune) and rigs[0].gpu.device.is_card:
            budget = replace(budget, trials=op.default_trials())
        store = Store(db, writable=True)
        sweeps = [Sweep(op, rig.gpu, store, rig.lanes, weights, budget, started=started, compares=True) for rig in rigs]
        _say_if_untimed(rigs, "is")
        try:
            asyncio.run(display.show_progress(sweeps))
        except KeyboardInterrupt:
            print_note(f"interrupted: what has finished is in {store.name}, and the same command goes on from there")
            raise

    for each, rig in zip(sweeps, rigs, strict=True):
        if not as_json:
            display.print_results(each)
        display.print_troubles(each, rig)
        display.print_summary(each, rig)
    for each in sweeps:
        display.print_gain(each)
    _say_if_untimed(rigs, "was")
    return [display.result_json(each, result) | selection.label for each in sweeps for result in each.results.values()]


def _try_out(op: AnyOp, problems: Iterable[Hashable], target: Target) -> None:
    """Runs the user's functions, so that a mistake in one is named before anything is stored."""
    for problem in problems:
        op.space(problem, target)
        op.flops(problem)
        op.bytes_moved(problem)


def _list_problems(selections: list[Selection], gpu: str | None, as_json: bool) -> None:
    problems = [(each, problem) for each in selections for problem in each.workload.problems]
    memory = card_memory(gpu)
    if as_json:
        return print_json([each.front.schema.fields(problem) | each.label for each, problem in problems])
    for each, problem in problems:
        print_line(each.op.describe(problem))
    print_line(counted(len(problems), "problem"), style="bold")
    for each in selections:
        for footprint in each.front.footprints(each.workload, each.serving):
            _print_footprint(footprint, memory)


def _print_footprint(footprint: Footprint, memory: tuple[str, int] | None) -> None:
    header = [footprint.choice, "GiB"]
    rows = [[name, f"{size / 2**30:,.2f}"] for name, size in footprint.sizes.items()]
    if memory:
        header.append(f"of {memory[1] / 2**30:.3g} GiB on {memory[0]}")
        rows = [[*row, f"{size / memory[1]:.0%}"] for row, size in zip(rows, footprint.sizes.values(), strict=True)]
    print_line("")
    print_line(f"{footprint.title} (the weights need room too):")
    print_table(header, rows, numeric=header[1:])
    if not memory:
        print_note('to compare that with a card\'s memory, name one, such as --gpu "RTX 3060" or --gpu "A100 80GB"')


def open_rigs(op: str, gpu: str | None, ray: str | None = None) -> AbstractContextManager[list["Rig"]]:
    if ray:
        from autotune.tuning.cluster import cluster_rigs

        return cluster_rigs(ray, op, gpu)
    from autotune.tuning.rig import local_rigs

    return local_rigs(op, select_gpus(gpu))


def _say_if_untimed(rigs: list["Rig"], tense: str) -> None:
    if not rigs[0].gpu.device.is_card:
        print_line(
            f"There is no {rigs[0].gpu.target.arch} card here, so nothing {tense} timed: "
            "configs are ranked on the compiler's shared memory, registers and spills.",
            style="yellow",
        )
