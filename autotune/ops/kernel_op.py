"""A user's Triton kernel as an op."""

import functools
import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from autotune.ops.kernel_source import Kernel
from autotune.ops.mistakes import described, place_of
from autotune.ops.undrawn import Undrawn
from autotune_db import canonical
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.op import Check, Config, Json, Launch, Resources
from autotune_kernels.runtime.targets import Target

Arguments: TypeAlias = dict[str, Any]
Problem: TypeAlias = tuple[Any, ...]
"""The value of each field of the key, in order. A tensor's is the name of its dtype."""

LAUNCH_OPTIONS = frozenset({"num_warps", "num_stages", "num_ctas", "maxnreg"})
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10}


@dataclass
class Tensors:
    arguments: Arguments
    restore: Callable[[], object] = lambda: None


@dataclass(eq=False, kw_only=True)
class KernelOp:
    """`autotune.tunable` says what the fields mean."""

    name: str
    """What results are stored under."""
    title: str
    """What messages call it."""
    other_names: Sequence[str] = ()
    kernel: Kernel
    configs: Sequence[Config]
    key: Sequence[str]
    grid: Callable[[Arguments], Sequence[int]]
    inputs: Callable[..., Arguments]
    reference: Callable[[Arguments], torch.Tensor | Sequence[torch.Tensor]]
    output_names: Sequence[str]
    in_place_names: Sequence[str]
    problems: Sequence[Json]
    legal: Callable[[Arguments], bool] | None
    count_flops: Callable[[Arguments], int] | None
    tolerance: float | None

    def __post_init__(self) -> None:
        self._parameters, self._constants = self.kernel.parameters, self.kernel.constants
        self._unspecialized = self.kernel.unspecialized - self._constants
        self._ranks = {canonical(config): rank for rank, config in enumerate(self.configs)}
        self._meta = functools.lru_cache(256)(lambda problem: self.make_inputs(problem, "meta", 0))
        self._source_hash = functools.cache(lambda: self.kernel.source_hash(self.grid))
        self._renamed = functools.cache(lambda name: replace(self, name=name, other_names=()))
        self.defaults = {
            name: each.default for name, each in self._parameters.items() if each.default is not each.empty
        }
        chosen = {name for config in self.configs for name in config} | self.kernel.heuristics.keys()
        self.given = [name for name in self._parameters if name not in chosen]
        """The parameters that a caller passes, in order."""

    def was_named(self, name: str) -> bool:
        """Whether results under this other name may be this kernel's, as when its folder has been renamed."""
        if not self.other_names or name == self.name:  # the user has chosen its name
            return False
        return name in self.other_names or self.kernel.may_have_moved_from(name)

    def aliases(self, stored_ops: Callable[[], Iterable[str]]) -> list["KernelOp"]:
        names = [*self.other_names, *(sorted(stored_ops()) if self.kernel.loose_file else ())]
        return [self._renamed(name) for name in dict.fromkeys(names) if self.was_named(name)]

    @functools.cached_property
    def device_code_hash(self) -> str:
        return self.kernel.device_code_hash()

    def problem_from_json(self, fields: Mapping[str, Any]) -> Problem:
        if wrong := set(fields) ^ set(self.key):
            name = min(wrong)
            what = f"has no field {name!r}" if name in fields else f"needs a value for {name}"
            raise InvalidInputError(f"{self.title} {what}: its fields are {', '.join(self.key)}")
        return tuple(self.field(name, fields[name]) for name in self.key)

    def field(self, name: str, value: Any) -> int | str:
        """As a problem spells it."""
        value = value.dtype if isinstance(value, torch.Tensor) else value
        if isinstance(value, str) and self._is_dtype(name, value):
            value = getattr(torch, value)  # half and float16 are one
        if isinstance(value, torch.dtype) and name not in self._constants:
            return str(value).removeprefix("torch.")
        if isinstance(value, int) or (isinstance(value, str) and name in self._constants):
            return value
        raise InvalidInputError(
            f"{name} of {self.title} must be a whole number, true, false or a dtype such as bfloat16, not {value!r}"
        )

    def _is_dtype(self, name: str, value: Any) -> bool:
        return name not in self._constants and isinstance(vars(torch).get(str(value)), torch.dtype)

    def _is_size(self, name: str, value: Any) -> bool:
        return type(value) is int and name not in self._constants

    def problem_to_json(self, problem: Problem) -> Json:
        return dict(zip(self.key, problem, strict=True))

    def _fields(self, problem: Problem) -> Arguments:
        """As the user's functions get them."""
        fields = self.problem_to_json(problem).items()
        return {name: getattr(torch, value) if self._is_dtype(name, value) else value for name, value in fields}

    def describe(self, problem: Problem) -> str:
        return " ".join([self.title, *(f"{name}={value}" for name, value in self.problem_to_json(problem).items())])

    def kind(self, problem: Problem) -> Json:
        return {name: value for name, value in self.problem_to_json(problem).items() if not self._is_size(name, value)}

    def distance(self, problem: Problem, other: Problem) -> float:
        sizes = (pair for name, *pair in zip(self.key, problem, other, strict=True) if self._is_size(name, pair[0]))
        return sum(abs(math.log2(max(a, 1) / max(b, 1))) for a, b in sizes)

    def carries_over(self, config: Config, tuned: Problem, problem: Problem, target: Target) -> bool:
        return True

    def space(self, problem: Problem, target: Target) -> Sequence[Config]:
        fields = self._fields(problem)
        return [config for config in self.configs if self._allows(fields | config)]

    def is_legal(self, problem: Problem, config: Config, target: Target) -> bool:
        return canonical(config) in self._ranks and self._allows(self._fields(problem) | config)

    def _allows(self, arguments: Arguments) -> bool:
        return self.legal is None or bool(self._ask("legal", self.legal, arguments))

    def _ask(self, argument: str, function: Callable[[Arguments], Any], arguments: Arguments) -> Any:
        """These get less than `grid` does, which is easily overlooked."""
        try:
            return function(arguments)
        except Exception as error:
            raise InvalidInputError(
                f"{place_of(error)}{argument} of {self.title} gets {', '.join(arguments)}, "
                f"and raised {described(error)}"
            ) from error

    def default_configs(self, problem: Problem, target: Target) -> Sequence[Config]:
        return self.space(problem, target)

    def compile_key(self, problem: Problem, config: Config) -> Hashable:
        arguments, options = self._launch_arguments(self._meta(problem).arguments, config)
        hints = (
            value if name in self._constants else _specialization(value)
            for name, value in arguments.items()
            if name not in self._unspecialized
        )
        return canonical(config | options), *hints

    def rough_compile_key(self, problem: Problem, config: Config) -> Hashable:
        """From the key alone, for lookup: `inputs` may be slow, draw random numbers, or refuse an untuned size."""
        return tuple(
            _specialization(value) if self._is_size(name, value) else value
            for name, value in self.problem_to_json(problem).items()
            if name not in self._unspecialized
        )

    def variant(self, config: Config) -> str:
        return self.title

    def source_hash(self, config: Config) -> str:
        return self._source_hash()

    def flops(self, problem: Problem) -> int:
        return int(self._ask("flops", self.count_flops, self._fields(problem))) if self.count_flops else 0

    def bytes_moved(self, problem: Problem) -> int:
        return sum(value.nbytes for value in self._meta(problem).arguments.values() if isinstance(value, torch.Tensor))

    def estimate(self, problem: Problem, config: Config, target: Target, resources: Resources) -> float:
        """With no model of the kernel, all that can be said is: few spills, and then early in the user's list."""
        return 1 + resources.spill_bytes / 64 + self._ranks[canonical(config)] / len(self.configs) / 64

    def ragged_twin(self, problem: Problem) -> Problem:
        """Triton compiles anew for a size that stops being a multiple of 16, so sizes become odd multiples of it."""
        fields = zip(self.key, problem, strict=True)
        return tuple(value + 16 if self._is_size(name, value) and value % 32 == 0 else value for name, value in fields)

    def hides_lengths(self, problem: Problem) -> bool:
        return False

    def make_inputs(self, problem: Problem, device: str, seed: int) -> Tensors:
        fields = self._fields(problem)
        if device != "meta":
            torch.manual_seed(seed)
        try:
            with Undrawn():
                made = self.inputs(torch.device(device), **fields)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise InvalidInputError(
                f"{place_of(error)}the inputs of {self.describe(problem)} cannot be made on the {device} device: "
                f"{described(error)}"
            ) from error
        scalars = {name: value for name, value in fields.items() if not isinstance(value, torch.dtype)}
        if not isinstance(made, Mapping):
            raise InvalidInputError(f"the inputs of {self.title} must be a dict by name, not a {type(made).__name__}")
        arguments = self.complete({**scalars, **made}, f"the inputs of {self.title}")
        for name in (*self.output_names, *self.in_place_names):
            if not isinstance(arguments[name], torch.Tensor | None):
                raise InvalidInputError(f"{self.title} writes {name}, so its inputs must give a tensor or None for it")
        if not _present(arguments, (*self.output_names, *self.in_place_names)):
            raise InvalidInputError(f"{self.describe(problem)} has nothing to check: all that it writes is None")
        return Tensors(arguments)

    def complete(self, arguments: Arguments, origin: str) -> Arguments:
        """In the kernel's order, with its defaults."""
        if unknown := arguments.keys() - set(self.given):
            raise InvalidInputError(f"{origin} must not give {min(unknown)!r}: it takes {', '.join(self.given)}")
        arguments = self.defaults | arguments
        if missing := [name for name in self.given if name not in arguments]:
            raise InvalidInputError(f"{origin} must give {', '.join(missing)}")
        for name in self.given:
            if name not in self._constants and not isinstance(arguments[name], torch.Tensor | int | float | None):
                found = type(arguments[name]).__name__
                raise InvalidInputError(f"{name} of {self.title} must be a tensor, a number or None, not a {found}")
        return {name: arguments[name] for name in self.given}

    def outputs(self, tensors: Tensors) -> Sequence[torch.Tensor]:
        return list(_present(tensors.arguments, self.output_names).values())

    def restore(self, tensors: Tensors) -> None:
        """Puts back what an in-place kernel has changed since `checker`."""
        tensors.restore()

    def checker(self, problem: Problem, tensors: Tensors) -> Callable[[], Check]:
        arguments, names = tensors.arguments, [*self.output_names, *self.in_place_names]
        written = _present(arguments, names)
        originals = {name: tensor.clone() for name, tensor in _present(arguments, self.in_place_names).items()}
        tensors.restore = lambda: [arguments[name].copy_(original) for name, original in originals.items()]
        results = self.reference(arguments | {name: tensor.clone() for name, tensor in written.items()})
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        if len(results) == len(names):  # what stands for an absent tensor may also be left out
            results = [result for name, result in zip(names, results, strict=True) if name in written]
        shapes = [tuple(tensor.shape) for tensor in written.values()]
        if (found := [None if result is None else tuple(result.shape) for result in results]) != shapes:
            raise InvalidInputError(
                f"the reference of {self.title} must return {list(written)}, shaped {shapes}, not {found}"
            )
        checks = [_comparer(*pair, self.tolerance) for pair in zip(written.values(), results, strict=True)]
        return lambda: max((check() for check in checks), key=lambda check: (not check.passed, check.error))

    def plan(self, problem: Problem, config: Config, tensors: Tensors, target: Target) -> list[Launch]:
        arguments, options = self._launch_arguments(tensors.arguments, config)
        grid = self._checked_grid(self.grid(arguments | options))
        options = {name: value for name, value in options.items() if name not in arguments}
        return [Launch(self.kernel.jit, grid, arguments, options)]

    def _checked_grid(self, grid: Any) -> tuple[int, ...]:
        """The launcher would drop a fourth axis, and launch nothing for a negative one, both in silence."""
        sizes = grid if isinstance(grid, Sequence) else ()
        if not 1 <= len(sizes) <= 3 or any(not isinstance(size, numbers.Integral) or size < 0 for size in sizes):
            raise InvalidInputError(f"the grid of {self.title} must be 1 to 3 whole numbers, as (8, 2), not {grid!r}")
        if any(size > limit for size, limit in zip(sizes, _GRID_LIMITS, strict=False)):  # a larger tile may do
            raise UnsupportedError(f"the grid of {self.title} is {tuple(sizes)}, and CUDA allows {_GRID_LIMITS}")
        return tuple(map(int, sizes))

    def _launch_arguments(self, given: Arguments, config: Config) -> tuple[Arguments, Arguments]:
        """The kernel's, and the launch's options, which a heuristic may set too."""
        arguments = self.defaults | given | config
        for name, heuristic in self.kernel.heuristics.items():
            arguments[name] = heuristic(arguments)
        options = {name: value for name, value in arguments.items() if name in LAUNCH_OPTIONS}
        return {name: arguments[name] for name in self._parameters}, options


