"""Inputs on the meta device, made without importing SymPy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_DRAWS: Mapping[Any, Callable[..., torch.Tensor]] = {torch.randn: torch.empty, torch.rand: torch.empty}


class Undrawn(TorchFunctionMode):
    """Meta tensors hold no values, yet drawing them imports SymPy: seconds, where no bytecode is cached."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and str(kwargs.get("device")) == "meta":
            return _DRAWS[func](*args, **{name: value for name, value in kwargs.items() if name != "generator"})
        return func(*args, **kwargs)
