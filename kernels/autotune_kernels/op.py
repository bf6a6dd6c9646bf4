"""The seam between a kernel and everything that tunes, stores and launches it. Imports neither torch nor Triton."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from autotune_kernels.runtime.targets import Target

if TYPE_CHECKING:
    import torch

Json: TypeAlias = dict[str, Any]
Config: TypeAlias = dict[str, Any]
"""Flat, with int, bool and str values. Configs of different variants have different keys."""

Problem = TypeVar("Problem", bound=Hashable)
Tensors = TypeVar("Tensors")


@dataclass(frozen=True, eq=False)
class Scratch:
    """Stands for uninitialized device memory, new for each run of a plan. Launches share it by sharing the object."""

    numel: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Size:
    """An integer that a bound plan may be given anew for each run, as the index-th of its sizes."""

    value: int
    index: int


@dataclass(frozen=True)
class Launch:
    kernel: Any
    """A `triton.jit` or `gluon.jit` function."""
    grid: tuple[int, ...]
    arguments: Mapping[str, Any]
    """By parameter name: tensors, `Scratch`, `Size`, numbers, None, constants, and named tuples of those."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Triton's launch options, such as `num_warps`."""


@dataclass(frozen=True)
class Resources:
    """What the compiler says that a plan needs: the most of each, over its launches."""

    shared_memory: int
    registers: int
    spill_bytes: int


@dataclass(frozen=True)
class Check:
    """Outputs against the reference. An output that is NaN where the reference is not has an infinite error."""

    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


class Op(Protocol[Problem, Tensors]):
    """Something tunable. Only `make_inputs`, `outputs`, `checker` and `plan` may import torch or Triton."""

    @property
    def name(self) -> str: ...

    def problem_from_json(self, fields: Mapping[str, Any]) -> Problem:
        """Raises InvalidInputError for fields that this release does not know or accept."""

    def problem_to_json(self, problem: Problem) -> Json:
        """The one spelling of a problem, with defaults left out."""

    def describe(self, problem: Problem) -> str:
        """One short line for a table."""

    def kind(self, problem: Problem) -> Json:
        """What a tuned problem must share with this one for its config to be used here."""

    def distance(self, problem: Problem, other: Problem) -> float:
        """How far apart the sizes of two problems of one kind are, in doublings."""

    def carries_over(self, config: Config, tuned: Problem, problem: Problem, target: Target) -> bool:
        """Whether the winner of a problem that is near may serve this one, for which it is legal."""

    def space(self, problem: Problem, target: Target) -> Sequence[Config]:
        """The configs worth searching. Some may turn out not to fit."""

    def is_legal(self, problem: Problem, config: Config, target: Target) -> bool:
        """Whether a config of any origin is safe to plan. True of all of `space` and `default_configs`."""

    def default_configs(self, problem: Problem, target: Target) -> Sequence[Config]:
        """The heuristic's choice, then ever smaller ones. The default is the first that fits."""

    def compile_key(self, problem: Problem, config: Config) -> Hashable:
        """Equal where `make_inputs` and `plan` lead to the same main binary, and so to the same `Resources`."""

    def variant(self, config: Config) -> str:
        """The name of the kernel that a config runs. Configs of one variant differ only in its settings."""

    def source_hash(self, config: Config) -> str:
        """Changes with all code that may decide this config's launches, but not with comments or the Python version."""

    def flops(self, problem: Problem) -> int: ...

    def bytes_moved(self, problem: Problem) -> int: ...

    def estimate(self, problem: Problem, config: Config, target: Target, resources: Resources) -> float:
        """A positive cost, without a unit, that ranks configs when none can be timed."""

    def ragged_twin(self, problem: Problem) -> Problem:
        """A problem with the same compile keys whose lengths are off every tile multiple."""

    def hides_lengths(self, problem: Problem) -> bool:
        """Whether its calls may as well have the lengths of its ragged twin, so that a winner must be fast on both."""

    def make_inputs(self, problem: Problem, device: str, seed: int) -> Tensors:
        """Fresh random inputs, and room for the outputs. On the `meta` device they serve to compile."""

    def outputs(self, tensors: Tensors) -> Sequence[torch.Tensor]:
        """The tensors that a plan must overwrite whole, which the tuner poisons first."""

    def checker(self, problem: Problem, tensors: Tensors) -> Callable[[], Check]:
        """Computes the reference now. The result compares the outputs, as they then stand, with it."""

    def plan(self, problem: Problem, config: Config, tensors: Tensors, target: Target) -> list[Launch]:
        """The launches that solve the problem, in order. Reads no tensor's values, and allocates nothing."""
