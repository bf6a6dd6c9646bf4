"""An append in plain PyTorch: what the kernel is held to, and what CPU tensors get."""

import torch
from torch import Tensor

from autotune_kernels.kv_cache.append_call import AppendCall, Rotary
from autotune_kernels.kv_cache.quantized import write_rows
from autotune_kernels.quant.rotation import hadamard


def append_reference(call: AppendCall) -> None:
    """Writes the caches, and the rotated queries, in place."""
    k, v, queries = call.k, call.v, call.any_queries
    q = queries.q if queries else None
    cache_batch, cache_tokens = call.k_cache.shape[:2]
    if call.slot_mapping is not None:
        rows, slots = call.slot_mapping.long() // cache_tokens, call.slot_mapping.long() % cache_tokens
    else:
        if k.ndim == 3:
            k, v = k[None], None if v is None else v[None]
        starts = k.new_zeros(len(k), dtype=torch.long) if call.cache_seqlens is None else call.cache_seqlens.long()
        positions = starts[:, None] + torch.arange(k.shape[1], device=k.device)
        rows, slots = _places(call, positions)
        if rotary := call.rotary:
            steps = torch.arange(rotary.q.shape[1], device=k.device) * rotary.q_advances
            q, k = _turn(rotary.q, starts[:, None] + steps, rotary), _turn(k, positions, rotary)
    if queries and q is not None:
        queries.q_out.copy_(hadamard(q) if call.rotates_k else q)
    is_live = (rows >= 0) & (rows < cache_batch) & (slots < cache_tokens)
    index = (rows[is_live], slots[is_live])
    write_rows(call.k_cache, index, (hadamard(k) if call.rotates_k else k)[is_live])
    if v is not None and call.v_cache is not None:
        write_rows(call.v_cache, index, (hadamard(v) if call.rotates_v else v)[is_live])


def _places(call: AppendCall, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cache's first two indices for each new token. The first is -1 where there is no place."""
    if call.block_table is not None:
        page_size, width = call.k_cache.shape[1], call.block_table.shape[1]
        entries, slots = positions // page_size, positions % page_size
        rows = call.block_table.long().gather(1, entries.clamp(0, width - 1)).masked_fill(entries >= width, -1)
    elif call.cache_batch_idx is not None:
        rows, slots = call.cache_batch_idx.long()[:, None], positions
    else:
        rows, slots = torch.arange(len(positions), device=positions.device)[:, None], positions
    return torch.where(positions < 0, -1, rows), slots


def _turn(values: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    positions = positions.clamp(0, len(rotary.cos) - 1)
    cos, sin = (table[positions].float().unsqueeze(-2) for table in (rotary.cos, rotary.sin))
    half = cos.shape[-1]
    first, second = slice(0, half), slice(half, 2 * half)
    if rotary.interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    rotated = values.clone()
    rotated[..., first] = values[..., first] * cos - values[..., second] * sin
    rotated[..., second] = values[..., second] * cos + values[..., first] * sin
    return rotated
