"""`autotune sweep`: tune a workload, and store the winners."""

import asyncio
import time
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli.options import DbOption
from autotune.cli.output import JsonFlag, counted, print_json, print_line, print_note
from autotune.cli.selection import Selection, with_workload
from autotune.ops import BUILT_IN, AnyOp
from autotune.tuning.budget import Budget, parse_duration
from autotune.tuning.startup import importing_for_good
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.runtime.targets import Target

if TYPE_CHECKING:
    from autotune.tuning.rig import Rig

GpuOption = Annotated[
    str | None,
    typer.Option(
        "--gpu",
        metavar="ARCH|INDEX|all",
        help="A local card, or an architecture such as sm86. With no such card, configs are compiled but not timed.",
    ),
]


@with_workload
def sweep(
    selection: Selection,
    gpu: GpuOption = None,
    trials: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Distinct configs for each problem, stored ones included.")
    ] = None,
    duration: Annotated[
        str | None, typer.Option("--time", metavar="DURATION", help="One budget for the whole sweep, such as 10m.")
    ] = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Try every config.")] = False,
    retune: Annotated[bool, typer.Option("--retune", help="Measure again what is stored already.")] = False,
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Fail if nothing can be timed.")] = False,
    ray: Annotated[
        str | None, typer.Option("--ray", metavar="ADDRESS", help="Spread the problems over a Ray cluster.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the problems, and do nothing.")] = False,
    as_json: JsonFlag = False,
    db: DbOption = None,
) -> None:
    """Search for the best config of each problem, and store it. The same command resumes an interrupted sweep."""
    started = time.monotonic()
    budget = Budget(trials, None if duration is None else parse_duration(duration), exhaustive, retune)
    if dry_run:
        return _list_problems(selection, as_json)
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
        store = Store(db, writable=True)
        sweeps = [Sweep(op, rig.gpu, store, rig.lanes, weights, budget, started=started) for rig in rigs]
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
    if as_json:
        print_json([display.result_json(each, result) for each in sweeps for result in each.results.values()])
    _say_if_untimed(rigs, "was")
    results = [result for each in sweeps for result in each.results.values()]
    if any(result.state == "failed" for result in results) or not any(result.winner for result in results):
        raise typer.Exit(1)


def _try_out(op: AnyOp, problems: Iterable[Hashable], target: Target) -> None:
    """Runs the user's functions, so that a mistake in one is named before anything is stored."""
    for problem in problems:
        op.space(problem, target)
        op.flops(problem)
        op.bytes_moved(problem)


def _list_problems(selection: Selection, as_json: bool) -> None:
    problems = selection.workload.problems
    if as_json:
        return print_json([selection.front.schema.fields(problem) for problem in problems])
    for problem in problems:
        print_line(selection.op.describe(problem))
    print_line(counted(len(problems), "problem"), style="bold")


def open_rigs(op: str, gpu: str | None, ray: str | None = None) -> AbstractContextManager[list["Rig"]]:
    if ray:
        from autotune.tuning.cluster import cluster_rigs

        return cluster_rigs(ray, op, gpu)
    from autotune.devices import select_gpus
    from autotune.tuning.rig import local_rigs

    return local_rigs(op, select_gpus(gpu))


def _say_if_untimed(rigs: list["Rig"], tense: str) -> None:
    if not rigs[0].gpu.device.is_card:
        print_line(
            f"There is no {rigs[0].gpu.target.arch} card here, so nothing {tense} timed: "
            "configs are ranked on the compiler's shared memory, registers and spills.",
            style="yellow",
        )
