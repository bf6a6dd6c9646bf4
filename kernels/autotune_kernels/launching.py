"""What can be done with a plan: run it, compile it with no GPU, load it, or bind it for launching at least cost."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import torch

from autotune_kernels import triton_internals
from autotune_kernels.op import Launch, Resources, Scratch
from autotune_kernels.targets import Target
from autotune_kernels.triton_internals import DoesNotFitError

__all__ = ["BoundPlan", "DoesNotFitError", "compile_plan", "load_plan", "run_plan"]

SCRATCH_ALIGNMENT = 256

_interpreter_lock = threading.RLock()  # the interpreter keeps the running program's state in globals
_PLAIN_TYPES = frozenset({int, float, bool, str, type(None)})


def run_plan(launches: Sequence[Launch]) -> None:
    """Launches through `kernel[grid]`, on the device of the plan's tensors or in the interpreter."""
    if not launches:
        return
    device = next(tensor.device for launch in launches for tensor in _tensors_in(tuple(launch.arguments.values())))

    @functools.cache
    def allocate(scratch: Scratch) -> torch.Tensor:
        return torch.empty(scratch.numel, dtype=scratch.dtype, device=device)

    guard: contextlib.AbstractContextManager[Any] = (
        _interpreter_lock if triton_internals.is_interpreting() else torch.cuda.device(device)
    )
    with guard:
        for launch in launches:
            arguments = _with_scratch(launch, allocate)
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


class BoundPlan:
    """A plan, loaded on the current GPU, with everything fixed but the addresses of its tensors.

    It holds no tensor and no call changes it, so threads and streams may share it. The caller sees to it that later
    tensors have the dtypes, shapes, strides and 16-byte alignment of the first ones.

    A call lays out a list of values: the addresses, the stream, the constants, and the scratch's addresses. Each
    tuple argument that holds an address, and at last each launch's arguments, is picked from it by one `itemgetter`.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        tensors: Sequence[torch.Tensor],
        target: Target,
        views: Sequence[tuple[torch.Tensor, torch.Tensor]] = (),
    ) -> None:
        """The launches may name `tensors`, which are distinct objects, and each view in a `(view, its tensor)` pair.

        Raises DoesNotFitError.
        """
        self._binaries = load_plan(launches, target)  # Triton unloads a binary that nothing refers to
        self._current_device = triton_internals.current_device_getter()
        self._raw_stream = triton_internals.raw_stream_getter()
        self._device = self._current_device()

        layout = _Layout(tensors, views)
        self._launches = []
        for launch, binary in zip(launches, self._binaries, strict=True):
            launcher, handles = triton_internals.direct_launcher(binary)
            arguments = triton_internals.in_parameter_order(launch.kernel, launch.arguments)
            grid = (*launch.grid, 1, 1)[:3]
            self._launches.append((launcher, layout.getter((*grid, _STREAM, *handles, *arguments))))
        self._values = layout.values
        self._tuples = layout.tuples
        self._offsets = layout.offsets
        self._scratch_position = layout.scratch_position
        self._scratch_bytes = layout.scratch_bytes
        self._scratch_device = tensors[0].device

    def __call__(self, addresses: Sequence[int]) -> None:
        """Launches on torch's current stream. `addresses` has one entry for each of `tensors`."""
        if self._current_device() != self._device:
            with torch.cuda.device(self._device):
                return self(addresses)
        values = [*addresses, self._raw_stream(self._device), *self._values]
        if self._scratch_bytes:
            # Freed on return, which is safe: torch gives it out again only to later work on this stream.
            scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._scratch_device)
            values[self._scratch_position] = scratch.data_ptr()
        for position, base, offset in self._offsets:
            values[position] = values[base] + offset
        for position, pick in self._tuples:
            values[position] = pick(values)
        for launcher, pick in self._launches:
            launcher(*pick(values))
        return None


_STREAM = object()


class _Layout:
    """Gives each argument of a plan its position in a BoundPlan's list of values."""

    def __init__(self, tensors: Sequence[torch.Tensor], views: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._positions = {id(tensor): position for position, tensor in enumerate(tensors)}
        if len(self._positions) != len(tensors):
            raise ValueError("one tensor stands in two places, which later calls may fill with different ones")
        self._positions[id(_STREAM)] = len(tensors)
        self._first_value = len(tensors) + 1
        self.values: list[Any] = []
        self.offsets: list[tuple[int, int, int]] = []
        self.tuples: list[tuple[int, Callable[[list[Any]], Any]]] = []
        self.scratch_position = self._add(0)
        self.scratch_bytes = 0
        for view, base in views:
            self._place_after(view, self._positions[id(base)], view.data_ptr() - base.data_ptr())

    def getter(self, members: Sequence[Any]) -> Callable[[list[Any]], Any]:
        positions = [self._add(member) if type(member) in _PLAIN_TYPES else self._place(member) for member in members]
        if len(positions) == 1:  # one index would give the member, not a sequence of it
            return itemgetter(slice(positions[0], positions[0] + 1))
        return itemgetter(*positions)

    def _add(self, value: Any) -> int:
        self.values.append(value)
        return self._first_value + len(self.values) - 1

    def _place_after(self, value: object, base: int, offset: int) -> int:
        position = self._positions[id(value)] = self._add(None) if offset else base
        if offset:
            self.offsets.append((position, base, offset))
        return position

    def _place(self, value: Any) -> int:
        if (position := self._positions.get(id(value))) is not None:
            return position
        if isinstance(value, torch.Tensor):
            raise ValueError("a plan must pass the call's own tensors, not views or copies of them")
        if isinstance(value, Scratch):
            position = self._place_after(value, self.scratch_position, self.scratch_bytes)
            self.scratch_bytes += -(-value.numel * value.dtype.itemsize // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
            return position
        if isinstance(value, tuple) and _holds_memory(value):
            pick = self.getter(value)
            self.tuples.append((self._add(None), pick))
            return self.tuples[-1][0]
        return self._add(value)


def _holds_memory(members: tuple[Any, ...]) -> bool:
    for member in members:
        if type(member) not in _PLAIN_TYPES and (
            _holds_memory(member) if isinstance(member, tuple) else isinstance(member, (Scratch, torch.Tensor))
        ):
            return True
    return False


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
        elif isinstance(member, tuple):
            replaced[index] = tuple.__new__(type(member), _replace_scratch(member, tensor_for))
    return replaced