def _present(arguments: Arguments, names: Iterable[str]) -> dict[str, torch.Tensor]:
    """An optional tensor is None in the problems that do without it."""
    return {name: arguments[name] for name in names if arguments[name] is not None}


def _specialization(value: Any) -> Hashable:
    """What Triton compiles into a binary of an argument that is no constant."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.storage_offset() * value.element_size() % 16 == 0
    if type(value) is int:
        return value == 1, value % 16 == 0, -(2**31) <= value < 2**31
    return type(value).__name__


def _comparer(actual: torch.Tensor, expected: torch.Tensor, tolerance: float | None) -> Callable[[], Check]:
    """The error is the largest difference, over the largest magnitude in the reference."""
    if tolerance is None:
        is_real = actual.is_floating_point()
        tolerance = _TOLERANCES.get(actual.dtype, 2 * torch.finfo(actual.dtype).eps) if is_real else 0.0
    wide = torch.float32 if actual.element_size() < 4 or actual.dtype == torch.float32 else torch.float64
    expected = expected.to(actual.device, wide, copy=True)
    if not expected.numel():
        return lambda: Check(0.0, tolerance)
    scale = float(expected.nan_to_num(0.0, 0.0, 0.0).abs().max()) or 1.0

    def check() -> Check:
        found = actual.to(wide)
        agree = (found == expected) | (found.isnan() & expected.isnan())
        distances = (found - expected).abs().masked_fill_(agree, 0).nan_to_num_(math.inf, math.inf)
        return Check(float(distances.max()) / scale, tolerance)

    return check
