"""Gathers what the page shows. The template escapes all of it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from statistics import geometric_mean

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from autotune.devices import Gpu
from autotune.lookup import SOURCES
from autotune.lookup.answers import Answer, in_order, target_of
from autotune.lookup.catalog import choices_among, shelves_in
from autotune.lookup.listing import stored_answers
from autotune.ops import AnyOp
from autotune.ops.configs import brief_config
from autotune.ops.front import Filters, Front, front_of
from autotune.report.charts import Series, gain_chart, latency_chart
from autotune.report.peers import Comparison
from autotune_db import Device, Measurement, Store
from autotune_kernels.errors import InvalidInputError

# A page must open in a browser whatever the database holds. It says so where it leaves something out.
MAX_CHARTS = 24
MAX_BARS = 60
MAX_WINNERS = 200

_templates = Environment(
    loader=PackageLoader("autotune.report", "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["config"] = brief_config
_templates.filters["figure"] = lambda value, form=",": "-" if value is None else format(value, form)


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup


@dataclass(frozen=True)
class Coverage:
    device: Device
    preset: str
    sources: Counter[str]
    stale: int


@dataclass(frozen=True)
class Summary:
    device: Device
    winners: int
    stale: int
    mean_gain: float | None
    """Over the default config, where both were timed."""
    best: tuple[float, Answer] | None


def is_page(start: bytes) -> bool:
    """Whether a file begins as a report does."""
    return bool(re.match(rb"<!doctype html>.*default-src 'none'.*<title>autotune: ", start, re.DOTALL))


def render_page(
    store: Store,
    title: str,
    ops: Mapping[AnyOp, Filters],
    *,
    arch: str | None,
    messages: bool,
    comparisons: Sequence[Comparison] = (),
) -> str:
    """`messages` shows why configs failed, in words that name files on the machine that tuned."""
    answers = in_order(each for op, filters in ops.items() for each in stored_answers(store, op, filters, arch=arch))
    by_device: dict[Device, list[Answer]] = defaultdict(list)
    for answer in answers:
        by_device[answer.device].append(answer)
    unsolved = {name: tried for op in ops for name, tried in _unsolved(store, op, arch, ops[op]).items()}
    # Kernels have sizes of their own, so no one axis suits several.
    x_axis, latency_charts, curve_count = _latency_charts(front_of(*ops), answers) if len(ops) == 1 else ("", [], 0)
    return _templates.get_template("page.html.jinja").render(
        title=title,
        messages=messages,
        summaries=[_summary(device, own) for device, own in by_device.items()],
        winner_count=len(answers),
        sources=SOURCES,
        coverage=[row for device in by_device for op in ops for row in _coverage(store, op, device)],
        holdings=[holding for holding in store.holdings() if arch in (None, holding.device.arch)],
        x_axis=x_axis,
        curve_count=curve_count,
        latency_charts=latency_charts,
        gain_charts=list(_gains_over_default(by_device)),
        has_comparisons=bool(comparisons),
        peer_charts=[chart for op in ops for chart in _gains_over_peers(front_of(op), comparisons, ops[op])],
        searches=[(answer, _tried(store, answer)) for answer in answers[:MAX_WINNERS]],
        unsolved_count=len(unsolved),
        unsolved=list(unsolved.items())[:MAX_WINNERS],
    )


def _summary(device: Device, answers: Sequence[Answer]) -> Summary:
    gains = [(answer.winner.gain, answer) for answer in answers if answer.winner and answer.winner.gain]
    mean = geometric_mean(gain for gain, _ in gains) if gains else None
    stale = sum(answer.choice.stale for answer in answers)
    return Summary(device, len(answers), stale, mean, max(gains, key=itemgetter(0), default=None))


def _coverage(store: Store, op: AnyOp, device: Device) -> Iterator[Coverage]:
    target = target_of(device)
    assert target is not None  # or it would have no legal winner
    gpu = Gpu(device, target)
    shelves = shelves_in(store, gpu, op=op.name)
    for preset, problems in front_of(op).presets():
        firsts = [choice for each in problems for choice in islice(choices_among(shelves, op, each, gpu), 1)]
        yield Coverage(device, preset, Counter(c.source for c in firsts), sum(c.stale for c in firsts))


def _latency_charts(front: Front, answers: Sequence[Answer]) -> tuple[str, list[Chart], int]:
    """The size along the x axis, the charts with the most points, and how many there would be in all."""
    timed = [answer for answer in answers if answer.choice.latency_us is not None]
    x_axis = front.x_axis([answer.problem for answer in timed]) or ""
    curves: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for answer in timed:
        if (size := front.schema.sizes(answer.problem).get(x_axis, 0)) > 0 and (latency_us := answer.choice.latency_us):
            shape, line = front.curve(answer.problem, x_axis)
            curves[f"{shape} on {answer.device.label}"][line].append((size, latency_us))
    drawn = sorted(curves.items(), key=lambda curve: -sum(map(len, curve[1].values())))[:MAX_CHARTS]
    names = sorted({name for _, lines in drawn for name in lines})  # a line has one style in all charts
    charts = []
    for title, lines in drawn:
        series = tuple(Series(name, names.index(name), tuple(sorted(lines[name]))) for name in sorted(lines))
        charts.append(Chart(title, latency_chart(series, x_axis, front.legend)))
    return x_axis, charts, len(curves)


def _gains_over_default(by_device: dict[Device, list[Answer]]) -> Iterator[Chart]:
    for device, answers in by_device.items():
        gains = [(a.op.describe(a.problem), a.winner.gain) for a in answers if a.winner and a.winner.gain]
        if gains:
            yield _gain_chart(device.label, gains, "the default config")


def _gains_over_peers(front: Front, comparisons: Sequence[Comparison], filters: Filters) -> Iterator[Chart]:
    gains: dict[tuple[str, str], list[tuple[str, float]]] = defaultdict(list)
    for each in comparisons:
        if each.op is front.op and front.matches(each.problem, filters):
            gains[each.device, each.peer].append((each.op.describe(each.problem), each.gain))
    for (device, peer), own in gains.items():
        yield _gain_chart(f"Against {peer} on {device}", own, peer)


def _gain_chart(title: str, gains: list[tuple[str, float]], baseline: str) -> Chart:
    title += f": {geometric_mean(gain for _, gain in gains):.2f}x, the geometric mean of {len(gains):,}"
    if len(gains) > MAX_BARS:
        ranked = sorted(gains, key=lambda pair: -pair[1])
        gains = ranked[: MAX_BARS // 2] + ranked[-MAX_BARS // 2 :]
        title += f" (the {MAX_BARS // 2} highest and lowest are drawn)"
    return Chart(title, gain_chart(tuple(gains), baseline))


def _tried(store: Store, answer: Answer) -> list[Measurement]:
    """The winner's Triton first, and within a version the best first and failures last."""
    winner = answer.winner
    assert winner is not None

    def rank(tried: Measurement) -> tuple[bool, str, bool, float]:
        triton = tried.toolchain.triton
        return triton != winner.toolchain.triton, triton, not tried.ok, tried.latency_us or tried.estimate or math.inf

    return sorted(
        store.measurements(op=winner.op, kind=winner.kind, problem=winner.problem, device=winner.device), key=rank
    )


def _unsolved(store: Store, op: AnyOp, arch: str | None, filters: Filters) -> dict[str, list[Measurement]]:
    """What was tried for each problem that has no winner: every config failed, or its sweep was stopped."""
    tried: dict[str, list[Measurement]] = defaultdict(list)
    for trial in store.without_winner(op=op.name, arch=arch):
        with suppress(InvalidInputError):  # a problem of another release
            problem = op.problem_from_json(trial.problem)
            if front_of(op).matches(problem, filters):
                tried[f"{op.describe(problem)} on {trial.device.label}"].append(trial)
    return tried
