"""The uses of Triton's private interfaces that capturing adds, for Triton 3.6 to 3.9. Imports no torch."""

import ast
import contextlib
import copy
import functools
import hashlib
import importlib
import io
import marshal
import os
import pickle
import pkgutil
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import CellType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import triton
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.nvidia import driver as nvidia_driver
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Heuristics
from triton.runtime.cache import get_cache_key, get_cache_manager, triton_key
from triton.runtime.errors import OutOfResources, PTXASError
from triton.runtime.jit import JITCallable, JITFunction, TensorWrapper

from autotune.capture.autotuner import TritonsAutotuner
from autotune.capture.dependencies import closure_of, is_in_a_library, scope_of
from autotune_kernels.runtime.parsing import parse

NICENESS = 10
TOLERATED = (OutOfResources, CompileTimeAssertionFailure, PTXASError)
"""What Triton's tuner takes for a config that does not suit."""

_SYSTEM_WIDE = re.compile(r", sys,|\.sys\b|isVolatile = true")
_FLOAT_TO_INTEGER = re.compile(
    r"arith\.(fpto[su]i|cmpf)|(bitcast|extern_elementwise|inline_asm).* (->|to) (tensor<[\dx]*)?i\d"
)
_MISSING = object()


def is_plain(decorated: Any) -> bool:
    """Whether only `triton.heuristics` lie between a tuner and its kernel, and no library's own wrapper."""
    while type(decorated) is Heuristics:
        decorated = decorated.fn
    return type(decorated).__module__.startswith("triton.") and isinstance(decorated.fn, FunctionType)


def tuner_in(value: Any) -> Any:
    """The tuner that this is, or that lies below its `triton.heuristics`. Otherwise None."""
    while type(value) is Heuristics:
        value = value.fn
    return value if issubclass(type(value), TritonsAutotuner) else None


def pruned(
    tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, configs: list[Any] | None = None
) -> list[Any]:
    """The tuner's configs that `prune_configs_by` leaves, or those of `configs` that its `early_config_prune` does."""
    private = copy.copy(tuner)  # pruning reads the call from the tuner, which threads share
    private.nargs = dict(zip(tuner.arg_names, args, strict=False))
    if configs is not None:
        private.configs, private.perf_model = configs, None
    return list(private.prune_configs(dict(kwargs, grid=grid, warmup=False)))


def is_reinterpreted(value: Any) -> bool:
    return type(value) is TensorWrapper


def specialize(
    jit: Any, device: int, args: tuple[Any, ...], kwargs: dict[str, Any], more: Any = MappingProxyType({})
) -> tuple[Any, Any, Hashable]:
    """The kernel's arguments by name, the launch's options, and a key that is equal where the binary is."""
    arguments, specialization, options = jit.device_caches[device][4](*args, **kwargs, **more)
    modes = knobs.runtime.debug, knobs.compilation.instrumentation_mode
    return arguments, options, (device, jit.hash, modes, *specialization, str(options))  # one may be a dict


def needs_tritons_launch(jit: Any) -> bool:
    """Whether a profiler or a hook wants to see launches, or Triton would raise for a global that has changed."""
    for (name, _), (value, scope) in jit.used_global_vals.items():
        if (now := scope.get(name, _MISSING)) is not value and now != value:
            return True
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(jit.pre_run_hooks or getattr(enter, "calls", enter) or getattr(leave, "calls", leave))


def without_hooks(jit: Any) -> Any:
    """A kernel that shares this one's binaries, and whose warm-up the program's hooks do not take for a launch."""
    if not jit.pre_run_hooks:
        return jit
    _ = jit.create_binder(), jit.cache_key  # these set attributes, which both need
    quiet = copy.copy(jit)
    quiet.pre_run_hooks = []
    return quiet


def makes_pointers(binary: Any) -> bool:
    return "tt.int_to_ptr" in binary.asm.get("ttir", "")


def makes_integers_of_floats(binary: Any) -> bool:
    """Whether a float's value could decide an address or a loop's end. The interpreter has no binary to tell by."""
    return not binary or bool(_FLOAT_TO_INTEGER.search(binary.asm["ttir"]))


def reaches_beyond_arguments(binary: Any) -> bool:
    """Whether it makes pointers of integers, or may wait for another device: then copies do not contain a launch."""
    return "ttir" not in binary.asm or makes_pointers(binary) or bool(_SYSTEM_WIDE.search(binary.asm["ttir"]))


def spill_bytes(binary: Any) -> int:
    """Of a loaded binary."""
    return int(4 * binary.n_spills)


