"""What runs in the measuring worker: inputs, checks and timings. Only `CudaBench` knows of CUDA."""

import copy
import functools
import gc
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autotune.ops import AnyOp, load_op
from autotune.ops.plans import can_be_bound, run
from autotune.tuning.backend import Outcome, Status
from autotune.tuning.timing import Call, Clock, CudaClock, rotation_size, time_briefly, time_together
from autotune_kernels.op import Check, Config, Launch
from autotune_kernels.runtime import triton_internals
from autotune_kernels.runtime.binding import bind_alike
from autotune_kernels.runtime.launching import DoesNotFitError, load_plan
from autotune_kernels.runtime.targets import Target

GIB = 2**30
ROTATION_BYTES = 3 * GIB
KEPT_BYTES = 2 * GIB
KEPT_PROBLEMS = 16
VETTING_RUNS = 20  # on the problem and on its ragged twin, so a fault in one launch of five escapes once in 7,500


@dataclass
class _Inputs:
    rotation: list[Any]
    """Sets of tensors to time on. Checks use the first."""
    check: Callable[[], Check]
    held_bytes: int
    is_rotating: bool = False


class Bench:
    """Keeps the inputs of the latest few problems, since a sweep comes back to each several times."""

    def __init__(self, op_reference: str, target: Target, device: str, clock: Clock, l2_bytes: int) -> None:
        self._op = load_op(op_reference)
        self._target = target
        self._device = device
        self._clock = clock
        self._l2_bytes = l2_bytes
        self._kept: dict[Hashable, _Inputs] = {}
        self._kept_bytes = min(KEPT_BYTES, self.free_bytes() // 4)

    def free_bytes(self) -> int:
        raise NotImplementedError

    def peak_bytes(self) -> int:
        raise NotImplementedError

    def load_binaries(self, launches: Sequence[Launch]) -> None:
        """Raises DoesNotFitError."""

    def calls_for(self, plans: Sequence[Sequence[Launch]]) -> list[Call]:
        return [functools.partial(run, plan, self._target) for plan in plans]

    def prepare(self, problem: Hashable) -> str:
        """Makes the inputs and the reference. Returns what is in the way, if memory is."""
        if problem in self._kept:
            self._kept[problem] = self._kept.pop(problem)
            return ""
        while len(self._kept) >= KEPT_PROBLEMS or self._held_bytes() > self._kept_bytes:
            del self._kept[next(iter(self._kept))]
        if self._try_to_make(problem):
            return ""
        self._kept.clear()
        gc.collect()
        if self._try_to_make(problem):
            return ""
        needed, free = bytes_in(self._op.make_inputs(problem, "meta", 0)), self.free_bytes()
        return f"its tensors take {needed / GIB:.1f} GiB and its reference more, with {free / GIB:.1f} GiB free"

    def screen(self, problem: Hashable, config: Config, best_us: float) -> Outcome:
        checked = self._check(problem, config, runs=1)
        if not checked.ok:
            return checked
        return Outcome(timing=time_briefly(self._calls(problem, config), self._clock, best_us), error=checked.error)

    def vet(self, problem: Hashable, config: Config) -> Outcome:
        return self._check(problem, config, VETTING_RUNS)

    def race(self, problem: Hashable, configs: Sequence[Config]) -> list[Outcome]:
        timings = time_together([self._calls(problem, config) for config in configs], self._clock)
        return [Outcome(timing=timing) for timing in timings]

    def _held_bytes(self) -> int:
        return sum(inputs.held_bytes for inputs in self._kept.values())

    def _try_to_make(self, problem: Hashable) -> bool:
        try:
            tensors = self._op.make_inputs(problem, self._device, 0)
            self._kept[problem] = _Inputs([tensors], self._op.checker(problem, tensors), bytes_in(tensors))
        except torch.OutOfMemoryError:
            return False
        return True

    def _check(self, problem: Hashable, config: Config, runs: int) -> Outcome:
        inputs = self._kept[problem]
        tensors = inputs.rotation[0]
        launches = self._op.plan(problem, config, tensors, self._target)
        try:
            self.load_binaries(launches)
        except DoesNotFitError as error:
            return Outcome(Status.DOES_NOT_FIT, str(error))
        worst = 0.0
        for number in range(runs):
            reset_outputs(self._op, tensors, number)
            run(launches, self._target)
            check = inputs.check()
            if not check.passed:
                del self._kept[problem]  # it may have written over its inputs too
                message = f"error {check.error:.3g} against a tolerance of {check.tolerance:.3g}"
                return Outcome(
                    Status.WRONG, message + (f", in launch {number + 1}" if number else ""), error=check.error
                )
            worst = max(worst, check.error)
        return Outcome(error=worst)

    def _calls(self, problem: Hashable, config: Config) -> list[Call]:
        inputs = self._kept[problem]
        if not inputs.is_rotating:
            inputs.is_rotating = True
            spare = min(ROTATION_BYTES, self.free_bytes() // 2)
            inputs.rotation = rotation_of(self._op, problem, inputs.rotation[0], self._l2_bytes, spare)
            inputs.held_bytes = bytes_in([tensor for each in inputs.rotation for tensor in tensors_in(each)])
        return self.calls_for([self._op.plan(problem, config, tensors, self._target) for tensors in inputs.rotation])


class CudaBench(Bench):
    def __init__(self, op_reference: str, target: Target, index: int) -> None:
        torch.cuda.set_device(index)
        torch.set_grad_enabled(False)
        # Now, while the first candidates compile, and not at the first launch.
        triton_internals.start_driver()
        triton_internals.hash_installation()
        l2_bytes = torch.cuda.get_device_properties(index).L2_cache_size
        super().__init__(op_reference, target, f"cuda:{index}", CudaClock(), l2_bytes)

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_reserved()

    def load_binaries(self, launches: Sequence[Launch]) -> None:
        load_plan(launches, self._target)

    def calls_for(self, plans: Sequence[Sequence[Launch]]) -> list[Call]:
        """Through `kernel[grid]`, capturing a small problem's many sets of inputs takes longer than timing them."""
        return [*bind_alike(plans, self._target)] if can_be_bound(plans[0]) else super().calls_for(plans)


def rotation_of(op: AnyOp, problem: Hashable, first: Any, l2_bytes: int, spare_bytes: int) -> list[Any]:
    """Sets of inputs to time on, beginning with `first`: copies of it, unless the op has sets of its own."""
    if own := getattr(op, "rotation", None):
        return list(own(first))
    size = rotation_size(op.bytes_moved(problem), bytes_in(first), l2_bytes, spare_bytes)
    return [first, *(copy.deepcopy(first) for _ in range(size - 1))]


def reset_outputs(op: AnyOp, tensors: Any, run: int = 0) -> None:
    """Before a launch that is to be checked."""
    for output in op.outputs(tensors):
        output.fill_(_poison(output.dtype, run))
    if restore := getattr(op, "restore", None):  # what an in-place kernel has changed
        restore(tensors)


def _poison(dtype: torch.dtype, run: int) -> float:
    """Integers have no NaN, so they get each extreme in turn."""
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    if dtype == torch.bool:
        return run % 2
    return torch.iinfo(dtype).max if run % 2 else torch.iinfo(dtype).min


def bytes_in(tensors: Any) -> int:
    storages = [tensor.untyped_storage() for tensor in tensors_in(tensors)]
    return sum({id(storage): storage.nbytes() for storage in storages}.values())


def tensors_in(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth:
        if isinstance(value, Mapping):
            value = list(value.values())
        elif not isinstance(value, list | tuple):
            names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
            value = [getattr(value, name, None) for name in names]
        for member in value:
            yield from tensors_in(member, depth - 1)
