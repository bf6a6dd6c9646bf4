"""`autotune profile`: where the GPU time goes, and the command that tunes each part of it."""

import shlex
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated

import typer

from autotune.cli import output
from autotune.ops import BUILT_IN, load_op
from autotune.ops.front import Advice, front_of
from autotune_kernels.op import Json
from autotune_sweeps.profiles.categories import ATTENTION, is_triton
from autotune_sweeps.profiles.reading import read_profile
from autotune_sweeps.profiles.summary import Kernel, Profile

_TOP_KERNELS = 15
_STEPS_SHOWN = 10
_NAME_WIDTH = 90
_TRITON_REMARK = "These are told by their names. It tunes those of them that use triton.autotune."


def profile(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A torch.profiler trace, gzipped or not, or its table.")],
    as_json: output.JsonFlag = False,
) -> None:
    """Show GPU time by category, step and kernel, what can be tuned, and with which command."""
    found = read_profile(file)
    for note in found.notes:
        output.print_note(note)
    advice, rest = _advice(found, file)
    if as_json:
        output.print_json(_as_json(found, file, advice, rest))
        return
    _print_categories(found)
    if found.steps:
        _print_steps(found)
    _print_kernels(found)
    output.print_line(_gain(found), style="bold")
    _print_advice(found, advice, rest)


def _advice(found: Profile, file: str) -> tuple[list[Advice], dict[str, float]]:
    """The longest first. Also the time, by category, that no command reaches."""
    advice = [each for op in BUILT_IN if (each := front_of(load_op(op)).advice(found, file))]
    taken = {kernel for each in advice for kernel in each.kernels}
    triton, rest = [], defaultdict[str, float](float)
    for kernel in (kernel for kernel in found.kernels if kernel not in taken):
        if is_triton(kernel.name):
            triton.append(kernel)
        else:
            rest[kernel.category] += kernel.time_us
    if triton:
        advice.append(Advice("other Triton kernels", triton, "autotune run -- COMMAND", _TRITON_REMARK))
    advice.sort(key=lambda each: -_total_us(each.kernels))
    return advice, dict(sorted(rest.items(), key=lambda item: -item[1]))


def _print_advice(found: Profile, advice: list[Advice], rest: dict[str, float]) -> None:
    def amount(time_us: float) -> str:
        return f"{_time(time_us)}, {time_us / found.total_us:.1%}"

    for each in advice:
        output.print_line(f"To tune {each.title} ({amount(_total_us(each.kernels))}): {each.command}", style="bold")
        if each.remark:
            output.print_line(f"  {each.remark}")
    if rest:
        parts = ", ".join(f"{category} {_time(time_us)}" for category, time_us in rest.items())
        output.print_line(f"autotune cannot touch the rest ({amount(sum(rest.values()))}): {parts}.")


def _as_json(found: Profile, file: str, advice: list[Advice], rest: dict[str, float]) -> Json:
    return {
        "total_us": found.total_us,
        "unlisted_us": found.unlisted_us,
        "categories": [asdict(category) for category in found.categories()],
        "step_count": found.step_count,
        "steps": [asdict(step) for step in found.steps],
        "kernels": [asdict(kernel) | {"category": kernel.category} for kernel in _longest_first(found)],
        "attention_share": _attention_us(found) / found.total_us,
        "sweep_command": shlex.join(["autotune", "sweep", file]) if found.has_shapes else None,
        "tunable": [
            {"name": each.title, "time_us": _total_us(each.kernels), "command": each.command, "remark": each.remark}
            for each in advice
        ],
        "untunable_us": rest,
    }


def _print_categories(found: Profile) -> None:
    times = [(category.name, f"{category.calls:,}", category.time_us) for category in found.categories()]
    times += [("not in the table", "", found.unlisted_us)] if found.unlisted_us else []
    times.append(("total", "", found.total_us))
    header = ["category", "calls", "GPU time", "share"]
    rows = [[name, calls, _time(time), f"{time / found.total_us:.1%}"] for name, calls, time in times]
    if found.step_count and not found.steps:
        header.append(f"mean of {found.step_count} steps")
        rows = [[*row, _time(time / found.step_count)] for row, (*_, time) in zip(rows, times, strict=True)]
    output.print_table(header, rows, numeric=header[1:])


def _print_steps(found: Profile) -> None:
    names = [category.name for category in found.categories()]
    times = [[*(step.time_us.get(name, 0.0) for name in names), sum(step.time_us.values())] for step in found.steps]
    rows = [[step.name, *map(_time, row)] for step, row in zip(found.steps[:_STEPS_SHOWN], times, strict=False)]
    if len(times) > 1:
        for label, summarize in (("mean", statistics.fmean), ("median", statistics.median), ("max", max)):
            rows.append([f"{label} of {len(times)}", *(_time(summarize(each)) for each in zip(*times, strict=True))])
    output.print_table(["step", *names, "total"], rows, numeric=[*names, "total"])


def _print_kernels(found: Profile) -> None:
    rows = [
        [
            _time(kernel.time_us),
            f"{kernel.time_us / found.total_us:.1%}",
            f"{kernel.calls:,}",
            _time(kernel.time_us / max(kernel.calls, 1)),
            kernel.category,
            kernel.name if len(kernel.name) <= _NAME_WIDTH else f"{kernel.name[:_NAME_WIDTH]}...",
        ]
        for kernel in _longest_first(found)[:_TOP_KERNELS]
    ]
    header = ["GPU time", "share", "calls", "each", "category", "kernel"]
    output.print_table(header, rows, numeric=header[:4])


def _gain(found: Profile) -> str:
    attention, total = _attention_us(found), found.total_us
    share = f"Attention is {_time(attention)} of {_time(total)} ({attention / total:.1%})."
    at_most = attention + found.unlisted_us
    if not at_most:
        return "No kernel here is attention, so tuning attention would gain nothing."
    if found.unlisted_us:
        share += f" The table leaves out {_time(found.unlisted_us)}, which may hold more."
    gain = f"{share} Tuning it could save at most {at_most / total:.1%} of the GPU time"
    return f"{gain}, a speed-up of {total / (total - at_most):.2f}x." if at_most < 0.999 * total else f"{gain}."


def _attention_us(found: Profile) -> float:
    return _total_us(kernel for kernel in found.kernels if kernel.category == ATTENTION)


def _total_us(kernels: Iterable[Kernel]) -> float:
    return sum(kernel.time_us for kernel in kernels)


def _longest_first(found: Profile) -> list[Kernel]:
    return sorted(found.kernels, key=lambda kernel: -kernel.time_us)


def _time(microseconds: float) -> str:
    if microseconds < 1e3:
        return f"{microseconds:.1f} µs"
    return f"{microseconds / 1e3:.2f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:.2f} s"
