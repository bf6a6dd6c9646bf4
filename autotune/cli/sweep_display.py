"""What a sweep shows: progress while it runs, and then a table and a summary."""

import asyncio
import functools
import statistics
import time
from collections import Counter
from collections.abc import Sequence

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from autotune.cli.output import counted, error_console, print_line, print_note, print_table, printable
from autotune.lookup.answers import describe_config, fields_of
from autotune.ops.configs import brief_config
from autotune.tuning.backend import Status
from autotune.tuning.rig import Rig
from autotune.tuning.sweep import FLOPS_PER_BYTE, Result, Sweep
from autotune_kernels.op import Json

REFRESH_S = 0.25


async def show_progress(sweeps: Sequence[Sweep]) -> None:
    """Runs the sweeps, with a bar on a terminal, and a line for each problem in a log."""
    is_log = not error_console.is_terminal
    if is_log:
        for sweep in sweeps:
            sweep.on_result = functools.partial(_log, sweep)
    columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    left = (TimeRemainingColumn(), TextColumn("left"))
    progress = Progress(
        *columns, *left, console=error_console, transient=True, disable=is_log, speed_estimate_period=120
    )
    bar, total = progress.add_task("", total=1.0), sum(len(sweep.weights) for sweep in sweeps)
    try:
        with progress:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(sweep.run()) for sweep in sweeps]
                while (await asyncio.wait(tasks, timeout=REFRESH_S))[1]:
                    done, completed = sum(sweep.finished for sweep in sweeps), min(sweep.progress for sweep in sweeps)
                    progress.update(bar, completed=completed, description=f"{done}/{total} problems")
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


def _said(sweep: Sweep, state: str) -> str:
    return {"tuned": "tuned" if sweep.gpu.device.is_card else "chosen", "kept": "done already"}.get(state, state)


def _log(sweep: Sweep, result: Result) -> None:
    seconds = time.monotonic() - sweep.started
    line = (
        f"[{seconds:5.0f} s, {sweep.progress:4.0%}] {_said(sweep, result.state)}: {sweep.op.describe(result.problem)}"
    )
    error_console.print(printable(line), soft_wrap=True)


def print_results(sweep: Sweep) -> None:
    is_timed = sweep.gpu.device.is_card
    figures = (
        ("µs", "rate", "vs default", "vs before", "tried")
        if is_timed
        else ("shared bytes", "registers", "spill bytes", "tried")
    )
    rows = []
    for result in sweep.results.values():
        problem, winner = sweep.op.describe(result.problem), result.winner
        if winner is None:
            rows.append((problem, result.state, *["-"] * len(figures)))
            continue
        if winner.latency_us:
            gains = (f"{gain:.2f}x" if gain else "-" for gain in (winner.gain, result.gain_over_served))
            cells = [f"{winner.latency_us:,.1f}", _rate(sweep, result, winner.latency_us), *gains]
        else:
            cells = [f"{need or 0:,}" for need in (winner.shared_memory, winner.registers, winner.spill_bytes)]
        rows.append((problem, brief_config(winner.config), *cells, str(winner.trials)))
    print_table(("problem", "config", *figures), rows, numeric=figures, title=printable(sweep.gpu.device.label))


def _rate(sweep: Sweep, result: Result, latency_us: float) -> str:
    flops, moved = sweep.op.flops(result.problem), sweep.op.bytes_moved(result.problem)
    if flops > FLOPS_PER_BYTE * moved:
        return f"{flops / latency_us / 1e6:,.1f} TFLOP/s"
    return f"{moved / latency_us / 1e3:,.0f} GB/s" if moved else "-"


def print_troubles(sweep: Sweep, rig: Rig) -> None:
    """Each kind of fault is shown once in full, traceback and all."""
    results = list(sweep.results.values())
    counts = sum((Counter(result.fault_counts) for result in results), Counter[str]())
    for status, count in counts.items():
        result, fault = next((each, fault) for each in results for fault in each.faults if fault.status == status)
        what = "gave wrong results" if status == Status.WRONG else f"failed ({status.replace('_', ' ')})"
        where = f"{sweep.op.describe(result.problem)} with {describe_config(fault.config)}"
        _print_long_note(f"{counted(count, 'config')} {what}. The first was on {where}: {fault.message}")
    shown = set()
    for result in results:
        if result.reason:
            reason = result.reason.partition("\n")[0] if result.reason in shown else result.reason
            shown.add(result.reason)
            _print_long_note(f"{result.state} {sweep.op.describe(result.problem)}: {reason}")
    for reason in sweep.lost:
        _print_long_note(f"a worker was lost, and the others took over its problems: {reason}")
    for trouble in sorted({trouble for card in rig.cards for trouble in card.troubles}):
        print_note(f"{trouble}, so timings may be off: `autotune sweep --retune` takes them again")


def _print_long_note(text: str) -> None:
    first, *rest = text.splitlines()
    print_note(first)
    for line in rest:
        error_console.print(f"    {printable(line)}", style="dim", soft_wrap=True)


def print_summary(sweep: Sweep, rig: Rig) -> None:
    states = Counter(result.state for result in sweep.results.values())
    outcome = ", ".join(f"{count} {_said(sweep, state)}" for state, count in states.items())
    line = f"{counted(len(sweep.results), 'problem')} in {time.monotonic() - sweep.started:.0f} s: {outcome}."
    line += f" Compiled {counted(rig.compiled, 'config')} on {counted(rig.compile_width, 'core')}."
    if peak_bytes := max((card.peak_bytes for card in rig.cards), default=0):
        line += f" Measured for {sum(lane.busy_seconds for lane in rig.lanes):.0f} s,"
        line += f" in at most {peak_bytes / 2**30:.1f} GiB of GPU memory."
    print_line(f"{line} Results are in {sweep.store.name}")


def print_gain(sweep: Sweep) -> None:
    """A problem that was done already gained nothing, and is left out."""
    tuned = [result for result in sweep.results.values() if result.state == "tuned"]
    if not (gains := {result.problem: result.gain_over_served for result in tuned if result.gain_over_served}):
        return
    best = max(gains, key=gains.__getitem__)
    line = f"Over what was served before: {statistics.geometric_mean(gains.values()):.2f}x"
    if len(gains) > 1:
        line += f", the geometric mean of {len(gains):,} problems"
        line += f". The most is {gains[best]:.2f}x, on {sweep.op.describe(best)}" * (gains[best] > 1)
    if unknown := len(tuned) - len(gains):
        line += f". For {unknown:,} more, the earlier config failed or was not tried"
    print_line(f"{line}.", style="bold")


def result_json(sweep: Sweep, result: Result) -> Json:
    winner = result.winner
    return {
        "problem": fields_of(sweep.op, result.problem),
        "device": sweep.gpu.device.label,
        "state": result.state,
        "config": winner and winner.config,
        "latency_us": winner and winner.latency_us,
        "default_latency_us": winner and winner.default_latency_us,
        "gain_over_served": result.gain_over_served,
        "trials": result.trials,
        "reason": result.reason,
    }
