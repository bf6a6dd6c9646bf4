"""A Gaussian process over a finite space of configs, in which neighbouring values of a parameter are one step apart."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from autotune_kernels.op import Config

Mask: TypeAlias = NDArray[np.bool_]
Floats: TypeAlias = NDArray[np.float64]

# Losses are logs of a latency over the best.
LOSS_SCALE = 0.25
LOSS_PER_STEP = 0.04
NOISE = 0.02
STEPS_TO_FORGET = 5.0
OPTIMISM = 2.0  # standard deviations


@dataclass(frozen=True)
class Axis:
    values: list[Any]
    is_ordered: bool

    def embed(self, step: int | None) -> list[float]:
        """Coordinates whose squared distances count steps. A config without this parameter is midway between all."""
        if self.is_ordered:
            return [0.5 if step is None else float(step > edge) for edge in range(len(self.values) - 1)]
        return [math.sqrt(0.5) * (step == choice) for choice in range(len(self.values))]


class Geometry:
    def __init__(self, space: Sequence[Config]) -> None:
        self.axes: dict[str, Axis] = {}
        for name in sorted({name for config in space for name in config}):
            values = list(dict.fromkeys(config[name] for config in space if name in config))
            is_ordered = all(isinstance(value, int | float) for value in values)
            self.axes[name] = Axis(sorted(values) if is_ordered else values, is_ordered)
        self.steps = [{name: self.axes[name].values.index(value) for name, value in config.items()} for config in space]
        self._points = np.array([self._embed(steps) for steps in self.steps])
        self._families = [
            frozenset((name, value if isinstance(value, str) else None) for name, value in config.items())
            for config in space
        ]

    def _embed(self, steps: Mapping[str, int]) -> list[float]:
        return [coordinate for name, axis in self.axes.items() for coordinate in axis.embed(steps.get(name))]

    def distances(self, indices: Sequence[int]) -> Floats:
        """From every config, in rows, to each of these."""
        squares = (self._points**2).sum(axis=1)
        return np.asarray(squares[:, None] + squares[indices] - 2 * self._points @ self._points[indices].T)

    def distances_to(self, steps: Mapping[str, int]) -> Floats:
        """Over the parameters that each config has."""
        return np.array([sum(self._gap(name, step, steps[name]) for name, step in own.items()) for own in self.steps])

    def _gap(self, name: str, step: int, other: int) -> float:
        return abs(step - other) if self.axes[name].is_ordered else float(step != other)

    def counterparts(self, start: int) -> list[int]:
        """`start`, and in each other variant the config most like it, and otherwise most central."""
        families = np.unique([hash(family) for family in self._families], return_inverse=True)[1]
        found = {families[start]: start}
        from_start = self.distances([start])[:, 0]
        for family in dict.fromkeys(families):
            members = np.flatnonzero(families == family)
            from_centre = ((self._points[members] - self._points[members].mean(axis=0)) ** 2).sum(axis=1)
            found.setdefault(family, int(members[(from_start[members] + 0.5 * from_centre).argmin()]))
        return list(found.values())


class Surrogate:
    def __init__(self, geometry: Geometry, seed: int) -> None:
        self._geometry = geometry
        self._tie_breaks = 1e-3 * np.random.default_rng(seed).random(len(geometry.steps))

    def most_promising(
        self, losses: Mapping[int, float], pending: Collection[int], starts: Sequence[int], allowed: Mask
    ) -> int:
        """The lowest plausible loss. A config is at first believed to be worse the further it is from a start."""
        told, seen = list(losses), [*losses, *pending]
        mean = LOSS_PER_STEP * self._geometry.distances(starts).min(axis=1)
        covariance = LOSS_SCALE**2 * np.exp(-self._geometry.distances(seen) / STEPS_TO_FORGET)
        among_seen = covariance[seen] + NOISE**2 * np.eye(len(seen))
        if count := len(told):
            residuals = np.array([losses[index] for index in told]) - mean[told]
            level = residuals.mean()
            mean = mean + level + covariance[:, :count] @ np.linalg.solve(among_seen[:count, :count], residuals - level)
        # What is being tried counts as known, which spreads a batch out.
        variance = LOSS_SCALE**2 - (covariance * np.linalg.solve(among_seen, covariance.T).T).sum(axis=1)
        bound = mean - OPTIMISM * np.sqrt(variance.clip(min=0)) + self._tie_breaks
        return int(np.where(allowed, bound, np.inf).argmin())
