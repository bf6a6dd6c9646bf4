"""What a plan really runs, as a hash that names, line numbers and file paths do not change. Needs no GPU."""

import functools
import hashlib
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from autotune_kernels.op import Launch, Scratch
from autotune_kernels.runtime import triton_internals
from autotune_kernels.runtime.launching import _stand_in, _with_scratch
from autotune_kernels.runtime.targets import Target

_CODE_SECTIONS = (b".text.", b".nv.constant", b".nv.global.init")
_LAUNCH_SETTINGS = ("num_warps", "num_ctas", "shared", "launch_pdl", "launch_cooperative_grid", "global_scratch_size")


def compile_launch(launch: Launch, target: Target) -> Any:
    """Triton's `CompiledKernel`. No other thread may launch a Triton kernel meanwhile."""
    return triton_internals.compile_for_target(launch.kernel, _with_scratch(launch, _stand_in), launch.options, target)


def fingerprint(launches: Sequence[Launch], target: Target, inputs: Iterable[torch.Tensor]) -> str:
    """Of each launch's machine code, grid and arguments. `inputs` are the tensors that the plan was made for."""
    buffers: dict[Any, int] = {}
    for tensor in inputs:
        buffers.setdefault(tensor.untyped_storage(), len(buffers))

    @functools.cache
    def allocate(scratch: Scratch) -> torch.Tensor:
        return torch.empty(scratch.numel, dtype=scratch.dtype, device="meta")

    digest = hashlib.sha256()
    for launch in launches:
        compiled, kernel = compile_launch(launch, target), launch.kernel
        settings = [getattr(compiled.metadata, name) for name in _LAUNCH_SETTINGS]
        registers = triton_internals.resources_of(compiled).registers
        arguments = triton_internals.in_parameter_order(kernel, _with_scratch(launch, allocate))
        values = zip(kernel.params, arguments, strict=True)
        passed = [*_described((value for parameter, value in values if not parameter.is_constexpr), buffers)]
        grid = (*launch.grid, 1, 1)[:3]
        digest.update(repr((grid, settings, registers, passed, _machine_code(compiled.kernel))).encode())
    return digest.hexdigest()[:16]


def _described(values: Iterable[Any], buffers: dict[Any, int]) -> Iterator[Any]:
    """Leaves out constants and None, which are in the machine code. A buffer is known by its number."""
    for value in values:
        if isinstance(value, tuple):
            yield from _described(value, buffers)
        elif isinstance(value, torch.Tensor):
            storage = value.untyped_storage()
            yield buffers.setdefault(storage, len(buffers)), storage.nbytes(), value.dtype, value.storage_offset()
        elif isinstance(value, int | float):
            yield value


def _machine_code(cubin: bytes) -> list[bytes]:
    """The instructions and constants of a 64-bit ELF file. Its other sections hold names and line information."""
    table, entry_size, count, names_index = struct.unpack_from("<40xQ10xHHH", cubin)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + index * entry_size) for index in range(count)]
    names = sections[names_index][1]
    code = [cubin[at : at + size] for name, at, size in sections if cubin.startswith(_CODE_SECTIONS, names + name)]
    if not code:
        raise ValueError("the compiler's binary has no code section")
    return code
