"""PyTorch's attention: three back ends of SDPA, and FlexAttention. Each gets the fastest form that it has."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from autotune.bench.runner import Runner
from autotune.ops.attention.padding import PaddedBatch, is_ragged
from autotune.ops.attention.refusals import plain_tensors, refuse
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem

_MASK_ALIGNMENT = 16
_CAUSAL_FROM_BOTTOM_RIGHT = 2


def cudnn(problem: AttentionProblem, call: AttentionCall) -> Runner:
    refuse(problem, "softcap", "sinks", "alibi", "top_k", "latent")
    return _sdpa(SDPBackend.CUDNN_ATTENTION, PaddedBatch.of(problem, call), call)


def flash(problem: AttentionProblem, call: AttentionCall) -> Runner:
    refuse(problem, "softcap", "sinks", "alibi", "mask", "top_k", "latent")
    if not _needs_mask(problem) and not is_ragged(problem):
        return _sdpa(SDPBackend.FLASH_ATTENTION, PaddedBatch.of(problem, call), call)
    # The op below SDPA takes packed sequences, windows, and queries aligned with the last key.
    q, k, v = plain_tensors(call)
    cu_seqlens_q, cu_seqlens_k, seqused_k = call.cu_seqlens_q, call.cu_seqlens_k, None
    if is_ragged(problem) and cu_seqlens_q is None:
        q, k, v = (part.flatten(0, 1) for part in (q, k, v))
        steps = torch.arange(problem.batch + 1, dtype=torch.int32, device=q.device)
        cu_seqlens_q, cu_seqlens_k, seqused_k = steps * problem.q_len, steps * problem.seqlen, call.seqused_k
    left, right = problem.window or (None, None)
    run = functools.partial(
        torch.ops.aten._flash_attention_forward.default,
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, problem.q_len, problem.seqlen, 0.0),
        *(problem.causal and not problem.window, False),
        scale=call.softmax_scale,
        window_size_left=left,
        window_size_right=right,
        seqused_k=seqused_k,
    )
    return Runner(lambda: run()[0], lambda out: out.reshape(call.out.shape))


def efficient(problem: AttentionProblem, call: AttentionCall) -> Runner:
    refuse(problem, "softcap", "sinks", "alibi", "top_k")
    if is_ragged(problem) and call.cu_seqlens_q is not None and not problem.window:
        q, k, v = plain_tensors(call)
        k, v = (part.repeat_interleave(problem.group_size, 1) for part in (k, v))
        run = functools.partial(
            torch.ops.aten._efficient_attention_forward.default,
            *(q[None], k[None], v[None], None, call.cu_seqlens_q, call.cu_seqlens_k, problem.q_len, problem.seqlen),
            *(0.0, _CAUSAL_FROM_BOTTOM_RIGHT if problem.causal else 0),
            scale=call.softmax_scale,
        )
        return Runner(lambda: run()[0], lambda out: out[0])
    return _sdpa(SDPBackend.EFFICIENT_ATTENTION, PaddedBatch.of(problem, call), call, takes_groups=False)


def _needs_mask(problem: AttentionProblem) -> bool:
    """Whether SDPA's own `is_causal`, which aligns the first query with the first key, falls short."""
    if problem.q_len == 1:
        return is_ragged(problem)
    if problem.window:
        return True
    if problem.causal:  # it hides the padding too, if each sequence has as many queries as keys
        return problem.q_len != problem.seqlen or (is_ragged(problem) and not problem.varlen)
    return is_ragged(problem)


def _sdpa(backend: SDPBackend, batch: PaddedBatch, call: AttentionCall, *, takes_groups: bool = True) -> Runner:
    problem, q, k, v = batch.problem, batch.q, batch.k, batch.v
    mask = None
    if call.mask is not None:
        mask = _additive(batch.visibility() & call.mask[:, :1], q.dtype)
    elif _needs_mask(problem):
        mask = _additive(batch.visibility(), q.dtype)
    is_causal = mask is None and problem.causal and problem.q_len > 1
    if not takes_groups and problem.q_len == 1:  # a group's heads pass for query tokens
        q = q.reshape(problem.batch, problem.kv_heads, problem.group_size, -1)
    elif not takes_groups and problem.group_size > 1:
        k, v = (part.repeat_interleave(problem.group_size, 1) for part in (k, v))
    if mask is not None:
        mask = mask.expand(-1, -1, q.shape[2], -1)

    def run() -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q, k, v, mask, is_causal=is_causal, scale=call.softmax_scale, enable_gqa=q.shape[1] != k.shape[1]
            )

    return Runner(run, lambda out: batch.unpack(out.reshape(*batch.q.shape[:3], -1)))


def _additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """In the dtype and alignment that SDPA would otherwise convert it to in each call."""
    keys = seen.shape[-1]
    rows = seen.new_zeros(*seen.shape[:-1], math.ceil(keys / _MASK_ALIGNMENT) * _MASK_ALIGNMENT, dtype=dtype)
    return rows[..., :keys].masked_fill_(~seen, -math.inf)


def flex(problem: AttentionProblem, call: AttentionCall) -> Runner:
    from torch.nn.attention.flex_attention import create_block_mask

    refuse(problem, "sinks", "top_k")
    batch, mask, slopes, softcap = PaddedBatch.of(problem, call), call.mask, call.alibi_slopes, call.softcap

    def sees(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = batch.sees(sequence, query, key)
        return seen if mask is None else seen & mask[sequence, 0, query, key]

    def score(value: Tensor, sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if softcap:
            value = torch.tanh(value / softcap) * softcap
        return value if slopes is None else value - slopes[sequence, head] * batch.offset(sequence, query, key).abs()

    block_mask = None
    if problem.reach != (UNBOUNDED, UNBOUNDED) or is_ragged(problem) or mask is not None:
        sizes = (batch.q.shape[2], batch.k.shape[2])
        block_mask = create_block_mask(sees, problem.batch, None, *sizes, device=batch.q.device)
    run = functools.partial(
        _compiled_flex(problem),
        *(batch.q, batch.k, batch.v, score if softcap or slopes is not None else None, block_mask),
        scale=call.softmax_scale,
        enable_gqa=problem.group_size > 1,
    )
    return Runner(run, batch.unpack)


@functools.lru_cache(1)
def _compiled_flex(problem: AttentionProblem) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()  # past its limit of shapes, torch.compile gives up
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)
