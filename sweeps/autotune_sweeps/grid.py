"""Grids: the form that every reader gives a workload, before overrides and expansion."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps.axes import Axes
from autotune_sweeps.caches import ModelCache


@dataclass(frozen=True)
class Grid:
    """Every combination of its axes' values."""

    axes: Axes
    where: str = ""
    """Its place in its source, such as `line 7`."""
    calls: float | None = None
    """How often each of its problems was called, where that is known."""

    @classmethod
    def point(cls, fields: Json, where: str = "", calls: float | None = None) -> "Grid":
        return cls({name: ({name: value},) for name, value in fields.items()}, where, calls)

    @property
    def size(self) -> int:
        return math.prod(len(values) for values in self.axes.values())

    def without(self, names: set[str]) -> "Grid":
        """The same grid, with the named fields left unset."""
        axes = {}
        for axis, values in self.axes.items():
            rests = [{name: value for name, value in fields.items() if name not in names} for fields in values]
            axes[axis] = tuple({repr(rest): rest for rest in rests}.values())
        return Grid(axes, self.where, self.calls)

    def rows(self) -> Iterator[Json]:
        for combination in itertools.product(*self.axes.values()):
            yield {name: value for fields in combination for name, value in fields.items()}


@dataclass
class Reading:
    """What a reader found, and what the user should know about it."""

    grids: list[Grid]
    notes: list[str] = field(default_factory=list)
    cache: ModelCache | None = None
    """For a model whose layers can be counted."""
    quantized_grids: list[Grid] = field(default_factory=list)
    """Those of its grids that a QuantizedCache serves too, in a model of transformers."""


@contextmanager
def located(where: object) -> Iterator[None]:
    """Puts a file's name or a line's number in front of an error."""
    try:
        yield
    except InvalidInputError as error:
        if not where:
            raise
        raise InvalidInputError(f"{where}: {error}") from error
