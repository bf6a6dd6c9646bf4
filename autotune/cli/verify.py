"""`autotune verify`: recheck stale winners, and retune those that slipped."""

import asyncio
from collections.abc import Hashable, Mapping, Sequence
from typing import Annotated, NamedTuple

import typer

from autotune.cli import sweep as sweep_command
from autotune.cli import sweep_display as display
from autotune.cli.options import DbOption, OpOption
from autotune.cli.output import JsonFlag, brief_config, counted, print_json, print_line, print_table
from autotune.devices import select_gpu
from autotune.lookup.answers import fields_of
from autotune.ops import ATTENTION_OP, AnyOp, load_op
from autotune.tuning.budget import RECHECK
from autotune.tuning.rig import Rig
from autotune.tuning.sweep import Sweep
from autotune.tuning.verify import Verdict, stale_winners
from autotune_db import Measurement, Store, Winner
from autotune_kernels.errors import AutotuneError, InvalidInputError


class _Change(NamedTuple):
    problem: Hashable
    verdict: Verdict
    before: Winner
    after: Winner | None


def verify(
    gpu: Annotated[
        str | None, typer.Option("--gpu", metavar="ARCH|INDEX", help="Whose winners. By default the first card's.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Change nothing, and exit 1 if a winner has slipped.")] = False,
    as_json: JsonFlag = False,
    op: OpOption = ATTENTION_OP,
    db: DbOption = None,
) -> None:
    """After an upgrade, time each stale winner again beside its runners-up, and retune those that slipped.

    A winner has slipped if it fails, or is over 5% slower than it was or than a runner-up now is.
    """
    loaded, selected, store = load_op(op), select_gpu(gpu), Store(db)
    place = f"for {selected.device.label} in {store.name}"
    has_winners = bool(store.winners(op=loaded.name, device=selected.device))
    if check and not has_winners:  # or a CI with the wrong database or card would pass for ever
        raise InvalidInputError(f"there is no winner to check {place}: name another --db or --gpu")
    stale = stale_winners(store, loaded, selected)
    changes: list[_Change] = []
    if stale:
        store = Store(db, writable=not check)
        with sweep_command.open_rigs(op, gpu) as (rig,):
            changes = asyncio.run(_recheck_and_retune(loaded, rig, store, stale, check))

    if as_json:
        print_json([_to_json(loaded, change) for change in changes])
    elif changes:
        _print_changes(loaded, changes)
    if not changes:
        print_line(f"{'No winner is stale' if has_winners else 'There is no winner'} {place}")
    else:
        print_line(_summary(changes, check, store))
        if not selected.device.is_card:
            print_line("Nothing was timed: configs were compiled again, and ranked on the compiler's figures.")
    if check and changes and all(change.verdict.state == "unchecked" for change in changes):
        raise AutotuneError(f"no stale winner could be checked: {changes[0].verdict.detail}")
    if any(check or not change.after for change in changes if change.verdict.has_slipped):
        raise typer.Exit(1)


async def _recheck_and_retune(
    op: AnyOp, rig: Rig, store: Store, stale: Mapping[Hashable, Winner], check: bool
) -> list[_Change]:
    recheck = Sweep(op, rig.gpu, store, rig.lanes, dict.fromkeys(stale, 1.0), quota=RECHECK, writes=not check)
    await display.show_progress([recheck])
    display.print_troubles(recheck, rig)
    verdicts = {problem: Verdict.of(stale[problem], result) for problem, result in recheck.results.items()}
    results = recheck.results
    if not check and (slipped := {problem: 1.0 for problem, verdict in verdicts.items() if verdict.has_slipped}):
        retune = Sweep(op, rig.gpu, store, rig.lanes, slipped)
        await display.show_progress([retune])
        display.print_troubles(retune, rig)
        results = results | retune.results
    return [_Change(problem, verdicts[problem], stale[problem], results[problem].winner) for problem in stale]


def _summary(changes: Sequence[_Change], check: bool, store: Store) -> str:
    slipped = [change for change in changes if change.verdict.has_slipped]
    line = f"{len(slipped)} of {counted(len(changes), 'stale winner')} slipped"
    if unchecked := sum(change.verdict.state == "unchecked" for change in changes):
        line += f", and {unchecked} could not be checked"
    if check:
        return f"{line}. Nothing was changed."
    if slipped:
        line += f". Retuning found a winner for {sum(change.after is not None for change in slipped)} of {len(slipped)}"
    return f"{line}. Results are in {store.name}"


def _print_changes(op: AnyOp, changes: Sequence[_Change]) -> None:
    def latency(record: Measurement | None) -> str:
        return f"{record.latency_us:,.1f}" if record and record.latency_us else "-"

    rows = (
        (
            op.describe(problem),
            f"{verdict.state}: {verdict.detail}" if verdict.detail else verdict.state,
            latency(before),
            latency(after),
            "-" if after is None else "the same" if after.config == before.config else brief_config(after.config),
        )
        for problem, verdict, before, after in changes
    )
    figures = ("µs before", "µs now")
    print_table(("problem", "old winner", *figures, "best config now"), rows, numeric=figures)


def _to_json(op: AnyOp, change: _Change) -> dict[str, object]:
    def record(winner: Winner | None) -> dict[str, object] | None:
        return {"config": winner.config, "latency_us": winner.latency_us} if winner else None

    return {
        "problem": fields_of(op, change.problem),
        "state": change.verdict.state,
        "reason": change.verdict.detail,
        "before": record(change.before),
        "after": record(change.after),
    }
