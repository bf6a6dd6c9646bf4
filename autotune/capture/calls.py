"""A launch as the program wrote it, and the tensors in it."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from autotune.capture import triton_internals


class Call(NamedTuple):
    """`kernel[grid](*args, **kwargs)`, after the heuristics above the tuner. It holds no config."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grid: Any = None

    def named(self, names: Sequence[str]) -> dict[str, Any]:
        return dict(zip(names, self.args, strict=False), **self.kwargs)

    def with_tensors(self, replace: Callable[[torch.Tensor], torch.Tensor]) -> "Call":
        """Descriptors are copied, since a config's hook changes them."""
        kwargs = {name: _replaced(value, replace) for name, value in self.kwargs.items()}
        return Call(_replaced(self.args, replace), kwargs, self.grid)

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, torch.Tensor)]

    def leaves(self) -> list[Any]:
        return _leaves((*self.args, *self.kwargs.values()))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Our own work on tensors, which must not count for the program's: not in a FLOP counter, nor in a checkpoint."""
    with torch.no_grad(), torch._C._DisableTorchDispatch():
        yield


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape") and isinstance(getattr(value, "base", None), torch.Tensor)


def view_of(storage: torch.Tensor, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> torch.Tensor:
    """`storage` is a tensor of bytes."""
    whole = storage[: len(storage) // dtype.itemsize * dtype.itemsize]
    return (whole.view(dtype) if len(whole) else storage.new_empty(0, dtype=dtype)).as_strided(shape, strides, offset)


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    storage = torch.empty(tensor.untyped_storage().nbytes(), dtype=torch.uint8, device="meta")
    return view_of(storage, tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())


def span_of(tensor: torch.Tensor) -> torch.Tensor:
    """Flat, from its first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,))


def _replaced(value: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return replace(value)
    if isinstance(value, tuple):
        return (
            value
            if isinstance(value, torch.Size)
            else tuple.__new__(type(value), [_replaced(each, replace) for each in value])
        )
    if triton_internals.is_reinterpreted(value):
        return type(value)(_replaced(value.base, replace), value.dtype)
    if is_descriptor(value):
        value = copy.copy(value)
        value.base, value.block_shape = replace(value.base), copy.copy(value.block_shape)
    return value


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [leaf for each in value for leaf in _leaves(each)]
    return _leaves(value.base) if triton_internals.is_reinterpreted(value) or is_descriptor(value) else [value]
