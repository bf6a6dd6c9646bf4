"""Binding a plan: fixing everything but its tensors' addresses, so that launching it costs the host least.

Triton's launcher converts each of a kernel's hundred arguments at every launch. A bound plan writes only the few that
change, once for all its launches, and calls the driver.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autotune_kernels.arithmetic import ceil_div
from autotune_kernels.op import Launch, Scratch, Size
from autotune_kernels.runtime import torch_internals, triton_internals
from autotune_kernels.runtime.driver import PARAMETER_TYPES, DriverLaunch, Frame, Variable
from autotune_kernels.runtime.launching import load_plan, tensors_of
from autotune_kernels.runtime.targets import Target

BoundPlan = Callable[..., None]
Views = Sequence[tuple[torch.Tensor, torch.Tensor]]

_SCRATCH_ALIGNMENT = 256


def bind_plan(
    launches: Sequence[Launch], tensors: Sequence[torch.Tensor], target: Target, views: Views = ()
) -> BoundPlan:
    """Loads a plan on the current GPU. The result takes each tensor's address, and launches on torch's current stream.

    The launches may name `tensors`, which are distinct objects, and the view in each `(view, its tensor)` pair. The
    result holds no tensor, and threads and streams may share it. The caller sees to it that later tensors have the
    dtypes, shapes, strides and 16-byte alignment of these. A second argument gives other values to the plan's `Size`s,
    which Triton must specialize alike. Raises DoesNotFitError.
    """
    return _Bound(launches, _Variables(tensors, views), target, tensors[0].device).run


def bind_alike(plans: Sequence[Sequence[Launch]], target: Target) -> list[Callable[[], None]]:
    """A call for each of these plans, which differ in their tensors' addresses alone. The caller keeps the tensors."""
    tensors = [list({id(tensor): tensor for tensor in tensors_of(plan)}.values()) for plan in plans]
    bound = bind_plan(plans[0], tensors[0], target)
    return [functools.partial(bound, [tensor.data_ptr() for tensor in own]) for own in tensors]


class _Bound:
    def __init__(
        self, launches: Sequence[Launch], variables: "_Variables", target: Target, device: torch.device
    ) -> None:
        self._direct, self._through_triton, self._idle_frames = [], [], list[Frame]()
        for launch, binary in zip(launches, load_plan(launches, target), strict=True):
            grid = (*launch.grid, 1, 1)[:3]
            arguments = variables.standing_for(
                tuple(triton_internals.in_parameter_order(launch.kernel, launch.arguments))
            )
            self._direct.append(_for_the_driver(binary, grid, arguments, variables))
            # This also holds the binary, which Triton unloads once nothing does.
            self._through_triton.append(functools.partial(_through_triton, binary, grid, arguments))
        self._terms, self._sizes = variables.terms, variables.sizes
        self._backwards = slice(len(self._sizes) - 1, None, -1) if self._sizes else slice(0)
        self._current_device = torch_internals.current_device_getter()
        self._device, self._raw_stream = self._current_device(), torch_internals.raw_stream_getter()
        self._scratch_shape, self._allocate = (variables.scratch_bytes,), torch_internals.allocator(device)

    def run(self, addresses: Sequence[int], sizes: Sequence[int] | None = None) -> None:
        if self._current_device() != self._device:
            with torch.cuda.device(self._device):
                return self.run(addresses, sizes)
        # Scratch is freed on return, which is safe: torch gives it out again only to later work on the same stream.
        scratch = self._allocate(self._scratch_shape, (1,), torch.uint8) if self._scratch_shape[0] else None
        sources = (*addresses, 0 if scratch is None else scratch.data_ptr())
        derived = [sources[source] + offset for source, offset in self._terms]
        values = (*addresses, *derived, *(sizes or self._sizes)[self._backwards])
        stream = self._raw_stream(self._device)
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = Frame(self._direct, len(values))
        frame.fill(*values)
        for number, call in enumerate(frame.calls):
            if call is not None:
                call[0].stream = stream
                if not call[1]():
                    continue
            # After a refusal too: Triton gives a new thread its context, and raises the driver's other errors.
            self._through_triton[number](values, stream)
        self._idle_frames.append(frame)


class _Variables:
    """What changes between runs: the tensors' addresses, offsets from those and from the scratch's, and the sizes.

    They have their places in that order. The sizes count from the end, since only then is it known how many there are.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], views: Views) -> None:
        self.terms: list[tuple[int, int]] = []
        self.sizes: list[int] = []
        self.scratch_bytes = 0
        self._tensors = len(tensors)
        self._known = {id(tensor): Variable(number) for number, tensor in enumerate(tensors)}
        if len(self._known) != len(tensors):
            raise ValueError("one tensor stands in two places, which later calls may fill with different ones")
        for view, base in views:
            source, offset = self._known[id(base)].place, view.data_ptr() - base.data_ptr()
            self._known[id(view)] = self._derived(source, offset) if offset else Variable(source)

    def scratch(self, size: int) -> Variable:
        variable = self._derived(self._tensors, self.scratch_bytes)
        self.scratch_bytes += ceil_div(size, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return variable

    def standing_for(self, value: Any) -> Any:
        """An argument, with a `Variable` for each part of it that changes."""
        if (known := self._known.get(id(value))) is not None:
            return known
        if isinstance(value, tuple):
            return tuple(map(self.standing_for, value))
        if type(value) is Scratch:
            self._known[id(value)] = self.scratch(value.numel * value.dtype.itemsize)
        elif type(value) is Size:
            self.sizes += [0] * (value.index + 1 - len(self.sizes))
            self.sizes[value.index] = value.value
            self._known[id(value)] = Variable(-1 - value.index)
        elif isinstance(value, torch.Tensor):
            raise ValueError("a plan must pass the call's own tensors, not views or copies of them")
        return self._known.get(id(value), value)

    def _derived(self, source: int, offset: int) -> Variable:
        self.terms.append((source, offset))
        return Variable(self._tensors + len(self.terms) - 1)


def _for_the_driver(
    binary: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], variables: _Variables
) -> DriverLaunch | None:
    """None for what only Triton can launch, such as a kernel that takes a tensor descriptor."""
    metadata, typed = binary.metadata, triton_internals.parameters_of(binary, arguments)
    is_plain = all(type(value) is Variable or name in PARAMETER_TYPES for name, value in typed)
    if not (is_plain and triton_internals.is_plain(binary)) or not all(0 < side < 2**31 for side in grid):
        return None
    parameters = [value if type(value) is Variable else PARAMETER_TYPES[name](value) for name, value in typed]
    null, descriptor_bytes = PARAMETER_TYPES["u64"](), math.prod(grid) * metadata.global_scratch_size
    parameters += variables.scratch(descriptor_bytes) if descriptor_bytes else null, null  # the last is the profiler's
    threads = metadata.num_warps * triton_internals.WARP_SIZE
    return DriverLaunch(binary.function, grid, threads, metadata.shared, metadata.launch_pdl, parameters)


def _through_triton(
    binary: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], values: Sequence[int], stream: int
) -> None:
    call, handles, packs_arguments = triton_internals.direct_launcher(binary)
    filled = _filled(arguments, values)
    call(*grid, stream, *handles, *([filled] if packs_arguments else filled))


def _filled(argument: Any, values: Sequence[int]) -> Any:
    if type(argument) is Variable:
        return values[argument.place]
    return tuple(_filled(each, values) for each in argument) if isinstance(argument, tuple) else argument
