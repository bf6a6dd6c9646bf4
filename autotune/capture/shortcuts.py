"""Launches that have been seen before: Triton's own binder gives one key, for the config and the binary at once."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from autotune.capture import triton_internals
from autotune.capture.calls import Call
from autotune.capture.launcher import fire
from autotune.capture.op import KernelOp
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.runtime import torch_internals
from autotune_kernels.runtime import triton_internals as runtime


class Shortcut(NamedTuple):
    served: Any
    binary: Any
    launcher: runtime.Launcher
    settings: dict[str, Any]
    """The config's."""
    chosen: dict[str, Any]
    """The arguments that the config and the heuristics below the tuner gave."""
    options: dict[str, Any]
    derived: list[Any]
    """What those heuristics gave."""


class Shortcuts:
    def __init__(self, op: KernelOp, is_current: Callable[[Any], bool]) -> None:
        self._launcher, self._jit, self._heuristics = op.launcher, op.launcher.jit, list(op.kernel.heuristics)
        self._blanks = {name: None for name in op.launcher.names if name not in op.given}
        self._is_current, self._sizes = is_current, list[str]()
        self._entries: dict[Hashable, Shortcut] = {}

    def add(self, call: Call, served: Any, binary: Any, sizes: Sequence[str]) -> None:
        """`sizes` are the fields of the key that Triton does not specialize on. A config's hook has no shortcut."""
        settings, names = served.config.all_kwargs(), self._launcher.names
        if binary is None or served.config.pre_hook or self._blanks.keys() & call.named(names):
            return
        if (settings.keys() - self._blanks.keys()).intersection(
            names
        ):  # a config from elsewhere sets more than those listed
            return
        if self._sizes != sizes:
            self._entries, self._sizes = {}, list(sizes)
        kwargs = self._launcher.keywords(call, settings)
        if all(isinstance(kwargs[name], int | float | str | None) for name in self._heuristics):
            device = torch_internals.current_device_getter()()
            arguments, options, _ = triton_internals.specialize(self._jit, device, call.args, kwargs)
            chosen, derived = {name: arguments[name] for name in self._blanks}, [*map(kwargs.get, self._heuristics)]
            shortcut = Shortcut(served, binary, runtime.direct_launcher(binary), settings, chosen, options, derived)
            self._entries[self._bound(device, call.args, call.kwargs)[1]] = shortcut

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any) -> Shortcut | None:
        """Launches, unless it returns None."""
        if not self._entries:
            return None
        device = torch_internals.current_device_getter()()
        try:
            arguments, key = self._bound(device, args, kwargs)
        except TypeError:  # the long way says what is wrong with the call, if anything
            return None
        shortcut = self._entries.get(key)
        if (
            shortcut is None
            or not self._is_current(shortcut.served)
            or triton_internals.needs_tritons_launch(self._jit)
        ):
            return None
        if self._heuristics:
            now = self._launcher.keywords(Call(args, kwargs), shortcut.settings)
            if [*map(now.get, self._heuristics)] != shortcut.derived:
                return None
        arguments.update(shortcut.chosen)
        try:
            sizes = grid(arguments | shortcut.options) if callable(grid) else grid
        except UnsupportedError:
            return None
        fire(shortcut.launcher, sizes, device, arguments)
        return shortcut

    def _bound(self, device: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], Hashable]:
        arguments, _, key = triton_internals.specialize(self._jit, device, args, kwargs, self._blanks)
        return arguments, (key, *map(arguments.get, self._sizes))
