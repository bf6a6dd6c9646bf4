"""A kernel whose author has said how to make its inputs, so that a sweep needs no recording."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from autotune.capture.calls import Call
from autotune.capture.comparing import largest_difference, worst
from autotune.capture.keyed import Problem
from autotune.capture.launcher import LAUNCH_OPTIONS, Launcher
from autotune.capture.op import Configs, KernelOp, by_name, flattened, specialization
from autotune.capture.undrawn import Undrawn
from autotune.ops.mistakes import described, place_of
from autotune_db import canonical
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Check, Config, Json, Launch
from autotune_kernels.runtime.targets import Target

Arguments: TypeAlias = dict[str, Any]

_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10}


@dataclass
class Tensors:
    arguments: Arguments
    restore: Callable[[], object] = lambda: None


@dataclass(eq=False, kw_only=True)
class Declaration:
    """`autotune.tunable` says what the fields mean."""

    grid: Callable[[Arguments], Sequence[int]]
    inputs: Callable[..., Arguments]
    reference: Callable[[Arguments], torch.Tensor | Sequence[torch.Tensor]]
    output_names: Sequence[str]
    in_place_names: Sequence[str]
    problems: Sequence[Json]
    legal: Callable[[Arguments], bool] | None
    count_flops: Callable[[Arguments], int] | None
    tolerance: float | None


class DeclaredOp(KernelOp, Declaration):
    """Its problems are the author's key alone, since `inputs` gets no more. A constant in it must match."""

    def __init__(self, tuner: Any, name: str | None, declaration: Declaration) -> None:
        super().__init__(tuner, name)
        vars(self).update(vars(declaration))
        self.key, self._exact = list(tuner.keys), self.kernel.constants
        self._parameters, self._constants = self.kernel.parameters, self.kernel.constants
        self._unspecialized = self.kernel.unspecialized - self._constants
        self._by_name = by_name(tuner.configs)
        self.configs = [flattened(config) for config in self._by_name.values()]
        self._meta = functools.lru_cache(256)(lambda problem: self.make_inputs(problem, "meta", 0))
        self.defaults = self.kernel.defaults
        self.launcher = Launcher(self.kernel, self.defaults)

    def problem_of(self, given: Arguments) -> Problem:
        return self.problem_from_json({name: (self.defaults | given).get(name) for name in self.key})

    def listed(self, call: Call, problem: Problem) -> Configs:
        fields, pruned = self._fields(problem), super().listed(call, problem)
        return {name: config for name, config in pruned.items() if self._allows(fields | flattened(config))}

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

    def _fields(self, problem: Problem) -> Arguments:
        """As the user's functions get them."""
        fields = self.problem_to_json(problem).items()
        return {name: getattr(torch, value) if self._is_dtype(name, value) else value for name, value in fields}

    def space(self, problem: Problem, target: Target) -> Sequence[Config]:
        fields, configs = self._fields(problem), self.configs
        if self.tuner.early_config_prune or self.tuner.perf_model:
            configs = [*map(flattened, super().listed(self.call_of(self._meta(problem).arguments), problem).values())]
        return [config for config in configs if canonical(config) in self._by_name and self._allows(fields | config)]

    def is_legal(self, problem: Problem, config: Config, target: Target) -> bool:
        return canonical(config) in self._by_name and self._allows(self._fields(problem) | config)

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
        call = Call((), self._meta(problem).arguments)
        arguments = self.launcher.arguments(*self.launcher.rehearsed(call, self._by_name[canonical(config)]))
        options = {name: value for name, value in arguments.items() if name in LAUNCH_OPTIONS}
        hints = (
            arguments[name] if name in self._constants else specialization(arguments[name])
            for name in self._parameters
            if name not in self._unspecialized
        )
        return canonical(config | options), *hints

    def rough_compile_key(self, problem: Problem, config: Config) -> Hashable:
        """From the key alone, for lookup: `inputs` may be slow, draw random numbers, or refuse an untuned size."""
        return tuple(
            specialization(value) if self.is_size(name, value) else value
            for name, value in self.problem_to_json(problem).items()
            if name not in self._unspecialized
        )

    def flops(self, problem: Problem) -> int:
        return int(self._ask("flops", self.count_flops, self._fields(problem))) if self.count_flops else 0

    def bytes_moved(self, problem: Problem) -> int:
        return sum(value.nbytes for value in self._meta(problem).arguments.values() if isinstance(value, torch.Tensor))

    def ragged_twin(self, problem: Problem) -> Problem:
        """Triton compiles anew for a size that stops being a multiple of 16, so sizes become odd multiples of it."""
        fields = zip(self.key, problem, strict=True)
        return tuple(value + 16 if self.is_size(name, value) and value % 32 == 0 else value for name, value in fields)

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
        return lambda: worst(check() for check in checks)

    def plan(self, problem: Problem, config: Config, tensors: Tensors, target: Target) -> list[Launch]:
        return self.planned(Call((), tensors.arguments, self.checked_grid), self._by_name[canonical(config)])


def _present(arguments: Arguments, names: Iterable[str]) -> dict[str, torch.Tensor]:
    """An optional tensor is None in the problems that do without it."""
    return {name: arguments[name] for name in names if arguments[name] is not None}


def _comparer(actual: torch.Tensor, expected: torch.Tensor, tolerance: float | None) -> Callable[[], Check]:
    """The error is the largest difference, over the largest magnitude in the reference."""
    if tolerance is None:
        is_real = actual.is_floating_point()
        tolerance = _TOLERANCES.get(actual.dtype, 2 * torch.finfo(actual.dtype).eps) if is_real else 0.0
    expected = expected.to(actual.device, copy=True)
    scale = (float(expected.double().nan_to_num(0.0, 0.0, 0.0).abs().max()) if expected.numel() else 0.0) or 1.0
    return lambda: Check(largest_difference(actual, expected) / scale, tolerance)
