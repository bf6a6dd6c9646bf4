"""Attention under `generate_batch`, transformers' continuous batching: each layer is one step over its paged pool."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache
from transformers.generation.continuous_batching import cache as paged_cache

from autotune.api.append import append_kv
from autotune.api.varlen import flash_attn_varlen_func
from autotune.transformers.windows import CAUSAL

_HAS_ALLOCATORS = hasattr(paged_cache, "ATTN_TYPE_TO_ALLOCATOR")  # from transformers 5.18
UPDATE_TAKES_THE_BATCH = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters  # from 5.19


class _Pool(NamedTuple):
    """A layer's part of transformers' cache."""

    group: int
    kind: str
    window: int | None
    pages: tuple[Tensor, Tensor] | None
    """None where the keys must be gathered: sliding layers keep theirs in a ring."""


def _pool(cache: Any, layer_idx: int) -> _Pool:
    if _HAS_ALLOCATORS:
        own = cache.layer_to_allocator[layer_idx]
        pages = own.get_cache_for_block_table(layer_idx) if own.supports_block_table else None
        kind = next(kind for kind, each in cache.cache_allocators.items() if each is own)
        return _Pool(own.index, kind, getattr(own, "sliding_window", None), pages)
    group, place = cache.layer_index_to_group_indices[layer_idx]
    if (window := cache.sliding_windows[layer_idx]) > 1:
        return _Pool(group, "sliding_attention", window, None)
    keys, values = (each[place].unflatten(0, (-1, cache.block_size)) for each in (cache.key_cache, cache.value_cache))
    return _Pool(group, "full_attention", None, (keys, values))


def takes_a_block_table(config: Any) -> bool:
    groups: Any = paged_cache.group_layers_by_attn_type(config)
    if _HAS_ALLOCATORS:
        return all(paged_cache.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table for kind in groups)
    return "sliding_attention" not in groups[1]


def is_read_in_place(cache: Any, layer_idx: int) -> bool:
    return _pool(cache, layer_idx).pages is not None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def paged_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, terms: dict[str, Any], batch: dict[str, Any]
) -> Tensor:
    """Takes [1, heads, tokens, dim] and returns [1, tokens, heads, dim]. `batch` is the model's keyword arguments."""
    cache, layer_idx = batch.get("cache") or batch["paged_cache"], module.layer_idx
    pool, cu_seqlens_q = _pool(cache, layer_idx), batch["cu_seq_lens_q"]
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    name = "max_length" if UPDATE_TAKES_THE_BATCH else "max_seqlen"
    cu_seqlens_k, max_seqlen_k = (
        each[pool.kind] if isinstance(each, dict) else each for each in (batch["cu_seq_lens_k"], batch[f"{name}_k"])
    )
    if pool.pages is None and "paged_cache" not in batch:  # in later releases, the model has gathered them
        if UPDATE_TAKES_THE_BATCH:
            k, v = (each[0].transpose(0, 1) for each in cache.update(key, value, layer_idx, dict(batch)))
        else:
            k, v = cache.update(key, value, layer_idx, batch["read_index"], batch["write_index"])

    # The layers of a group share their table. An index that does not rise starts another step.
    tables = vars(cache).setdefault("_autotune_tables", {})
    last_idx, table, slots = tables.get(pool.group, (layer_idx, None, None))
    if layer_idx <= last_idx:
        table, slots = _table_and_slots(pool, batch, cu_seqlens_k, max_seqlen_k, len(q))
    tables[pool.group] = layer_idx, table, slots

    if pool.pages is None:
        k, v = k[:, None], v[:, None]
    else:
        append_kv(*pool.pages, k, v, slots)
        k, v = pool.pages
    window = CAUSAL if pool.window is None else (pool.window - 1, 0)
    bounds = batch[f"{name}_q"], table.shape[1] * k.shape[1]
    out: Tensor = flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, *bounds, window_size=window, block_table=table, **terms
    )
    return out[None]


def _table_and_slots(
    pool: _Pool, batch: dict[str, Any], cu_seqlens_k: Tensor, max_seqlen_k: int, tokens: int
) -> tuple[Tensor, Tensor | None]:
    """Each sequence's pages, and the slot of each new token."""
    page_size = 1 if pool.pages is None else pool.pages[0].shape[1]
    if batch.get("block_table") is not None:
        table, cu_seqlens_q = batch["block_table"][pool.group], batch["cu_seq_lens_q"]
        token = torch.arange(tokens, dtype=torch.int32, device=table.device)
        sequence = torch.bucketize(token, cu_seqlens_q[1:-1], right=True)
        position = cu_seqlens_k.diff()[sequence] - (cu_seqlens_q[1:][sequence] - token)
        page = table[sequence, (position // page_size).clamp(0, table.shape[1] - 1)]
        return table, torch.where(token < cu_seqlens_q[-1], page * page_size + position % page_size, -1)
    steps = torch.arange(0, max_seqlen_k, page_size, dtype=torch.int32, device=cu_seqlens_k.device)
    first_keys = cu_seqlens_k[:-1, None] + steps
    if pool.pages is None:  # gathered keys are pages of one token
        return first_keys, None
    reads, writes = batch["read_index"][pool.group], batch["write_index"][pool.group]
    reads = reads if len(reads) else writes  # a batch of new prompts reads only what it writes
    return (reads[first_keys.clamp(max=len(reads) - 1)] // page_size).int(), writes
