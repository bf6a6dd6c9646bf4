"""Quantized keys or values, accepted wherever a tensor of them is."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.quant import codec, ggml
from autotune_kernels.quant.formats import BLOCK_SIZE, KV_FORMATS, UNQUANTIZED, KVFormat, kv_format_named

# Triton makes another binary, without pipelined loads, for a stride that 16 does not divide. Ours count 16-bit words.
_HEAD_ALIGNMENT_BYTES = 32


@dataclass(frozen=True, eq=False)
class QuantizedKV:
    """Stands for a tensor [..., head_dim]. Make one with `quantize_kv`, `zeros`, `from_fp8` or `from_ggml`.

    Indexing its leading dimensions gives views, as it does for a tensor. So does `[..., first:end]`, of whole blocks.
    """

    codes: Tensor
    scales: Tensor
    format: str

    @classmethod
    def zeros(cls, shape: Sequence[int], format: str, device: torch.device | str | None = None) -> QuantizedKV:
        """An empty cache, usually [batch, capacity, kv_heads, head_dim] or [pages, page_size, kv_heads, head_dim]."""
        if isinstance(device, torch.dtype):
            raise InvalidInputError(f"a QuantizedKV has a format and no dtype: give a device, not {device}")
        if not isinstance(shape, Iterable) or not all(isinstance(n, (numbers.Integral, torch.SymInt)) for n in shape):
            raise InvalidInputError(f"shape must be whole numbers, [..., head_dim], not {shape!r}")
        return allocate(shape, format, device, torch.zeros)

    @classmethod
    def from_fp8(cls, pool: Tensor, scale: float | Tensor = 1.0) -> QuantizedKV:
        """Wraps fp8 numbers that stand for `pool * scale`. Appends write to `pool` itself."""
        names = [name for name, dtype in codec.FP8_DTYPES.items() if isinstance(pool, Tensor) and pool.dtype == dtype]
        if not names:
            raise InvalidInputError(f"from_fp8 takes a float8_e4m3fn or float8_e5m2 tensor, not {describe_value(pool)}")
        checked_format(names[0], pool.shape)
        if pool.stride(-1) != 1 or any(stride % 2 for stride in pool.stride()[:-1]):
            raise InvalidInputError(f"an fp8 pool needs contiguous rows at even offsets, not strides {pool.stride()}")
        if not isinstance(scale, Tensor):
            if not (isinstance(scale, numbers.Real) and 0 < float(scale) < float("inf")):
                raise InvalidInputError(f"an fp8 scale must be positive and finite, not {scale!r}")
            scale = torch.full((), scale, dtype=torch.float32, device=pool.device)
        if scale.numel() != 1:
            raise InvalidInputError(f"an fp8 cache has one scale, not a tensor of shape {tuple(scale.shape)}")
        return cls(pool.view(torch.uint8), scale.to(pool.device, torch.float32).reshape(()), names[0])

    @classmethod
    def from_ggml(cls, blocks: Tensor, format: str) -> QuantizedKV:
        """Copies uint8 rows of ggml's blocks, [..., bytes a row]."""
        kv_format = _ggml_format(format)
        if not isinstance(blocks, Tensor) or blocks.dtype != torch.uint8 or blocks.ndim == 0:
            raise InvalidInputError(f"from_ggml takes a uint8 tensor [..., bytes a row], not {describe_value(blocks)}")
        block_bytes = kv_format.row_bytes(BLOCK_SIZE)
        if blocks.shape[-1] % block_bytes:
            raise InvalidInputError(
                f"a row of {blocks.shape[-1]} bytes is not a whole number of {format} blocks, of {block_bytes} each"
            )
        shape = (*blocks.shape[:-1], blocks.shape[-1] // block_bytes * BLOCK_SIZE)
        cache = allocate(shape, format, blocks.device, torch.empty)
        codes, scales = ggml.split_blocks(blocks, kv_format)
        cache.codes.copy_(codes)
        cache.scales.copy_(scales)
        return cache

    def to_ggml(self) -> Tensor:
        """A copy as ggml's blocks: uint8 [..., bytes a row]."""
        return ggml.join_blocks(self.codes, self.scales, _ggml_format(self.format))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InvalidInputError(f"dequantize takes a floating-point dtype, such as torch.float16, not {dtype!r}")
        values = codec.decode(self.codes, self.scales, KV_FORMATS[self.format])
        return values.to(dtype).contiguous()

    @property
    def shape(self) -> torch.Size:
        head_dim = self.codes.shape[-1] * 8 // KV_FORMATS[self.format].code_bits
        return torch.Size((*self.codes.shape[:-1], head_dim))

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def __getitem__(self, index: Any) -> QuantizedKV:
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) == 2 and parts[0] is Ellipsis and isinstance(parts[1], slice):
            return _columns(self, parts[1])
        if any(part is Ellipsis for part in parts) or sum(part is not None for part in parts) >= self.ndim:
            raise IndexError("index the leading dimensions of a QuantizedKV, or cut its rows with [..., first:end]")
        return map_rows(self, lambda rows: rows[(*parts, slice(None))])

    def __repr__(self) -> str:
        return f"QuantizedKV(shape={tuple(self.shape)}, format={self.format!r}, device='{self.device}')"


