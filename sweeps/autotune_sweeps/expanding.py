"""From readings and axis overrides to weighted problems, for any op."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps.axes import Axes
from autotune_sweeps.caches import ModelCache
from autotune_sweeps.grid import Grid, Reading, located
from autotune_sweeps.limits import MAX_PROBLEMS


@dataclass(frozen=True)
class Workload:
    weights: dict[Any, float]
    """Distinct problems in their sources' order, each with its number of calls. Equal where no source counts calls."""
    notes: tuple[str, ...] = ()
    """What the user should be told about the sources."""
    caches: Mapping[str, ModelCache] = field(default_factory=dict)
    """By source, for those that are models."""

    @classmethod
    def of(cls, calls: Mapping[Any, float], readings: Mapping[str, Reading], notes: Iterable[str] = ()) -> "Workload":
        """A problem with no calls gets the median count."""
        typical = statistics.median([count for count in calls.values() if count] or [1.0])
        read = (f"{name}: {note}" for name, reading in readings.items() for note in reading.notes)
        weights = {problem: count or typical for problem, count in calls.items()}
        caches = {name: reading.cache for name, reading in readings.items() if reading.cache}
        return cls(weights, tuple(dict.fromkeys([*read, *notes])), caches)

    @property
    def problems(self) -> list[Any]:
        return list(self.weights)


def replacing_fields(grids: list[Grid], overrides: Axes) -> Iterator[tuple[Grid, Grid]]:
    """Pairs each grid, less the overridden fields, with its overrides."""
    names = {name for values in overrides.values() for name in values[0]}
    return ((grid.without(names), Grid(overrides)) for grid in grids)


def count_calls(
    readings: Mapping[str, Reading],
    overrides: Axes,
    problem_of: Callable[[Json, Json], Any],
    pairs: Callable[[list[Grid], Axes], Iterable[tuple[Grid, Grid]]] = replacing_fields,
) -> dict[Any, float]:
    """`problem_of` takes a grid's row and one combination of the overrides."""
    parts = [(name, *pair) for name, reading in readings.items() for pair in pairs(reading.grids, overrides)]
    size = sum(grid.size * others.size for _, grid, others in parts)
    if size > MAX_PROBLEMS:
        raise InvalidInputError(f"{size:,} problems are past the limit of {MAX_PROBLEMS:,}: give the axes fewer values")
    calls: dict[Any, float] = {}
    for name, grid, others in parts:
        with located(name), located(grid.where):
            for problem in itertools.starmap(problem_of, itertools.product(grid.rows(), others.rows())):
                calls[problem] = calls.get(problem, 0) + (grid.calls or 0)
    return calls
