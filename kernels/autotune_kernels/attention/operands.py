"""Turns a call's tensors into the bundles that the kernels take."""

import math
from typing import Any

import torch
import triton.language as tl

from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.common.arguments import Cache, Lengths, Outputs, ScoreTerms, Strided
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.kv_cache.quantized import QuantizedKV
from autotune_kernels.op import Scratch

_VECTOR_BYTES = 16
_LONGEST_TILE = 1024
_CONSTANTS = {value: tl.constexpr(value) for value in (0, 1, 2, 4, 8, 16)}


def strided(
    data: Any, strides: tuple[int, ...], itemsize: int, *, reach: int = 0, interleaved: bool = False
) -> Strided:
    """`strides` are (batch, token, head, channel). `reach` is the most channels that a tile spans, if above usual."""
    batch, token, head, channel = strides
    alignment = math.gcd(_VECTOR_BYTES // itemsize, batch, token, head, channel if interleaved else 0)
    wide = max(token * _LONGEST_TILE, channel * max(reach, _LONGEST_TILE)) >= 2**31
    return Strided(data, batch, token, head, channel, _CONSTANTS[alignment], _CONSTANTS[wide], _CONSTANTS[interleaved])


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    # The stride of a dimension of one is arbitrary, and would make binaries differ for nothing.
    return tuple(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def token_rows(tensor: torch.Tensor, interleaved: bool = False) -> Strided:
    """[batch, tokens, heads, dim] or [tokens, heads, dim]; interleaved, [tokens, heads, dim / 32, 32]."""
    strides = _strides(tensor)[:-1] if interleaved else _strides(tensor)
    return strided(tensor, (0, *strides)[-4:], tensor.itemsize, interleaved=interleaved)


def _quantized_rows(tensor: torch.Tensor) -> Strided:
    """Codes or scales, in 16-bit words. Rows that lie end to end get a constant stride, which saves registers."""
    per_word = 2 // tensor.itemsize
    batch, token, head = (stride // per_word for stride in (0, *tensor.stride())[-4:-1])
    rows = strided(tensor, (batch, token, head, 1), 2)
    return rows._replace(token_stride=tl.constexpr(token)) if token * per_word == tensor.shape[-1] else rows


def cache(kv: torch.Tensor | QuantizedKV, interleaved: bool) -> Cache:
    if isinstance(kv, torch.Tensor):
        return Cache(token_rows(kv, interleaved), None, None)
    if kv.scales.dtype == torch.float32:
        return Cache(_quantized_rows(kv.codes), None, kv.scales)
    return Cache(_quantized_rows(kv.codes), _quantized_rows(kv.scales), None)


def with_constant_token_stride(cache: Cache) -> Cache:
    return cache._replace(rows=cache.rows._replace(token_stride=tl.constexpr(cache.rows.token_stride)))


def staging_scratch(heads: int, tokens: int, dim: int, dtype: torch.dtype) -> Strided:
    return strided(Scratch(heads * tokens * dim, dtype), (tokens * dim, dim, 0, 1), dtype.itemsize)


def suits_tma(rows: Strided) -> bool:
    """TMA moves aligned 16-byte steps."""
    if rows.alignment.value < 8 or rows.channel_stride != 1:
        return False
    return isinstance(rows.data, Scratch) or bool(rows.data.data_ptr() % _VECTOR_BYTES == 0 and rows.token_stride > 0)


def fits_one_descriptor(rows: Strided) -> bool:
    """A descriptor of a whole 16-bit tensor counts those steps in 32 bits."""
    if isinstance(rows.data, Scratch):
        return True
    return bool(sum(size * stride for size, stride in zip(rows.data.shape, rows.data.stride(), strict=True)) < 2**34)


def strided_parts(cache: Cache) -> list[Strided]:
    return [cache.rows] if cache.block_scales is None else [cache.rows, cache.block_scales]


def suits_async_copies(cache: Cache) -> bool:
    """They move at least 4 bytes. The kernels take the start to be as aligned as the strides are."""
    steps = [(2 * part.alignment.value, part.data.data_ptr()) for part in strided_parts(cache)]
    return cache.rows.channel_stride == 1 and all(step >= 4 and address % step == 0 for step, address in steps)


def lengths(call: AttentionCall) -> Lengths:
    return Lengths(
        call.cu_seqlens_q, call.cu_seqlens_k, call.seqused_k, call.cache_batch_idx, call.cache_leftpad, call.block_table
    )


def score_terms(call: AttentionCall) -> ScoreTerms:
    slopes = mask = None
    if call.alibi_slopes is not None:
        batch, head = _strides(call.alibi_slopes)
        slopes = strided(call.alibi_slopes, (batch, 0, head, 0), _VECTOR_BYTES)
    if call.mask is not None:
        batch, head, token, key = _strides(call.mask)
        mask = strided(call.mask, (batch, token, head, key), call.mask.itemsize, reach=call.mask.shape[-1])
    scale_first = bool(call.softcap) or slopes is not None or mask is not None or call.softmax_scale <= 0
    return ScoreTerms(float(call.softcap) or None, slopes, mask, _CONSTANTS[scale_first])


def outputs(problem: AttentionProblem, call: AttentionCall) -> Outputs:
    lse = None
    if call.lse is not None:
        batch, head, token = (0, *_strides(call.lse))[-3:]
        lse = strided(call.lse, (batch, token, head, 0), _VECTOR_BYTES)
    return Outputs(
        out=token_rows(call.out, problem.interleaved),
        lse=lse,
        sinks=call.sinks,
        factor=float(call.out_factor) if problem.dtype == "int8" else None,
        partials=None,
        partial_stats=None,
        rotates=_CONSTANTS[call.rotates_out],
    )


def with_partials(outputs: Outputs, rows: int, dim: int) -> Outputs:
    return outputs._replace(partials=Scratch(rows * dim, torch.float32), partial_stats=Scratch(rows * 2, torch.float32))
