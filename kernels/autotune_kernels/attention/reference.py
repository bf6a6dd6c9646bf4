"""Attention in plain PyTorch, with every feature of a call: what the kernels are held to, and what CPU tensors get."""

import itertools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.kv_cache.quantized import QuantizedKV
from autotune_kernels.quant.rotation import hadamard

_Index = tuple[Tensor | slice, ...]

INT8_MAX = 127
_CHUNK_ELEMENTS = 2**24
"""About the most that one chunk's keys, or its scores, may hold."""


@dataclass(frozen=True)
class Rows:
    """Some query rows of some sequences."""

    sequences: Tensor
    """[n, 1]"""
    rows: Tensor
    """[n, r], counted within each sequence. A row past its sequence's end is padding."""


def as_called(problem: AttentionProblem, call: AttentionCall) -> AttentionProblem:
    """With the call's real sizes in place of its bounds, or a step's buckets. It waits for the device."""
    if call.cu_seqlens_q is not None:
        problem = replace(problem, batch=len(call.cu_seqlens_q) - 1, q_len=max(int(call.cu_seqlens_q.diff().max()), 1))
    capacity = call.capacity or problem.seqlen
    if problem.is_step and call.block_table is not None:
        capacity = call.block_table.shape[1] * call.k.shape[1]
    return replace(problem, seqlen=min(max(int(_claimed_keys(problem, call).max()), 1), capacity))


def attention_reference(problem: AttentionProblem, call: AttentionCall) -> tuple[Tensor, Tensor]:
    """New fp32 tensors shaped like `call.out` and `call.lse`, which stay untouched. For an int8 `out` it is rounded."""
    problem, device = as_called(problem, call), call.q.device
    sequences = torch.arange(problem.batch, device=device)[:, None]
    chosen = Rows(sequences, torch.arange(problem.q_len, device=device).expand(problem.batch, -1))
    out, lse = attend(problem, call, chosen, torch.float32)
    if call.out.dtype == torch.int8:
        out = out.round()
    if call.cu_seqlens_q is None:
        return out.reshape(call.out.shape), lse.transpose(1, 2)
    is_real = chosen.rows < query_counts(problem, call)[:, None]
    tokens = query_index(call, chosen)[0][is_real]
    packed_out = out.new_zeros(call.q.shape[0], *out.shape[2:]).index_put_((tokens,), out[is_real])
    packed_lse = lse.new_full(packed_out.shape[:2], math.inf).index_put_((tokens,), lse[is_real])
    return packed_out.reshape(call.out.shape), packed_lse.T


