"""A problem's inputs, as a call to the public function that a user would make it with."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

import autotune
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.kv_cache.quantized import QuantizedKV, map_rows


def public_call(problem: AttentionProblem, call: AttentionCall) -> Callable[[], Tensor]:
    """The result allocates its output, as the peers do, and returns it in the layout of `call.out`."""
    if problem.dtype == "int8":
        return _int8_call(problem, call)
    if problem.bias == "mask":
        return _masked_call(problem, call)
    shared: dict[str, Any] = {
        "softmax_scale": call.softmax_scale,
        "causal": problem.causal,
        "window_size": problem.window or (UNBOUNDED, UNBOUNDED),
        "softcap": call.softcap,
        "alibi_slopes": call.alibi_slopes,
        "sinks": call.sinks,
    }
    if call.cu_seqlens_q is not None:
        lengths = (call.cu_seqlens_q, call.cu_seqlens_k, *bounds(problem, call))
        shared |= {"block_table": call.block_table, "seqused_k": call.seqused_k}
        return functools.partial(autotune.flash_attn_varlen_func, call.q, call.k, call.v, *lengths, **shared)
    if call.seqused_k is not None or call.indices is not None:
        shared |= {"block_table": call.block_table, "cache_seqlens": call.seqused_k, "max_seqlen": problem.seqlen}
        return functools.partial(
            autotune.flash_attn_with_kvcache, call.q, call.k, call.v, **shared, indices=call.indices
        )
    return functools.partial(autotune.flash_attn_func, call.q, call.k, call.v, **shared)


def bounds(problem: AttentionProblem, call: AttentionCall) -> tuple[int, int]:
    """`max_seqlen_q` and `max_seqlen_k`. A step's are those of its sequences and its block table."""
    if not problem.is_step:
        return problem.q_len, problem.seqlen
    assert call.block_table is not None
    return max(queries for queries, _ in problem.sequences), call.block_table.shape[1] * call.k.shape[1]


def _int8_call(problem: AttentionProblem, call: AttentionCall) -> Callable[[], Tensor]:
    q, k, cu_seqlens = call.q, call.k, call.cu_seqlens_q
    if q.shape != k.shape or problem.window:
        raise UnsupportedError("int8_attention takes one packed QKV tensor, and no window")
    assert isinstance(k, Tensor)
    assert cu_seqlens is not None
    parts = q.as_strided((3, *q.shape), (k.storage_offset() - q.storage_offset(), *q.stride()))
    run = functools.partial(
        autotune.int8_attention,
        parts.movedim(1, 3) if problem.interleaved else parts.movedim(0, 2),
        cu_seqlens,
        problem.seqlen,
        qk_scale=call.softmax_scale,
        v_scale=call.out_factor,
        out_scale=1.0,
        interleaved=problem.interleaved,
        causal=problem.causal,
    )
    return (lambda: run().movedim(2, 0)) if problem.interleaved else run


def _masked_call(problem: AttentionProblem, call: AttentionCall) -> Callable[[], Tensor]:
    is_causal = problem.causal and problem.q_len > 1
    extras = (problem.window, problem.softcap, problem.sinks, problem.page_size, problem.min_seqlen)
    if any(extras) or (is_causal and problem.q_len != problem.seqlen):
        raise UnsupportedError("only scaled_dot_product_attention takes a mask, and it cannot express the rest")
    k, v = (_heads_first(cache) for cache in (call.k, call.v))
    q = call.q.transpose(1, 2)
    return lambda: autotune.scaled_dot_product_attention(
        q, k, v, call.mask, is_causal=is_causal, scale=call.softmax_scale, enable_gqa=True
    ).transpose(1, 2)


def _heads_first(cache: Tensor | QuantizedKV) -> Tensor | QuantizedKV:
    return cache.transpose(1, 2) if isinstance(cache, Tensor) else map_rows(cache, lambda rows: rows.transpose(1, 2))
