"""The subclass that stands in for Triton's `Autotuner`. It imports no more than Triton until a kernel is launched."""

import functools
import gc
import importlib
import weakref
from types import MappingProxyType, SimpleNamespace
from typing import Any

import triton

from autotune.capture import installing, summary

TritonsAutotuner: Any = triton.runtime.autotuner.Autotuner
tritons_heuristics = triton.runtime.Heuristics.run
defined: "weakref.WeakSet[Autotuner]" = weakref.WeakSet()


class Autotuner(TritonsAutotuner):
    """Takes what Triton's does. It has no `__init__` of its own, since `torch.compile` reads that one's signature."""

    # A program may print these after a launch.
    configs_timings: Any = MappingProxyType({})
    bench_time = 0.0

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Autotuner":
        defined.add(tuner := object.__new__(cls))
        return tuner

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets a dispatcher of its own."""
        return {name: value for name, value in vars(self).items() if name != "_dispatcher"}

    def run(self, /, *args: Any, grid: Any = None, warmup: bool = False, **kwargs: Any) -> Any:
        import torch

        if torch.compiler.is_dynamo_compiling():  # after a graph break: Dynamo must not trace the dispatcher
            return torch.compiler.disable(_dispatch)(self, args, kwargs, grid, warmup)
        return self._dispatcher.run(args, kwargs, grid, warmup)

    @functools.cached_property
    def _dispatcher(self) -> Any:
        try:
            return importlib.import_module("autotune.capture.dispatcher").dispatcher_of(self)
        except Exception as error:
            if "_op" in vars(self):  # `autotune.tunable` has promised not to tune
                raise
            summary.note("trouble", f"Triton tunes {self.base_fn.__name__} itself: {error}")
            return SimpleNamespace(run=functools.partial(tritons_run, self))


def tritons_run(tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, warmup: bool) -> Any:
    return TritonsAutotuner.run(tuner, *args, grid=grid, warmup=warmup, **kwargs)


def _dispatch(tuner: Autotuner, *launch: Any) -> Any:
    return tuner._dispatcher.run(*launch)


def _run_heuristics(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Triton gathers the arguments anew for each heuristic, which is a tenth of a launch that has several."""
    named = {**dict(zip(self.arg_names, args)), **kwargs}  # noqa: B905 (spelled as in Triton, for Dynamo)
    for name, heuristic in self.values.items():
        kwargs[name] = named[name] = heuristic(named)
    return self.fn.run(*args, **kwargs)


def take_over() -> None:
    """From now on `triton.autotune` makes ours, and libraries subclass ours. What exists already is converted."""
    if triton.runtime.autotuner.Autotuner is not TritonsAutotuner:
        return
    triton.runtime.autotuner.Autotuner = triton.runtime.Autotuner = Autotuner
    triton.runtime.Heuristics.run = _run_heuristics
    for subclass in set(TritonsAutotuner.__subclasses__()) - {Autotuner}:
        subclass.__bases__ = tuple(Autotuner if base is TritonsAutotuner else base for base in subclass.__bases__)
    for tuner in (each for each in gc.get_objects() if issubclass(type(each), TritonsAutotuner)):
        if type(tuner) is TritonsAutotuner:  # torch tells a tuner by the class that now has the name
            tuner.__class__ = Autotuner
        defined.add(tuner)


if installing.is_installed:
    take_over()
