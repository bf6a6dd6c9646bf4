"""Every use of Triton's private interfaces. Written against Triton 3.6 to 3.9."""

import contextlib
import copy
import errno
import functools
import inspect
import re
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia_driver
from triton.runtime import _allocation, driver, jit
from triton.runtime.cache import triton_key
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import DependenciesFinder, JITCallable

from autotune_kernels.errors import AutotuneError
from autotune_kernels.op import Resources
from autotune_kernels.runtime.parsing import in_turns
from autotune_kernels.runtime.targets import Target

WARP_SIZE = 32
_HASHES_DEPEND_ON_ORDER = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 8)

_driver_lock = threading.Lock()
_load_lock = threading.Lock()
_launchers: "weakref.WeakKeyDictionary[Any, Launcher]" = weakref.WeakKeyDictionary()
_serialize = jit.serialize_specialization_data


def _serialize_for_hooks(name: str, signature: Any, constants: Mapping[Any, Any], *others: Any) -> Any:
    """A JIT hook, which torch may set, gets the constants as JSON. Triton raises on our functions and dataclasses."""
    if name.startswith("autotune_kernels."):
        constants = {path: repr(value) for path, value in constants.items()}
    return _serialize(name, signature, constants, *others)


jit.serialize_specialization_data = _serialize_for_hooks
JITCallable.parse = in_turns(JITCallable.parse)  # a warm-up compiles in threads


class DoesNotFitError(AutotuneError):
    """A kernel needs more shared memory or registers than a block may have."""


def is_interpreting() -> bool:
    return bool(knobs.runtime.interpret)


def hash_installation() -> None:
    """Every key in Triton's cache needs this, which takes each process most of a second."""
    triton_key()


def start_driver() -> None:
    """With an empty cache, that runs the C compiler."""
    driver.active.get_current_target()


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
    replaced: Any = field(compare=False)

    @property
    def utils(self) -> Any:
        return self.replaced.utils  # a loaded binary that is collected meanwhile unloads itself through these

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> "_StubDriver":
        return self  # Triton keeps its binaries by device, so these never mix with a real card's

    def get_current_stream(self, device: object) -> int:
        return 0


@contextlib.contextmanager
def _stub_driver(target: Any) -> Iterator[_StubDriver]:
    with _driver_lock:
        driver._active = stub = _StubDriver(target, driver._active)
        try:
            yield stub
        finally:
            driver._active = stub.replaced


def settle_hash(function: Any, callers: tuple[int, ...] = ()) -> None:
    """Makes a kernel's key in the disk cache the same in every process. Comes before it is compiled or launched.

    Before 3.8, a function's hash counts the constants of those callees alone that happen to be hashed already. So the
    callees are hashed first, found by Triton's own walk.
    """
    if not _HASHES_DEPEND_ON_ORDER or not isinstance(function, JITCallable) or id(function) in callers:
        return
    if function.hash is None:
        nonlocals = inspect.getclosurevars(function.fn).nonlocals
        finder = DependenciesFinder(function.__name__, function.__globals__, nonlocals, function.src)
        finder._update_hash = lambda callee: settle_hash(callee, (*callers, id(function)))
        finder.visit(function.parse())
    _ = function.cache_key  # which also waits for another thread that is at it


def settle_hashes(kernel: Any, arguments: Mapping[str, Any]) -> None:
    """A function among the arguments is part of the key too."""
    for value in (kernel, *arguments.values()) if _HASHES_DEPEND_ON_ORDER else ():
        settle_hash(value)


def compile_for_current_device(kernel: Any, arguments: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    """The `CompiledKernel` that `kernel[grid](**arguments, **options)` would launch."""
    settle_hashes(kernel, arguments)
    try:
        return kernel.run(grid=None, warmup=True, **arguments, **options)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS, errno.ENOSPC):
            raise
        raise AutotuneError(
            f"{kernel.__name__} is not in Triton's cache for this call, and {knobs.cache.dir} cannot be written "
            f"({error.strerror}): warm the cache with this call, or set TRITON_CACHE_DIR to a writable folder"
        ) from error


