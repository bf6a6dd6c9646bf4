"""Runs a model that lives on the meta device, where a tensor has a shape and no values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.integrations import hub_kernels

from autotune.transformers.window_mask import WindowMask

_META, _CPU = torch.device("meta"), torch.device("cpu")
_MOST_REAL_ELEMENTS = 4096
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Weightless(TorchDispatchMode):
    """What depends on a weight stays on the meta device, and reads as zeros where the model branches on it.

    Positions and masks depend on none. They are computed on the CPU, since their values decide which kernel is called.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._layouts: dict[object, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if WindowMask in types:
            return NotImplemented  # it builds itself, and calls again
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            if kwargs.get("device") == _META and func(*args, **kwargs).numel() <= _MOST_REAL_ELEMENTS:
                kwargs["device"] = _CPU
            return func(*args, **kwargs)
        if kwargs.get("device") == _CPU:
            if tensors[0].numel() <= _MOST_REAL_ELEMENTS:
                return func(*tree_map_only(Tensor, _zeros_if_meta, args), **kwargs)
            kwargs["device"] = _META
        try:
            return self._on_meta(func, args, kwargs, leaves)
        except RuntimeError:
            if _NEEDS_VALUES.isdisjoint(func.tags):
                raise
        args, kwargs = tree_map_only(Tensor, _zeros_if_meta, (args, kwargs))
        return func(*args, **kwargs)

    def _on_meta(self, func: Any, args: Any, kwargs: Any, leaves: list[Any]) -> Any:
        """Most meta kernels are slow Python, and each layer repeats the last one's calls."""
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func._schema.is_mutable and func._schema.arguments[0].is_write:
            return args[0]  # there are no values to change
        key = (func, *(_layout(leaf) if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves))
        if (result := self._layouts.get(key)) is None:
            meta_args, meta_kwargs = tree_map_only(Tensor, _as_meta, (args, kwargs))
            result = func(*meta_args, **meta_kwargs)
            if not isinstance(result, Tensor):
                return result
            self._layouts[key] = result
        return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=_META)


@contextmanager
def pytorch_fallbacks() -> Iterator[None]:
    """Up to 5.24 at least, transformers gives any device's tensors to fla and mamba-ssm, except in an export."""
    names = vars(hub_kernels)
    is_exporting, names["is_torchdynamo_exporting"] = names["is_torchdynamo_exporting"], lambda: True
    try:
        yield
    finally:
        names["is_torchdynamo_exporting"] = is_exporting


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _as_meta(tensor: Tensor) -> Tensor:
    return tensor.to(_META)


def _zeros_if_meta(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape) if tensor.is_meta else tensor
