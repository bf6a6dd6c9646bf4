"""A tuner's kernel as an op: its name, its problems and its configs."""

import copy
import functools
import itertools
import numbers
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import torch
import triton

from autotune.capture import triton_internals
from autotune.capture.calls import Call, is_descriptor
from autotune.capture.dependencies import label_of
from autotune.capture.kernel_source import Kernel
from autotune.capture.keyed import DTYPES, KeyedOp, Problem
from autotune.capture.launcher import Launcher
from autotune.ops.plans import OwnLaunch
from autotune_db import canonical
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.op import Config, Launch, Resources
from autotune_kernels.runtime.targets import Target

Configs = dict[str, Any]
"""`triton.Config`s, by the canonical form of what the database holds of each."""

_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_WARPS = (1, 2, 4, 8, 16)
_STAGES = (1, 2, 3, 4, 5)


class KernelOp(KeyedOp):
    """It serves launches. A sweep needs inputs too, which its subclasses have from a recording or from the author."""

    grid: Any = None

    def __init__(self, tuner: Any, name: str | None = None) -> None:
        self.tuner, self.kernel = tuner, Kernel.of(tuner.fn)
        name, *self.other_names = [name] if name else self.kernel.names
        key = [each for each in dict.fromkeys(tuner.keys or ()) if each in self.kernel.parameters]
        super().__init__(name, self.kernel.function.__name__ if self.other_names else name, [*key, DTYPES])
        self.launcher = Launcher(self.kernel)
        chosen = {name for config in tuner.configs for name in config.all_kwargs()} | self.kernel.heuristics.keys()
        self.given = [name for name in self.kernel.parameters if name not in chosen]
        """The parameters that a caller passes, in order."""
        self._source_hash = functools.cache(lambda: self.kernel.source_hash(self.grid))

    def was_named(self, name: str) -> bool:
        """Whether results under this other name may be this kernel's, as when its folder has been renamed."""
        if not self.other_names or name == self.name:  # the user has chosen its name
            return False
        return name in self.other_names or self.kernel.may_have_moved_from(name)

    def aliases(self, stored_ops: Any) -> list[Self]:
        names = [*self.other_names, *(sorted(stored_ops()) if self.kernel.loose_file else ())]
        return [self._renamed(name) for name in dict.fromkeys(names) if self.was_named(name)]

    def _renamed(self, name: str) -> Self:
        alias = copy.copy(self)
        alias.name, alias.other_names = name, []
        return alias

    @functools.cached_property
    def device_code_hash(self) -> str:
        return self.kernel.device_code_hash()

    def source_hash(self, config: Config) -> str:
        return self._source_hash()

    def problem_of(self, given: dict[str, Any]) -> Problem:
        """Triton's key: the values that the author names, and the dtype of every tensor."""
        leaves = Call(tuple(map(given.get, self.launcher.names)), {}).leaves()
        dtypes = (_spelled(leaf.dtype) for leaf in leaves if hasattr(leaf, "dtype"))
        runs = ((dtype, len(list(run))) for dtype, run in itertools.groupby(dtypes))
        spelled = "/".join(f"{count}x{dtype}" if count > 1 else str(dtype) for dtype, count in runs)
        return (*(_spelled(given.get(name)) for name in self.key[:-1]), spelled or "none")

    def constants_of(self, call: Call) -> str:
        given = call.named(self.launcher.names)
        return repr([_spelled(given.get(name)) for name in sorted(self.kernel.constants)])

    def listed(self, call: Call, problem: Problem) -> Configs:
        """The author's configs for a call, in order. Triton prunes nothing where there is only one."""
        tuner = self.tuner
        return by_name(triton_internals.pruned(tuner, *call) if tuner.configs[1:] else tuner.configs)

    def unlisted(self, call: Call, listed: Configs) -> Configs:
        """The listed ones with other warps and stages, as far as the author's pruning allows."""
        decided = {*self.launcher.names, *self.kernel.heuristics, *call.kwargs}
        varied = []
        for config, warps, stages in itertools.product(listed.values(), _WARPS, _STAGES):
            varied.append(other := copy.copy(config))
            for name, value in (("num_warps", warps), ("num_stages", stages)):
                if name not in decided and name not in config.kwargs:
                    setattr(other, name, value)
        everything = list(by_name([*listed.values(), *varied]).values())
        allowed = by_name(triton_internals.pruned(self.tuner, *call, everything))
        # One that the author lists and prunes, as by a performance model, stays out.
        known = listed | by_name(self.tuner.configs)
        return {name: config for name, config in allowed.items() if name not in known}

    def complete(self, arguments: dict[str, Any], origin: str) -> dict[str, Any]:
        """What a caller passes, in the kernel's order and with its defaults."""
        if unknown := arguments.keys() - set(self.given):
            raise InvalidInputError(f"{origin} must not give {min(unknown)!r}: it takes {', '.join(self.given)}")
        arguments = self.kernel.defaults | arguments
        if missing := [name for name in self.given if name not in arguments]:
            raise InvalidInputError(f"{origin} must give {', '.join(missing)}")
        for name in set(self.given) - self.kernel.constants:
            value = arguments[name]
            if not (
                isinstance(value, int | float | tuple | None) or hasattr(value, "data_ptr") or is_descriptor(value)
            ):
                kinds = "a tensor, a number, a tuple, a descriptor or None"
                raise InvalidInputError(f"{name} of {self.title} must be {kinds}, not a {type(value).__name__}")
        return {name: arguments[name] for name in self.given}

    def call_of(self, arguments: dict[str, Any]) -> Call:
        """With the author's grid, and by position as far as can be, which is how `prune_configs_by` expects them."""
        leading = list(itertools.takewhile(arguments.__contains__, self.launcher.names))
        rest = {name: value for name, value in arguments.items() if name not in leading}
        return Call(tuple(arguments[name] for name in leading), rest, self.checked_grid)

    def checked_grid(self, arguments: dict[str, Any]) -> tuple[int, ...]:
        """The launcher would drop a fourth axis, and launch nothing for a negative one, both in silence."""
        sizes = grid if isinstance(grid := self.grid(arguments), Sequence) else ()
        if not 1 <= len(sizes) <= 3 or any(not isinstance(size, numbers.Integral) or size < 0 for size in sizes):
            raise InvalidInputError(f"the grid of {self.title} must be 1 to 3 whole numbers, as (8, 2), not {grid!r}")
        if any(size > limit for size, limit in zip(sizes, _GRID_LIMITS, strict=False)):  # a larger tile may do
            raise UnsupportedError(f"the grid of {self.title} is {tuple(sizes)}, and CUDA allows {_GRID_LIMITS}")
        return tuple(map(int, sizes))

    def planned(self, call: Call, config: triton.Config) -> list[Launch]:
        rehearsed, kwargs = self.launcher.rehearsed(call, config)
        arguments = self.launcher.arguments(rehearsed, kwargs)
        grid = call.grid(arguments) if callable(call.grid) else call.grid
        own = {name: arguments.pop(name) for name in self.launcher.names}
        resets = self.tuner.reset_to_zero or self.tuner.user_defined_pre_hook
        if not (resets or config.pre_hook) and len(call.tensors()) == sum(map(torch.is_tensor, own.values())):
            return [Launch(self.kernel.jit, grid, own, arguments)]

        def run(target: Target) -> None:
            self.tuner.pre_hook(call.named(self.launcher.names) | config.all_kwargs(), reset_only=True)
            self.launcher.launch(call, config, target)

        return [OwnLaunch(self.kernel.jit, grid, own, arguments, run=run)]

    def estimate(self, problem: Problem, config: Config, target: Target, resources: Resources) -> float:
        """With no model of the kernel, all that can be said is: few spills, and then early in the author's list."""
        listed = self.default_configs(problem, target)
        rank = listed.index(config) if config in listed else len(listed)
        return 1 + resources.spill_bytes / 64 + rank / max(len(listed), 1) / 64

    def hides_lengths(self, problem: Problem) -> bool:
        return False


def flattened(config: triton.Config) -> Config:
    """As the database holds it."""
    settings = config.all_kwargs().items()
    return {name: _spelled(value) for name, value in settings if name != "num_ctas" or config.num_ctas != 1}


def by_name(configs: Iterable[triton.Config]) -> Configs:
    named: Configs = {}
    for config in configs:
        named.setdefault(canonical(flattened(config)), config)
    return named


def specialization(value: Any) -> Hashable:
    """What Triton compiles into a binary of an argument that is no constant."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.storage_offset() * value.element_size() % 16 == 0
    if type(value) is int:
        return value == 1, value % 16 == 0, -(2**31) <= value < 2**31
    return type(value).__name__


def _spelled(value: Any) -> int | str:
    if isinstance(value, triton.language.constexpr):
        return _spelled(value.value)
    if isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if hasattr(value, "data_ptr") or isinstance(value, torch.dtype):
        return str(getattr(value, "dtype", value)).removeprefix("torch.")
    if isinstance(value, Sequence):
        return f"({' '.join(str(_spelled(each)) for each in value)})"
    return str(value) if isinstance(value, triton.language.dtype) or hasattr(value, "_name_") else label_of(value)
