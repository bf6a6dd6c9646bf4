"""Gathers what the page shows. The template escapes all of it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import geometric_mean

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from autotune.devices import Gpu
from autotune.lookup import SOURCES
from autotune.lookup.answers import Answer, Filters, describe_config, in_order, matches, target_of
from autotune.lookup.catalog import shelves_in
from autotune.lookup.listing import stored_answers
from autotune.lookup.tiers import Request
from autotune.ops import ATTENTION_OP, AnyOp, load_op
from autotune.report.charts import gain_chart, latency_chart
from autotune.report.peers import Comparison
from autotune.tables import PRESETS
from autotune_db import Device, Measurement, Store
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import load_workload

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
_templates.filters["config"] = describe_config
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


def is_page(start: bytes) -> bool:
    """Whether a file begins as a report does."""
    return bool(re.match(rb"<!doctype html>.*default-src 'none'.*<title>autotune: ", start, re.DOTALL))


def render_page(
    store: Store,
    op: AnyOp,
    *,
    arch: str | None,
    filters: Filters,
    messages: bool,
    comparisons: Sequence[Comparison] = (),
) -> str:
    """`messages` shows why configs failed, in words that name files on the machine that tuned."""
    answers = in_order(stored_answers(store, op, filters, arch=arch))
    by_device: dict[Device, list[Answer]] = defaultdict(list)
    for answer in answers:
        by_device[answer.device].append(answer)
    curves, unsolved = _curves(answers), _unsolved(store, op, arch, filters)
    return _templates.get_template("page.html.jinja").render(
        op=op,
        messages=messages,
        winner_count=len(answers),
        devices=[(device, len(own), sum(a.choice.stale for a in own)) for device, own in by_device.items()],
        sources=SOURCES,
        coverage=[row for device in by_device for row in _coverage(store, op, device)]
        if _is_attention(answers)
        else [],
        holdings=[holding for holding in store.holdings() if arch in (None, holding.device.arch)],
        curve_count=len(curves),
        latency_charts=[_latency_chart(title, points) for title, points in list(curves.items())[:MAX_CHARTS]],
        gain_charts=list(_gains_over_default(by_device)),
        has_comparisons=bool(comparisons),
        peer_charts=list(_gains_over_peers(comparisons, filters)),
        searches=[(answer, _tried(store, answer)) for answer in answers[:MAX_WINNERS]],
        unsolved_count=len(unsolved),
        unsolved=list(unsolved.items())[:MAX_WINNERS],
    )


def _is_attention(answers: Sequence[Answer]) -> bool:
    return any(isinstance(answer.problem, AttentionProblem) for answer in answers)


def _coverage(store: Store, op: AnyOp, device: Device) -> Iterator[Coverage]:
    target = target_of(device)
    assert target is not None  # or it would have no legal winner
    gpu = Gpu(device, target)
    shelves = shelves_in(store, gpu, op=op.name)
    for preset in PRESETS:
        firsts = [next(Request(op, each, gpu, shelves).choices()) for each in load_workload([preset]).problems]
        yield Coverage(device, preset, Counter(c.source for c in firsts), sum(c.stale for c in firsts))


def _curves(answers: Sequence[Answer]) -> dict[str, dict[str, list[tuple[int, float]]]]:
    """Latencies by shape, and within a shape by KV format. The shapes with the most points come first."""
    curves: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for answer in answers:
        problem, latency_us = answer.problem, answer.choice.latency_us
        if isinstance(problem, AttentionProblem) and latency_us is not None:
            formats = "/".join(dict.fromkeys((problem.k_quant, problem.v_quant)))
            words = problem.replace(k_quant=None, v_quant=None).describe().split()
            shape = " ".join(word for word in words if word != f"s{problem.seqlen}")
            curves[f"{shape} on {answer.device.label}"][formats].append((problem.seqlen, latency_us))
    return dict(sorted(curves.items(), key=lambda curve: -sum(map(len, curve[1].values()))))


def _latency_chart(title: str, points: dict[str, list[tuple[int, float]]]) -> Chart:
    return Chart(title, latency_chart(tuple((name, tuple(sorted(points[name]))) for name in sorted(points))))


def _gains_over_default(by_device: dict[Device, list[Answer]]) -> Iterator[Chart]:
    for device, answers in by_device.items():
        gains = [(a.op.describe(a.problem), a.winner.gain) for a in answers if a.winner and a.winner.gain]
        if gains:
            yield _gain_chart(device.label, gains, "the default config")


def _gains_over_peers(comparisons: Sequence[Comparison], filters: Filters) -> Iterator[Chart]:
    gains: dict[tuple[str, str], list[tuple[str, float]]] = defaultdict(list)
    for each in comparisons:
        if matches(load_op(ATTENTION_OP), each.problem, filters):
            gains[each.device, each.peer].append((each.problem.describe(), each.gain))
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
            if matches(op, problem, filters):
                tried[f"{op.describe(problem)} on {trial.device.label}"].append(trial)
    return tried
