"""Checks of the public functions' arguments. Each raises an error that names the argument."""

import math
import numbers
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from autotune.api.arguments import Cache
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.quant.formats import kv_format_named

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def no_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise UnsupportedError(f"autotune is for inference only: dropout_p must be 0, not {dropout_p!r}")


def rank(name: str, tensor: Cache, dimensions: str) -> None:
    if tensor.ndim != dimensions.count(",") + 1:
        raise InvalidInputError(f"{name} must be [{dimensions}], not of shape {tuple(tensor.shape)}")


def shape(name: str, tensor: Cache, *expected: Sequence[int]) -> None:
    if tuple(tensor.shape) not in map(tuple, expected):
        choices = " or ".join(str(tuple(sizes)) for sizes in expected)
        raise InvalidInputError(f"{name} must have shape {choices}, not {tuple(tensor.shape)}")


def dtype(name: str, tensor: Tensor, allowed: Collection[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        raise InvalidInputError(f"{name} must be {' or '.join(map(str, allowed))}, not {tensor.dtype}")


def indices(name: str, tensor: Tensor | None, size: int) -> None:
    if tensor is not None:
        dtype(name, tensor, [torch.int32])
        shape(name, tensor, [size])


def offsets(name: str, tensor: Tensor) -> int:
    """Checks cumulative lengths, and returns the number of sequences."""
    dtype(name, tensor, [torch.int32])
    rank(name, tensor, "batch + 1")
    if tensor.numel() == 0:
        raise InvalidInputError(f"{name} must start with a 0, and is empty")
    return tensor.shape[0] - 1


def block_table(table: Tensor, batch: int) -> None:
    dtype("block_table", table, [torch.int32])
    rank("block_table", table, "batch, pages of a sequence")
    shape("block_table", table, [batch, table.shape[1]])


def writable(name: str, tensor: Tensor) -> None:
    if any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)):
        raise InvalidInputError(f"{name} is written to, so it cannot be an expanded tensor")


def cache(name: str, keys: Cache, plain_dtype: torch.dtype) -> None:
    if isinstance(keys, Tensor):
        if keys.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            raise InvalidInputError(f"{name} is {keys.dtype}: wrap it with QuantizedKV.from_fp8, which copies nothing")
        dtype(name, keys, [plain_dtype])
        return
    kv_format, codes, scales = kv_format_named(keys.format), keys.codes, keys.scales
    dtype(f"{name}.codes", codes, [torch.uint8])
    if codes.ndim == 0 or codes.stride(-1) != 1 or any(step % 2 for step in (codes.data_ptr(), *codes.stride()[:-1])):
        raise InvalidInputError(f"each row of {name}.codes must be contiguous, and start at an even address")
    head_dim = keys.shape[-1]
    kv_format.require_head_dim(head_dim)
    dtype(f"{name}.scales", scales, [torch.float16 if kv_format.has_blocks else torch.float32])
    shape(
        f"{name}.scales", scales, (*codes.shape[:-1], kv_format.scale_count(head_dim)) if kv_format.has_blocks else ()
    )
    if scales.ndim and scales.shape[-1] > 1 and scales.stride(-1) != 1:
        raise InvalidInputError(f"each row of {name}.scales must be contiguous")


def writable_cache(name: str, keys: Cache) -> None:
    writable(name, keys if isinstance(keys, Tensor) else keys.codes)


def finite(name: str, value: Any, least: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or float(value) < least:
        bound = f", and at least {least:g}" if least > -math.inf else ""
        raise InvalidInputError(f"{name} must be a finite Python number{bound}, not {value!r}")
    return float(value)


def whole(name: str, value: Any) -> int:
    """Takes what flash-attn takes for an int: a NumPy integer too, or a tensor of one element, which is waited for."""
    if isinstance(value, (int, torch.SymInt)):  # operator.index would make torch.compile specialize on the value
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidInputError(f"{name} must be a whole number, not {value!r}") from None


def count(name: str, value: Any) -> int:
    if whole(name, value) < 0:
        raise InvalidInputError(f"{name} cannot be negative, and is {value}")
    return whole(name, value)


def window(window_size: Any) -> tuple[int, int]:
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise InvalidInputError(f"window_size must be (left, right), not {window_size!r}") from None
    if type(left) is int and type(right) is int:
        return left, right
    return whole("window_size", left), whole("window_size", right)
