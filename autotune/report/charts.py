"""Charts as inline SVG. Each is cached by its data, so that a served page redraws only what has changed."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter


class Series(NamedTuple):
    name: str
    style: int
    points: tuple[tuple[int, float], ...]
    """The latency at each size."""


_STYLE: Any = {
    "svg.fonttype": "none",  # text stays text: it can be searched for, and is escaped
    "svg.hashsalt": "autotune",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
}
_MAX_TICKS = 8
_COLORS, _LINES = 10, ("o-", "s--", "^:")
_FASTER, _SLOWER = "#2a7f62", "#c8553d"
_style_lock = threading.Lock()  # Matplotlib's style is global


@lru_cache(maxsize=256)
def latency_chart(series: tuple[Series, ...], x_axis: str, legend: str) -> Markup:
    with _axes(3.5, 2.5) as axes:
        for name, style, points in series:
            form = _LINES[style // _COLORS % len(_LINES)]
            axes.plot(*zip(*points, strict=True), form, color=f"C{style % _COLORS}", label=name, markersize=4)
        sizes = sorted({size for line in series for size, _ in line.points})
        axes.set_xscale("log", base=2)
        if len(sizes) <= _MAX_TICKS:
            axes.set_xticks(sizes)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda n, _: f"{n / 1024:g}k" if n % 1024 == 0 else f"{n:g}"))
        axes.set_yscale("log")
        latencies = [latency for line in series for _, latency in line.points]
        axes.set_ylim(min(latencies) / 1.7, max(latencies) * 1.7)
        span = max(latencies) / min(latencies)
        steps = (1,) if span > 100 else (1, 2, 5) if span > 3 else (1, 1.5, 2, 3, 5, 7)  # a scale needs two labels
        axes.yaxis.set_major_locator(LogLocator(subs=steps))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda latency, _: f"{latency:,g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set(xlabel=x_axis, ylabel="µs")
        axes.grid()
        if legend:
            axes.legend(title=legend, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        return _svg(axes)


@lru_cache(maxsize=64)
def gain_chart(gains: tuple[tuple[str, float], ...], baseline: str) -> Markup:
    """A bar for each label, from 1: to the right where the tuned kernel is faster."""
    labels, ratios = zip(*gains, strict=True)
    with _axes(6.0, 0.3 + 0.22 * len(gains)) as axes:
        colors = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios]
        bars = axes.barh(range(len(gains)), [ratio - 1 for ratio in ratios], left=1, color=colors)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3)
        axes.set_yticks(range(len(gains)), labels)
        axes.axvline(1, color="black", linewidth=0.8)
        margin = 0.12 * max(max(*ratios, 1) - min(*ratios, 1), 0.1)
        axes.set(xlim=(min(*ratios, 1) - margin, max(*ratios, 1) + margin), ylim=(len(gains) - 0.4, -0.6))
        axes.set_xlabel(f"times as fast as {baseline}")
        axes.grid(axis="x")
        return _svg(axes)


@contextmanager
def _axes(width: float, height: float) -> Iterator[Axes]:
    with _style_lock, matplotlib.rc_context(_STYLE):
        yield Figure(figsize=(width, height)).subplots()


def _svg(axes: Axes) -> Markup:
    document = io.StringIO()
    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    figure.savefig(
        document, format="svg", bbox_inches="tight", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    text = document.getvalue()
    return Markup(text[text.index("<svg") :])
