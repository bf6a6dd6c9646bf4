"""`autotune verify`: recheck stale winners, and retune those that slipped."""

import asyncio
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Annotated, NamedTuple

import typer

from autotune.cli import sweep as sweep_command
from autotune.cli import sweep_display as display
from autotune.cli.options import AnyOpOption, DbOption, gpu_option
from autotune.cli.output import JsonFlag, counted, print_json, print_line, print_note, print_table
from autotune.cli.selection import Selection, loadable
from autotune.devices import Gpu, local_gpus, select_gpu
from autotune.lookup.answers import fields_of
from autotune.lookup.inheriting import inherited_winners
from autotune.lookup.tiers import Tuned
from autotune.ops import AnyOp
from autotune.ops.configs import brief_config
from autotune.tuning.budget import RECHECK
from autotune.tuning.restamping import restamped
from autotune.tuning.rig import Rig
from autotune.tuning.sweep import Sweep
from autotune.tuning.verify import Verdict, stale_winners
from autotune_db import Device, Measurement, Store, Winner
from autotune_db.store import Filter
from autotune_kernels.errors import AutotuneError, InvalidInputError


class _Change(NamedTuple):
    problem: Hashable
    verdict: Verdict
    before: Winner
    after: Winner | None


def verify(
    recordings: Annotated[
        list[str] | None,
        typer.Argument(metavar="RECORDING", help="From `autotune run --record`: its kernels.", show_default=False),
    ] = None,
    gpu: Annotated[str | None, gpu_option("Whose winners. By default the first card's.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Change nothing, and exit 1 if a winner has slipped.")] = False,
    as_json: JsonFlag = False,
    op: AnyOpOption = None,
    db: DbOption = None,
) -> None:
    """After an upgrade, restamp the stale winners whose machine code and launches are the same. That needs no GPU.

    The others are timed again beside their runners-up, and retuned if they have slipped: if they fail, or are over 5%
    slower than they were or than a runner-up now is.
    """
    selections = loadable(wanted := Selection(op, sources=recordings or ()).by_op())
    if recordings and not any(each.label for each in selections):
        raise InvalidInputError(
            f"{recordings[0]} holds no launches to verify: record some with `autotune run --record`"
        )
    rows: list[dict[str, object]] = []
    try:
        verdicts = [_verify_op(each, gpu, check, db, rows if as_json else None) for each in selections]
    finally:
        if as_json and (rows or sys.exception() is None):
            print_json(rows)
    if not all(verdicts) or len(selections) < len(wanted):
        raise typer.Exit(1)


def _verify_op(
    selection: Selection, gpu: str | None, check: bool, db: str | None, rows: list[dict[str, object]] | None
) -> bool:
    """Whether all is well. What has changed is added to `rows`, or else printed."""
    op, loaded, store = selection.reference, selection.op, Store(db)
    selected = select_gpu(gpu) if gpu is not None or local_gpus() else None
    place = f"for {selected.device.label} in {store.name}" if selected else f"in {store.name}"
    where = _scope(selected) | Filter(op=loaded.name)
    inherited = inherited_winners(store, loaded, where)
    winners = store.winners(**where) + inherited
    if check and not winners:  # or a CI with the wrong database or card would pass for ever
        raise InvalidInputError(f"there is no winner to check {place}: name another --db or --gpu")
    stale = stale_winners(loaded, winners)
    if unrecorded := [tuned for tuned in stale if tuned.problem not in getattr(loaded, "launches", [tuned.problem])]:
        print_note(f"left out {counted(len(unrecorded), 'stale winner')} of {loaded.name} that the recording lacks")
        stale = [tuned for tuned in stale if tuned not in unrecorded]
    if (stale or inherited) and not check:
        store = Store(db, writable=True)
        store.add(reversed(inherited))

    changes = _restamp(op, stale, None if check else store)
    done = {(change.problem, change.before.device) for change in changes}
    stale = [tuned for tuned in stale if (tuned.problem, tuned.winner.device) not in done]
    here = {problem: winner for problem, winner in stale if selected and winner.device == selected.device}
    if here:
        with sweep_command.open_rigs(op, gpu) as (rig,):
            changes += asyncio.run(_recheck_and_retune(loaded, rig, store, here, check))
    is_elsewhere = not (selected and any(winner.device == selected.device for winner in winners))
    if is_elsewhere:
        changes += [_Change(problem, _out_of_reach(winner.device), winner, None) for problem, winner in stale]

    if rows is not None:
        rows += [_to_json(loaded, change) | selection.label for change in changes]
    elif changes:
        _print_changes(loaded, changes)
    if not changes:
        print_line(f"{'No winner is stale' if winners else 'There is no winner'} {place}")
    else:
        print_line(_summary(changes, check, store))
        if here and selected and not selected.device.is_card:
            print_line("Nothing was timed: configs were compiled again, and ranked on the compiler's figures.")
    if check and is_elsewhere and stale:
        raise AutotuneError(f"{counted(len(stale), 'stale winner')} could not be checked: {changes[-1].verdict.detail}")
    if check and changes and all(change.verdict.state == "unchecked" for change in changes):
        raise AutotuneError(f"no stale winner could be checked: {changes[0].verdict.detail}")
    return not any(check or not change.after for change in changes if change.verdict.has_slipped)


def _scope(selected: Gpu | None) -> Filter:
    """An architecture stands for its cards too, whose winners can be restamped anywhere."""
    if selected is None:
        return {}
    return {"device": selected.device} if selected.device.is_card else {"arch": selected.device.arch}


def _restamp(op_reference: str, stale: Sequence[Tuned], store: Store | None) -> list[_Change]:
    unchanged = asyncio.run(restamped(op_reference, stale))
    if unchanged and store:
        store.add(fresh for _, fresh in unchanged)
    return [_Change(problem, Verdict("unchanged"), before, fresh) for (problem, before), fresh in unchanged]


def _out_of_reach(device: Device) -> Verdict:
    return Verdict("unchecked", f"verify it on {device.name}" if device.is_card else f"add --gpu {device.arch}")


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
    if unchanged := sum(change.verdict.state == "unchanged" for change in changes):
        line += f". The machine code and launches of {unchanged} are unchanged"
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
        "device": change.before.device.label,
        "state": change.verdict.state,
        "reason": change.verdict.detail,
        "before": record(change.before),
        "after": record(change.after),
    }