def _columns(cache: QuantizedKV, channels: slice) -> QuantizedKV:
    kv_format, (first, end, step) = KV_FORMATS[cache.format], channels.indices(cache.shape[-1])
    kv_format.require_columns()
    multiple = kv_format.head_dim_multiple
    if step != 1 or first >= end or first % multiple or end % multiple:
        raise IndexError(f"cut a row of {cache.format} at multiples of {multiple} and with no step, not as {channels}")
    codes, scales = cache.codes[..., kv_format.code_bytes(first) : kv_format.code_bytes(end)], cache.scales
    if kv_format.has_blocks:
        scales = scales[..., kv_format.scale_count(first) : kv_format.scale_count(end)]
    return QuantizedKV(codes, scales, cache.format)


def map_rows(cache: QuantizedKV, function: Callable[[Tensor], Tensor]) -> QuantizedKV:
    """Applies a function of the leading dimensions, such as a transpose, to codes and scales alike."""
    scales = function(cache.scales) if KV_FORMATS[cache.format].has_blocks else cache.scales
    return QuantizedKV(function(cache.codes), scales, cache.format)


def write_rows(cache: Tensor | QuantizedKV, index: Any, values: Tensor) -> None:
    """`cache[index] = values` in plain PyTorch, for a cache of any format."""
    if isinstance(cache, Tensor):
        cache[index] = values.to(cache.dtype)
    elif (kv_format := KV_FORMATS[cache.format]).has_blocks:
        cache.codes[index], cache.scales[index] = codec.encode_blocks(values, kv_format)
    else:
        cache.codes[index] = codec.encode_fp8(values, kv_format, cache.scales)


def format_of(cache: Tensor | QuantizedKV) -> str:
    return UNQUANTIZED if isinstance(cache, Tensor) else cache.format


def allocate(
    shape: Sequence[int], format: str, device: torch.device | str | None, fill: Callable[..., Tensor]
) -> QuantizedKV:
    kv_format = checked_format(format, shape)
    *leading, head_dim = shape

    def rows(width: int, dtype: torch.dtype) -> Tensor:
        if len(leading) != 3 or leading[1] == 1:  # pages of one token would be mostly padding
            return fill((*leading, width), dtype=dtype, device=device)
        # Head-major, because decode streams the rows of one head.
        batch, tokens, heads = leading
        # No more padding than the strides need: in SDPA's layout, this dimension holds a few heads.
        step = next(step for step in (1, 2, 4, 8, 16) if step * width * dtype.itemsize % _HEAD_ALIGNMENT_BYTES == 0)
        padded_tokens = (tokens + step - 1) // step * step
        return fill((batch, heads, padded_tokens, width), dtype=dtype, device=device).transpose(1, 2)[:, :tokens]

    codes = rows(kv_format.code_bytes(head_dim), torch.uint8)
    if kv_format.has_blocks:
        return QuantizedKV(codes, rows(kv_format.scale_count(head_dim), torch.float16), format)
    return QuantizedKV(codes, torch.ones((), dtype=torch.float32, device=device), format)


def checked_format(format: str, shape: Sequence[int]) -> KVFormat:
    kv_format = kv_format_named(format)
    if format == UNQUANTIZED:
        raise InvalidInputError(f"KV format {format} is a plain tensor: pass the tensor itself")
    if len(shape) == 0 or shape[-1] < 1 or any(size < 0 for size in shape):
        raise InvalidInputError(f"keys and values have a shape [..., head_dim], not {tuple(shape)}")
    kv_format.require_head_dim(shape[-1])
    return kv_format


def _ggml_format(format: str) -> KVFormat:
    kv_format = kv_format_named(format)
    if not kv_format.has_blocks:
        raise InvalidInputError(f"KV format {format} has no ggml blocks")
    return kv_format


def describe_value(value: object) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
