"""Launching a kernel under a config, at less cost to the host than Triton's own way."""

import contextlib
from collections.abc import Hashable
from typing import Any

import torch

from autotune.capture import triton_internals
from autotune.capture.calls import Call, on_meta
from autotune.capture.kernel_source import Kernel
from autotune.capture.triton_internals import Job
from autotune_kernels.errors import AutotuneError, UnsupportedError
from autotune_kernels.runtime import torch_internals
from autotune_kernels.runtime import triton_internals as runtime
from autotune_kernels.runtime.causes import cause_of
from autotune_kernels.runtime.targets import Target

LAUNCH_OPTIONS = frozenset({"num_warps", "num_stages", "num_ctas", "maxnreg"})


class UnfitError(AutotuneError):
    """A config does not suit a call, and nothing was launched. Its cause is Triton's error, or the grid's."""


class Launcher:
    def __init__(self, kernel: Kernel, defaults: dict[str, Any] | None = None) -> None:
        """`defaults` are given to the heuristics, which Triton shows only what a call or a config sets."""
        self.jit, self.names = kernel.jit, list(kernel.parameters)
        self._heuristics, self._kernel_defaults, self._defaults = kernel.heuristics, kernel.defaults, defaults or {}
        self._loaded: dict[Hashable, tuple[Any, runtime.Launcher]] = {}
        self.is_interpreted = not hasattr(self.jit, "device_caches")

    def launch(self, call: Call, config: Any, target: Target) -> Any:
        """Returns the binary, as Triton does. Raises UnfitError."""
        args, jit, settings = call.args, self.jit, config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook(call.named(self.names) | settings)
        kwargs = self.keywords(call, settings)
        if self.is_interpreted:
            return jit.run(*args, grid=self.grid(call, kwargs), warmup=False, **kwargs)
        device = torch_internals.current_device_getter()()
        arguments, options, key = triton_internals.specialize(jit, device, args, kwargs)
        if (loaded := self._loaded.get(key)) is None:
            binary = self._load(call, kwargs, target)
            loaded = self._loaded[key] = binary, runtime.direct_launcher(binary)
        binary, launcher = loaded
        grid = _evaluated(call.grid, arguments | options) if callable(call.grid) else call.grid
        if triton_internals.needs_tritons_launch(jit):
            runtime.with_scratch_allocator(jit.run, *args, grid=grid, warmup=False, **kwargs)
        else:
            fire(launcher, grid, device, arguments)
        return binary

    def load(self, call: Call, config: Any, target: Target) -> Any:
        """Compiles and loads, and changes nothing of the call. Returns the binary, if any. Raises UnfitError."""
        call, kwargs = self.rehearsed(call, config)
        if call.grid is not None:
            self.grid(call, kwargs)
        return None if self.is_interpreted else self._load(call, kwargs, target)

    def job(self, call: Call, config: Any) -> Job | None:
        """What `load` would have to compile."""
        if self.is_interpreted:
            return None
        call, kwargs = self.rehearsed(call, config)
        runtime.settle_hashes(self.jit, call.named(self.names) | kwargs)
        return Job.of(self.jit, lambda jit: jit.run(*call.args, grid=None, warmup=True, **kwargs))

    def rehearsed(self, call: Call, config: Any) -> tuple[Call, dict[str, Any]]:
        """The call and its keywords, with descriptors as the config's hook sets them. The hook reaches no tensor."""
        settings = config.all_kwargs()
        if config.pre_hook is not None:
            real: dict[torch.Tensor, torch.Tensor] = {}

            def hidden(tensor: torch.Tensor) -> torch.Tensor:
                real[shadow := on_meta(tensor)] = tensor
                return shadow

            call = call.with_tensors(hidden)
            with contextlib.suppress(Exception):  # it needs real tensors, and the launch raises any true error
                config.pre_hook(call.named(self.names) | settings)
            call = call.with_tensors(lambda shadow: real.get(shadow, shadow))
        return call, self.keywords(call, settings)

    def keywords(self, call: Call, settings: dict[str, Any]) -> dict[str, Any]:
        """The call's, a config's, and those of the heuristics below the tuner."""
        kwargs = dict(**call.kwargs, **settings)
        if self._heuristics:
            named = self._defaults | dict(zip(self.names, call.args, strict=False)) | kwargs
            for name, heuristic in self._heuristics.items():
                kwargs[name] = named[name] = heuristic(named)
        return kwargs

    def arguments(self, call: Call, kwargs: dict[str, Any]) -> dict[str, Any]:
        """All of the kernel's by name, and the launch's options."""
        return self._kernel_defaults | dict(zip(self.names, call.args, strict=False)) | kwargs

    def grid(self, call: Call, kwargs: dict[str, Any]) -> tuple[int, ...]:
        return tuple(_evaluated(call.grid, self.arguments(call, kwargs)) if callable(call.grid) else call.grid)

    def _load(self, call: Call, kwargs: dict[str, Any], target: Target) -> Any:
        runtime.settle_hashes(self.jit, call.named(self.names) | kwargs)
        try:
            binary = triton_internals.without_hooks(self.jit).run(*call.args, grid=None, warmup=True, **kwargs)
            binary = binary.result() if hasattr(binary, "result") else binary  # under `triton.AsyncCompileMode`
            runtime.load(binary, target)
        except (runtime.DoesNotFitError, *triton_internals.TOLERATED) as error:
            raise UnfitError(cause_of(error)) from error
        return binary


def fire(launcher: runtime.Launcher, grid: Any, device: int, arguments: dict[str, Any]) -> None:
    launch, handles, packs_arguments = launcher
    x, y, z = (*grid, 1, 1)[:3]
    stream = torch_internals.raw_stream_getter()(device)
    if packs_arguments:
        launch(x, y, z, stream, *handles, tuple(arguments.values()))
    else:
        launch(x, y, z, stream, *handles, *arguments.values())


def _evaluated(grid: Any, arguments: dict[str, Any]) -> Any:
    try:
        return grid(arguments)
    except UnsupportedError as error:
        raise UnfitError(str(error)) from error
