"""The subclass that stands in for Triton's `Autotuner`. It imports no more than Triton until a kernel is launched."""

import functools
import importlib
import weakref
from typing import Any

from autotune.capture import triton_internals

defined: "weakref.WeakSet[Autotuner]" = weakref.WeakSet()


class Autotuner(triton_internals.Autotuner):
    """Takes what Triton's does. It has no `__init__` of its own, since `torch.compile` reads that one's signature."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Autotuner":
        defined.add(tuner := object.__new__(cls))
        return tuner

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        import torch

        if torch.compiler.is_dynamo_compiling():  # after a graph break: Dynamo must not trace the dispatcher
            return torch.compiler.disable(_dispatch)(self, args, kwargs)
        return self._dispatcher.run(args, kwargs)

    @functools.cached_property
    def _dispatcher(self) -> Any:
        return importlib.import_module("autotune.capture.dispatcher").dispatcher_of(self)


def _dispatch(tuner: Autotuner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return tuner._dispatcher.run(args, kwargs)


def take_over() -> None:
    """From now on `triton.autotune` makes ours, and libraries subclass ours. What exists already is converted."""
    defined.update(triton_internals.replace_autotuner(Autotuner))