def attend(
    problem: AttentionProblem, call: AttentionCall, chosen: Rows, precision: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The fp32 output [n, r, heads, dim] and log-sum-exp [n, r, heads], computed in `precision`.

    int8 stands for exact products with probabilities rounded to 0..127 of the row's largest.
    """
    count, row_count = chosen.rows.shape
    out = torch.zeros(count, row_count, problem.heads, problem.v_head_dim, dtype=torch.float32, device=call.q.device)
    lse = torch.full_like(out[..., 0], math.inf)
    if call.q.numel() == 0:
        return out, lse
    starts, ends = key_bounds(problem, call)
    first_position = starts if call.top_left else ends - query_counts(problem, call)
    if (left := problem.reach[0]) != UNBOUNDED:  # an engine frees the pages before a window
        starts = starts.maximum(first_position - left)
    slots = torch.arange(int(ends.max()), device=out.device)
    dtype = precision if precision.is_floating_point else torch.float32

    keys_in_chunk = _CHUNK_ELEMENTS // max(len(slots), 1)
    row_step = min(row_count, max(1, keys_in_chunk // problem.group_size))
    heads_in_chunk = max(1, keys_in_chunk // max(problem.head_dim, problem.v_head_dim, row_step * problem.group_size))
    for some, kv_heads in itertools.product(
        _slices(count, max(1, heads_in_chunk // problem.kv_heads)), _slices(problem.kv_heads, heads_in_chunk)
    ):
        sequences = chosen.sequences[some]
        heads = slice(kv_heads.start * problem.group_size, kv_heads.stop * problem.group_size)
        is_key = (slots >= starts[sequences]) & (slots < ends[sequences])  # [n, keys]
        if call.indices is not None:
            pages = _key_index(call, sequences, slots, is_key)[0]
            is_key &= (pages >= 0) & (pages < call.k.shape[0])
        index: _Index = (*_key_index(call, sequences, slots, is_key), kv_heads)
        k, v = (_gather(cache, index, is_key, dtype) for cache in (call.k, call.v))  # [n, kv_heads, keys, dim]
        for rows in _slices(row_count, row_step):
            chunk = Rows(sequences, chosen.rows[some, rows])
            offsets = (slots - (first_position[sequences] + chunk.rows)[..., None])[:, None]  # [n, 1, r, keys]
            scores = _add_bias(call, _scores(call, chunk, heads, k), chunk, heads, offsets)
            if call.indices is not None:
                scores = _only_listed(call.indices[sequences, chunk.rows], scores)
            scores = scores.masked_fill(~(is_key[:, None, None] & _in_reach(problem, offsets)), -math.inf)
            chunk_out, chunk_lse = _weigh(scores, None if call.sinks is None else call.sinks[heads], v, precision)
            out[some, rows, heads], lse[some, rows, heads] = chunk_out.transpose(1, 2), chunk_lse.transpose(1, 2)
    overflows = (_claimed_keys(problem, call) > ends)[chosen.sequences[:, 0]]
    out[overflows] = lse[overflows] = math.nan
    out = hadamard(out) if call.rotates_out else out * call.out_factor
    return (out.clamp(-INT8_MAX, INT8_MAX) if call.out.dtype == torch.int8 else out), lse


def query_counts(problem: AttentionProblem, call: AttentionCall) -> Tensor:
    if call.cu_seqlens_q is None:
        return torch.full((problem.batch,), problem.q_len, device=call.q.device)
    return call.cu_seqlens_q.diff().long()


def query_index(call: AttentionCall, chosen: Rows) -> tuple[Tensor, ...]:
    """Picks [n, r, heads, ...] out of q or out. Padding gets some other row."""
    if call.cu_seqlens_q is None:
        return chosen.sequences, chosen.rows
    return ((call.cu_seqlens_q[chosen.sequences] + chosen.rows).clamp(max=call.q.shape[0] - 1),)


def key_bounds(problem: AttentionProblem, call: AttentionCall) -> tuple[Tensor, Tensor]:
    """The slots at which each sequence's keys start and end."""
    ends = _claimed_keys(problem, call)
    if call.cu_seqlens_k is not None and call.block_table is None:
        ends = ends.minimum(call.cu_seqlens_k.diff())
    starts = torch.zeros_like(ends) if call.cache_leftpad is None else call.cache_leftpad.long()
    return starts, ends.clamp(0, problem.seqlen)


def _claimed_keys(problem: AttentionProblem, call: AttentionCall) -> Tensor:
    if call.seqused_k is not None:
        return call.seqused_k.long() + call.appended
    if call.cu_seqlens_k is not None:
        return call.cu_seqlens_k.diff().long()
    return torch.full((problem.batch,), call.capacity or problem.seqlen, device=call.q.device)


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _key_index(call: AttentionCall, sequences: Tensor, slots: Tensor, is_key: Tensor) -> tuple[Tensor, ...]:
    """Picks [n, keys, kv_heads, ...] out of k or v. Unused slots get the very first row."""
    index: tuple[Tensor, ...]
    if call.block_table is not None:
        page_size = call.k.shape[1]
        index = (call.block_table[sequences, slots // page_size], slots % page_size)
    elif call.cu_seqlens_k is not None:
        index = (call.cu_seqlens_k[sequences] + slots,)
    else:
        index = (sequences if call.cache_batch_idx is None else call.cache_batch_idx[sequences], slots)
    return tuple(torch.where(is_key, part.long(), 0) for part in index)


def _gather(cache: Tensor | QuantizedKV, index: _Index, is_key: Tensor, dtype: torch.dtype) -> Tensor:
    rows = cache[index]
    values = rows.flatten(3).to(dtype) if isinstance(rows, Tensor) else rows.dequantize(dtype)
    # An unused slot may hold NaN, which a probability of zero would not cancel.
    return values.masked_fill_(~is_key[..., None, None], 0).transpose(1, 2)


def _grouped_matmul(per_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """[n, heads, r, a] times [n, kv_heads, a, b], without repeating the KV heads."""
    count, heads, rows, inner = per_head.shape
    kv_heads = per_kv_head.shape[1]
    product = per_head.reshape(count, kv_heads, heads // kv_heads * rows, inner) @ per_kv_head
    return product.reshape(count, heads, rows, per_kv_head.shape[-1])


def _scores(call: AttentionCall, chunk: Rows, heads: slice, k: Tensor) -> Tensor:
    index: _Index = (*query_index(call, chunk), heads)
    q = call.q[index].flatten(3).to(k.dtype).transpose(1, 2)
    scores = _grouped_matmul(q * call.softmax_scale, k.mT)  # [n, heads, r, keys]
    return torch.tanh(scores / call.softcap) * call.softcap if call.softcap else scores


def _add_bias(call: AttentionCall, scores: Tensor, chunk: Rows, heads: slice, offsets: Tensor) -> Tensor:
    if call.alibi_slopes is not None:
        scores = scores - call.alibi_slopes[chunk.sequences[:, 0], heads, None, None] * offsets.abs()
    if call.mask is not None:
        mask = call.mask[chunk.sequences, heads, chunk.rows, : scores.shape[-1]].transpose(1, 2)
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores


def _only_listed(indices: Tensor, scores: Tensor) -> Tensor:
    """A key counts as often as the [n, r, top_k] indices name it."""
    keys = scores.shape[-1]
    places = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    ones = torch.ones_like(places, dtype=torch.float32)
    mentions = ones.new_zeros(*places.shape[:2], keys + 1).scatter_add_(2, places, ones)[:, None, :, :keys]
    return torch.where(mentions > 0, scores + mentions.log(), -math.inf)


def _in_reach(problem: AttentionProblem, offsets: Tensor) -> Tensor:
    left, right = problem.reach
    return ((offsets >= -left) | (left == UNBOUNDED)) & ((offsets <= right) | (right == UNBOUNDED))


def _weigh(scores: Tensor, sinks: Tensor | None, v: Tensor, precision: torch.dtype) -> tuple[Tensor, Tensor]:
    """The softmax, and its product with the values."""
    key_count = scores.shape[-1]
    scores = scores.float()
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    lse = scores.logsumexp(-1, keepdim=True)
    is_empty = lse == -math.inf
    weights = scores.softmax(-1).masked_fill_(is_empty, 0)[..., :key_count]
    if precision == torch.int8 and key_count:
        step = weights.amax(-1, keepdim=True).masked_fill_(is_empty, 1) / INT8_MAX
        weights = (weights / step).round() * step
    return _grouped_matmul(weights.to(v.dtype), v).float(), lse.masked_fill(is_empty, math.inf).squeeze(-1)
