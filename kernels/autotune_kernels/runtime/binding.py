"""Binding a plan: fixing everything but its tensors' addresses, so that launching it costs the host least.

A bound plan is a generated function, because a loop that fills nested arguments in costs as much as the launch. It is
generated once for each form of plan, and holds no text but names of its own making. A launch reads, in addresses
`a` and constants `c`:

    t0 = (a0, c5, None, )
    c0(c1, c2, c3, stream, c4, t0, a1, start + c6, c7, None, )

Compile-time constants are in the binary, and None stands in for them.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from autotune_kernels.op import Launch, Scratch, Size
from autotune_kernels.runtime import torch_internals, triton_internals
from autotune_kernels.runtime.launching import load_plan, tensors_of
from autotune_kernels.runtime.targets import Target

BoundPlan = Callable[..., None]
Views = Sequence[tuple[torch.Tensor, torch.Tensor]]

_SCRATCH_ALIGNMENT = 256
_NUMBERS = frozenset({int, float, bool})


def bind_plan(
    launches: Sequence[Launch], tensors: Sequence[torch.Tensor], target: Target, views: Views = ()
) -> BoundPlan:
    """Loads a plan on the current GPU. The result takes each tensor's address, and launches on torch's current stream.

    The launches may name `tensors`, which are distinct objects, and the view in each `(view, its tensor)` pair. The
    result holds no tensor and no call changes it, so threads and streams may share it. The caller sees to it that later
    tensors have the dtypes, shapes, strides and 16-byte alignment of these. A second argument gives other values to the
    plan's `Size`s, which Triton must specialize alike. Raises DoesNotFitError.
    """
    writer = _Writer(tensors, views)
    binaries = load_plan(launches, target)
    for launch, binary in zip(launches, binaries, strict=True):
        launcher = triton_internals.direct_launcher(binary)
        ordered = triton_internals.in_parameter_order(launch.kernel, launch.arguments)
        arguments = [
            None if each.is_constexpr else value for each, value in zip(launch.kernel.params, ordered, strict=True)
        ]
        call, grid = writer.constant(launcher.call), writer.listing((*launch.grid, 1, 1)[:3])
        handles = "".join(
            ["None, " if handle is None else f"{writer.constant(handle)}, " for handle in launcher.handles]
        )
        listed = writer.listing([tuple(arguments)] if launcher.packs_arguments else arguments)
        writer.lines.append(f"{call}({grid}stream, {handles}{listed})")

    bind = _binder(tuple(writer.lines), len(tensors), len(writer.constants), writer.scratch_bytes > 0)
    current_device = torch_internals.current_device_getter()
    device = current_device()
    allocate = functools.partial(
        torch_internals.allocator(tensors[0].device), (writer.scratch_bytes,), (1,), torch.uint8
    )
    shared = (current_device, device, torch_internals.raw_stream_getter(), allocate, binaries)
    bound: BoundPlan = bind(*shared, *writer.constants)
    return bound


def bind_alike(plans: Sequence[Sequence[Launch]], target: Target) -> list[Callable[[], None]]:
    """A call for each of these plans, which differ in their tensors' addresses alone. The caller keeps the tensors."""
    tensors = [list({id(tensor): tensor for tensor in tensors_of(plan)}.values()) for plan in plans]
    bound = bind_plan(plans[0], tensors[0], target)
    return [functools.partial(bound, [tensor.data_ptr() for tensor in own]) for own in tensors]


@functools.lru_cache(1024)
def _binder(calls: tuple[str, ...], addresses: int, constants: int, has_scratch: bool) -> Callable[..., Any]:
    # Scratch is freed on return, which is safe: torch gives it out again only to later work on the same stream.
    scratch = ["scratch = allocate()", "start = scratch.data_ptr()"] if has_scratch else ["start = 0"]
    body = [f"{_names('a', addresses)}= addresses", "stream = raw_stream(device)", *scratch, *calls]
    lines = [
        f"def bind(current_device, device, raw_stream, allocate, binaries, {_names('c', constants)}):",
        "    def launch(addresses, sizes=None):",
        "        if current_device() != device:",
        "            with on_device(device):",
        "                return launch(addresses, sizes)",
        *(f"        {line}" for line in body),
        "    launch.binaries = binaries  # Triton unloads a binary that nothing refers to",
        "    return launch",
    ]
    namespace: dict[str, Any] = {"on_device": torch.cuda.device}
    exec(compile("\n".join(lines), "<bound plan>", "exec"), namespace)
    bind: Callable[..., Any] = namespace["bind"]
    return bind


def _names(prefix: str, count: int) -> str:
    return "".join(f"{prefix}{number}, " for number in range(count))


class _Writer:
    """Writes arguments as expressions of the addresses `a0, a1, ...` and the constants `c0, c1, ...`."""

    def __init__(self, tensors: Sequence[torch.Tensor], views: Views) -> None:
        self.constants: list[Any] = []
        self.lines: list[str] = []
        self.scratch_bytes = 0
        self._known = {id(tensor): f"a{number}" for number, tensor in enumerate(tensors)}
        if len(self._known) != len(tensors):
            raise ValueError("one tensor stands in two places, which later calls may fill with different ones")
        self._tuples: list[tuple[Any, ...]] = []
        """Those written so far, which launches share. They are kept so that no other takes their `id`."""
        self._known[id(None)] = "None"
        for view, base in views:
            self._known[id(view)] = self._after(self._known[id(base)], view.data_ptr() - base.data_ptr())

    def constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def listing(self, values: Iterable[Any]) -> str:
        text, constants = "", self.constants
        for value in values:
            if type(value) in _NUMBERS:  # most values are, and each new shape waits for this loop
                text += f"c{len(constants)}, "
                constants.append(value)
            else:
                text += f"{self._known.get(id(value)) or self._expression(value)}, "
        return text

    def _after(self, address: str, offset: int) -> str:
        return f"{address} + {self.constant(offset)}" if offset else address

    def _expression(self, value: Any) -> str:
        if isinstance(value, tuple):
            listed, name = self.listing(value), f"t{len(self.lines)}"
            self.lines.append(f"{name} = ({listed})")
            self._known[id(value)] = name
            self._tuples.append(value)
            return name
        if triton_internals.is_constant(value):
            return "None"
        if type(value) is Size:
            return f"(sizes[{value.index}] if sizes else {self.constant(value.value)})"
        if type(value) is Scratch:
            expression = self._known[id(value)] = self._after("start", self.scratch_bytes)
            self.scratch_bytes += -(-value.numel * value.dtype.itemsize // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
            return expression
        if isinstance(value, torch.Tensor):
            raise ValueError("a plan must pass the call's own tensors, not views or copies of them")
        return self.constant(value)
