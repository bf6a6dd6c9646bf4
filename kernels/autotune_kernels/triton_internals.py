"""Every use of Triton's private interfaces. Written against Triton 3.6 and 3.8."""

import contextlib
import functools
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia_driver
from triton.runtime import _allocation, driver
from triton.runtime.errors import OutOfResources

from autotune_kernels.errors import AutotuneError
from autotune_kernels.op import Resources
from autotune_kernels.targets import Target

WARP_SIZE = 32

_driver_lock = threading.Lock()
_load_lock = threading.Lock()


class DoesNotFitError(AutotuneError):
    """A kernel needs more shared memory or registers than a block may have."""


def is_interpreting() -> bool:
    return bool(knobs.runtime.interpret)


def current_device_getter() -> Callable[[], int]:
    return driver.active.get_current_device  # type: ignore[no-any-return]


def raw_stream_getter() -> Callable[[int], int]:
    """Gives the handle of torch's current stream on a device, without making a `Stream` of it."""
    return driver.active.get_current_stream  # type: ignore[no-any-return]


def _allocate(size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")  # torch aligns to 512 bytes, more than Triton asks


def with_scratch_allocator(launch: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
    """Kernels that make TMA descriptors need global scratch. `triton.set_allocator` would replace the user's."""
    token = _allocation._allocator.set(_allocate)
    try:
        launch(*arguments, **keywords)
    finally:
        _allocation._allocator.reset(token)


@dataclass(frozen=True)
class _StubDriver:
    """As much of a driver as compiling asks for."""

    target: Any

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> "_StubDriver":
        return self  # Triton keeps its binaries by device, so these never mix with a real card's

    def get_current_stream(self, device: object) -> int:
        return 0


@contextlib.contextmanager
def _active_driver(stub: _StubDriver) -> Iterator[None]:
    with _driver_lock:
        previous, driver._active = driver._active, stub
        try:
            yield
        finally:
            driver._active = previous


def compile_for_current_device(kernel: Any, arguments: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    """The `CompiledKernel` that `kernel[grid](**arguments, **options)` would launch."""
    return kernel.run(grid=None, warmup=True, **arguments, **options)


def compile_for_target(kernel: Any, arguments: Mapping[str, Any], options: Mapping[str, Any], target: Target) -> Any:
    """Needs no GPU. It swaps Triton's driver, so no other thread may launch meanwhile."""
    if is_interpreting():
        raise AutotuneError("Triton cannot compile while it interprets: unset TRITON_INTERPRET")
    capability = target.capability
    if knobs.runtime.override_arch == target.arch and torch.cuda.is_available():
        # Under the override a launch generates the target's code, but assembles and caches it for the real card.
        major, minor = torch.cuda.get_device_capability()
        capability = 10 * major + minor
    stub = _StubDriver(GPUTarget("cuda", capability, WARP_SIZE))
    with _active_driver(stub):
        try:
            # Naming the architecture keeps an override for another one out of it.
            return compile_for_current_device(kernel, arguments, {**options, "arch": target.arch})
        finally:
            kernel.device_caches.pop(stub, None)


def resources_of(compiled: Any) -> Resources:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.kernel)
        cubin.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = (max(map(int, re.findall(rf"\b{name}:(\d+)", usage))) for name in ("REG", "STACK"))
    return Resources(compiled.metadata.shared, registers, stack)


@functools.cache
def _has_libcuda() -> bool:
    try:
        return bool(nvidia_driver.libcuda_dirs())
    except (AssertionError, OSError, subprocess.CalledProcessError):
        return False


def prebuild_launcher(compiled: Any) -> None:
    """Triton 3.6 builds a C launcher for each signature at the first launch. This puts it in the disk cache now."""
    if hasattr(nvidia_driver, "make_launcher") and _has_libcuda():
        # Without a C compiler, a compile-only sweep is still good; a launch says what is missing.
        with contextlib.suppress(RuntimeError, OSError, ImportError, subprocess.CalledProcessError):
            nvidia_driver.CudaLauncher(compiled.src, compiled.metadata)


def load(compiled: Any, target: Target) -> None:
    """Loads a binary on the current device, unless it is there already."""
    metadata = compiled.metadata
    if metadata.shared > target.shared_memory:
        raise DoesNotFitError(
            f"{compiled.name} needs {metadata.shared:,} bytes of shared memory, "
            f"and {target.arch} has {target.shared_memory:,}"
        )
    try:
        with _load_lock:
            compiled._init_handles()
    except OutOfResources as error:
        raise DoesNotFitError(f"{compiled.name} needs {error.required:,} {error.name}, of {error.limit:,}") from None
    if metadata.num_warps * WARP_SIZE > compiled.n_max_threads:  # Triton says so only the first time
        raise DoesNotFitError(f"{compiled.name} needs too many registers for {metadata.num_warps} warps")


def direct_launcher(compiled: Any) -> tuple[Callable[..., object], tuple[Any, ...]]:
    """`(launch, handles)` of a loaded binary, for `launch(*grid_xyz, stream, *handles, *arguments)`.

    The arguments are all of the kernel's, in order and constants too; a pointer may be an integer, and a tuple any
    sequence. Nothing checks them against what the binary was specialized on, and Triton's launch hooks are not called.
    """
    launch = compiled.run
    if compiled.metadata.global_scratch_size:
        launch = functools.partial(with_scratch_allocator, launch)
    return launch, (compiled.function, compiled.packed_metadata, None, None, None)


def in_parameter_order(kernel: Any, arguments: Mapping[str, Any]) -> list[Any]:
    if len(arguments) == len(kernel.arg_names):
        return [arguments[name] for name in kernel.arg_names]
    return [arguments.get(parameter.name, parameter.default) for parameter in kernel.params]
