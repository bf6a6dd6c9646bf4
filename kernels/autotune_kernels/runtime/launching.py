"""What can be done with a plan: run it, compile it with no GPU, or load it. `binding.py` launches it at least cost."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from autotune_kernels.op import Launch, Resources, Scratch, Size
from autotune_kernels.runtime import triton_internals
from autotune_kernels.runtime.targets import Target
from autotune_kernels.runtime.triton_internals import DoesNotFitError

__all__ = ["DoesNotFitError", "compile_plan", "load_plan", "run_plan", "tensors_of"]

_interpreter_lock = threading.RLock()  # the interpreter keeps the running program's state in globals


def run_plan(launches: Sequence[Launch]) -> None:
    """Launches through `kernel[grid]`, on the device of the plan's tensors or in the interpreter."""
    if not launches:
        return
    device = next(tensors_of(launches)).device

    @functools.cache
    def allocate(scratch: Scratch) -> torch.Tensor:
        return torch.empty(scratch.numel, dtype=scratch.dtype, device=device)

    guard: contextlib.AbstractContextManager[Any] = (
        _interpreter_lock if triton_internals.is_interpreting() else torch.cuda.device(device)
    )
    with guard:
        for launch in launches:
            arguments = _with_scratch(launch, allocate)
            triton_internals.settle_hashes(launch.kernel, arguments)
            triton_internals.with_scratch_allocator(launch.kernel[launch.grid], **arguments, **launch.options)


def compile_plan(launches: Sequence[Launch], target: Target) -> Resources:
    """Puts the binaries that these launches want in Triton's disk cache. Needs no GPU, and takes meta tensors.

    A plan that needs more than the target has is no error here. No other thread may launch a Triton kernel meanwhile.
    """
    needs = []
    for launch in launches:
        arguments = _with_scratch(launch, _stand_in)
        compiled = triton_internals.compile_for_target(launch.kernel, arguments, launch.options, target)
        needs.append(triton_internals.resources_of(compiled))
        if needs[-1].shared_memory <= target.shared_memory:
            triton_internals.prebuild_launcher(compiled)
    return Resources(
        shared_memory=max((need.shared_memory for need in needs), default=0),
        registers=max((need.registers for need in needs), default=0),
        spill_bytes=max((need.spill_bytes for need in needs), default=0),
    )


def load_plan(launches: Sequence[Launch], target: Target) -> list[Any]:
    """Compiles what is not cached, and loads it on the current GPU. Takes meta tensors too. Raises DoesNotFitError."""
    binaries = []
    for launch in launches:
        arguments = _with_scratch(launch, _stand_in)
        binaries.append(triton_internals.compile_for_current_device(launch.kernel, arguments, launch.options))
        triton_internals.load(binaries[-1], target)
    return binaries


def tensors_of(launches: Sequence[Launch]) -> Iterator[torch.Tensor]:
    return _tensors_in(tuple(tuple(launch.arguments.values()) for launch in launches))


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for member in value:
            yield from _tensors_in(member)


@functools.cache
def _meta_tensor(dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="meta")


def _stand_in(scratch: Scratch) -> torch.Tensor:
    return _meta_tensor(scratch.dtype)


def _with_scratch(launch: Launch, tensor_for: Callable[[Scratch], torch.Tensor]) -> dict[str, Any]:
    return dict(zip(launch.arguments, _replace_scratch(launch.arguments.values(), tensor_for), strict=True))


def _replace_scratch(members: Iterable[Any], tensor_for: Callable[[Scratch], torch.Tensor]) -> list[Any]:
    replaced = list(members)
    for index, member in enumerate(replaced):
        if type(member) is Scratch:
            replaced[index] = tensor_for(member)
        elif type(member) is Size:
            replaced[index] = member.value
        elif isinstance(member, tuple):
            replaced[index] = tuple.__new__(type(member), _replace_scratch(member, tensor_for))
    return replaced