def compile_for_target(kernel: Any, arguments: Mapping[str, Any], options: Mapping[str, Any], target: Target) -> Any:
    """Needs no GPU. It swaps Triton's driver, so no other thread may launch meanwhile."""
    if is_interpreting():
        raise AutotuneError("Triton cannot compile while it interprets: unset TRITON_INTERPRET")
    capability = target.capability
    if knobs.runtime.override_arch == target.arch and torch.cuda.is_available():
        # Under the override a launch generates the target's code, but assembles and caches it for the real card.
        major, minor = torch.cuda.get_device_capability()
        capability = 10 * major + minor
    with _stub_driver(GPUTarget("cuda", capability, WARP_SIZE)) as stub:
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


class Launcher(NamedTuple):
    """Launches a loaded binary as `call(*grid_xyz, stream, *handles, *arguments)`.

    The arguments are all of the kernel's, in order and constants too; a pointer may be an integer. Nothing checks them
    against what the binary was specialized on, and Triton's launch hooks are not called.
    """

    call: Callable[..., object]
    handles: tuple[Any, ...]
    packs_arguments: bool = False
    """Whether the arguments go as one tuple."""


def direct_launcher(compiled: Any) -> Launcher:
    if (launcher := _launchers.get(compiled)) is None:
        launcher = _launchers[compiled] = _shortest_way_to_launch(compiled)
    return launcher


def _shortest_way_to_launch(compiled: Any) -> Launcher:
    wrapper, metadata = compiled.run, compiled.metadata
    handles = (compiled.function, compiled.packed_metadata, None, None, None)
    if metadata.global_scratch_size or metadata.profile_scratch_size or metadata.instrumentation_mode:
        return Launcher(functools.partial(with_scratch_allocator, wrapper), handles)
    # Without scratch, Triton's Python wrapper only reorders its arguments for the C function, in a way that changes
    # between releases. So watch it do that once.
    watched, passed, argument = copy.copy(wrapper), [], object()
    watched.launch = lambda *values: passed.extend(values)
    watched(1, 2, 3, 4, *handles, argument)
    if passed[:4] == [1, 2, 3, 4] and passed[-1] in (argument, (argument,)):
        return Launcher(wrapper.launch, tuple(passed[4:-1]), packs_arguments=passed[-1] is not argument)
    return Launcher(wrapper, handles)


@triton.language.core.builtin  # type: ignore[untyped-decorator]
def in_layout_of(tile: Any, other: Any, _semantic: Any = None) -> Any:
    """Gluon's `convert_layout`, for code that Triton's kernels share, and that must load where Gluon does not."""
    return _semantic.convert_layout(tile, other.type.layout)


def is_plain(compiled: Any) -> bool:
    """Whether launching it takes only a grid, a block, shared memory and its parameters."""
    metadata = compiled.metadata
    is_watched = metadata.profile_scratch_size or metadata.instrumentation_mode
    return not (is_watched or metadata.num_ctas > 1 or metadata.launch_cooperative_grid)


def parameters_of(compiled: Any, arguments: Iterable[Any]) -> list[tuple[str, Any]]:
    """Those of all its arguments that are not compiled in, out of their tuples, each after the name of its type."""
    return _flattened(compiled.src.signature.values(), arguments)


def _flattened(types: Iterable[Any], values: Iterable[Any]) -> list[tuple[str, Any]]:
    parameters = []
    for name, value in zip(types, values, strict=True):
        if isinstance(name, tuple):
            parameters += _flattened(name, value)
        elif name != "constexpr":
            parameters.append((name, value))
    return parameters


def in_parameter_order(kernel: Any, arguments: Mapping[str, Any]) -> list[Any]:
    if len(arguments) == len(kernel.arg_names):
        return [arguments[name] for name in kernel.arg_names]
    return [arguments.get(parameter.name, parameter.default) for parameter in kernel.params]