@dataclass(frozen=True)
class Job:
    """A binary to compile."""

    source: Any
    target: Any
    options: dict[str, Any]
    key: str
    """Its name in Triton's disk cache."""

    @classmethod
    def of(cls, jit: Any, warm_up: Callable[[Any], object]) -> "Job | None":
        """What `warm_up(jit)` would compile. None if this process or the disk cache has that."""
        jobs = []

        def note(key: Any, signature: Any, device: Any, constants: Any, options: Any, attrs: Any, warmup: Any) -> None:
            _, _, target, backend, _ = jit.device_caches[device]
            source = jit.ASTSource(jit, signature, constants, attrs)
            parsed = backend.parse_options(dict(vars(options)))
            text = get_cache_key(source, backend, parsed, get_cache_invalidating_env_vars())
            jobs.append(cls(source, target, dict(vars(options)), hashlib.sha256(text.encode()).hexdigest()))

        probe = copy.copy(jit)
        probe._do_compile, probe.pre_run_hooks = note, []
        warm_up(probe)
        return next((job for job in jobs if not job._is_cached()), None)

    def _is_cached(self) -> bool:
        return bool(get_cache_manager(self.key).get_group(f"{self.source.name[:150]}.json"))

    def compile(self) -> None:
        """Into the disk cache."""
        self._build_launcher(triton.compile(self.source, self.target, self.options).metadata)

    def start_on_launcher(self) -> None:
        """Triton 3.6 builds a C launcher for each signature after compiling, a fifth of a cold first launch."""
        threading.Thread(target=self._build_launcher, args=(None,), name="autotune.launcher").start()

    def _build_launcher(self, metadata: Any) -> None:
        """Without metadata it ends in an error, once the launcher is in the cache. A launch reports any real one."""
        if hasattr(nvidia_driver, "make_launcher"):
            with contextlib.suppress(Exception):
                nvidia_driver.CudaLauncher(self.source, metadata)

    def packed(self) -> bytes | None:
        """For a worker, with the kernel's text and the values that it uses. None if they cannot all be sent."""
        if knobs.runtime.add_stages_inspection_hook is not None:
            return None
        try:
            _Packer(stream := io.BytesIO()).dump(self)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
            return None
        return stream.getvalue()


class JobCompiler:
    """What runs in a worker. It imports none of the program: that may start it again, or find no GPU and differ."""

    @staticmethod
    def preload() -> None:
        triton_key()

    def __init__(self, *_: object) -> None:
        os.nice(NICENESS)

    def compile(self, packed: bytes, _: object) -> None:
        pickle.loads(packed).compile()


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, JITCallable):
            if is_in_a_library(value.fn):
                return pkgutil.resolve_name, (f"{value.fn.__module__}:{value.fn.__qualname__}",)
            return _blank, (type(value),), _state_of(value), None, None, _fill
        if isinstance(value, ModuleType) and is_in_a_library(value):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, FunctionType | type) and not is_in_a_library(value):
            raise pickle.PicklingError(f"a worker would have to import {value.__module__}")
        return NotImplemented


@dataclass
class _Excerpt:
    """Becomes a module that has only these attributes."""

    name: str
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _empty_module, (self.name,), self.attributes


def _state_of(jit: Any) -> tuple[Any, ...]:
    (mentioned, attributes), scope, function = _words_in(jit.src), scope_of(jit.fn), jit.fn

    def sent(value: Any) -> Any:
        if not isinstance(value, ModuleType) or is_in_a_library(value):
            return value
        return _Excerpt(value.__name__, {name: sent(vars(value)[name]) for name in attributes & vars(value).keys()})

    names = {"__name__", *mentioned} & scope.keys() - set(function.__code__.co_varnames)
    closure = [sent(value) for value in closure_of(function).values()]
    local = ("fn", "__globals__", "_hash_lock", "device_caches", "used_global_vals", "pre_run_hooks", "launch_metadata")
    own = {name: value for name, value in vars(jit).items() if name not in local}
    code = marshal.dumps(function.__code__)
    return own, code, {name: sent(scope[name]) for name in names}, function.__defaults__, closure


@functools.lru_cache(1024)
def _words_in(source: str) -> tuple[set[str], set[str]]:
    """Its names and its attributes. Bytecode would lack those in annotations, which Triton reads."""
    nodes = list(ast.walk(parse(source)))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return names, {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def _empty_module(name: str) -> ModuleType:
    return ModuleType(name)


def _blank(kind: type) -> Any:
    return object.__new__(kind)


def _fill(jit: Any, state: tuple[Any, ...]) -> None:
    own, code, scope, defaults, closure = state
    function = FunctionType(marshal.loads(code), scope, None, defaults, tuple(map(CellType, closure)))
    vars(jit).update(own, fn=function, __globals__=scope, _hash_lock=threading.RLock(), used_global_vals={})
    if isinstance(jit, JITFunction):
        jit.device_caches, jit.pre_run_hooks, jit.launch_metadata = defaultdict(jit.create_binder), [], None
