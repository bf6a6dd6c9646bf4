"""The tensors of one append to a KV cache, in the one form that the plan and the reference both take."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from autotune_kernels.arithmetic import ceil_div
from autotune_kernels.kv_cache.quantized import QuantizedKV


@dataclass(frozen=True, kw_only=True)
class Rotary:
    """Turns the new keys, and the queries, as flash-attn 2 does: by their slot in the cache, left padding included."""

    cos: Tensor
    """[positions, rotary_dim / 2], with contiguous rows. Channels from rotary_dim on stay as they are."""
    sin: Tensor
    interleaved: bool
    """Whether channel 2i pairs with 2i + 1. Otherwise i pairs with i + rotary_dim / 2."""
    q: Tensor
    q_out: Tensor
    q_advances: bool
    """Whether query i stands i slots after the first new key, as with a causal or windowed mask, or all on it."""


@dataclass(frozen=True)
class Queries:
    """Of the rank of the new keys."""

    q: Tensor
    q_out: Tensor


@dataclass(frozen=True, kw_only=True)
class AppendCall:
    """A token whose place is outside the cache, or on a page or slot of -1, is skipped."""

    k_cache: Tensor | QuantizedKV
    """[batch, capacity, kv_heads, dim], or [pages, page_size, ...] with `block_table` or `slot_mapping`."""
    v_cache: Tensor | QuantizedKV | None
    k: Tensor
    """[batch, new tokens, kv_heads, dim], or packed as [tokens, kv_heads, dim], which is a batch of one."""
    v: Tensor | None
    cache_seqlens: Tensor | None = None
    """[batch]: the slot of each sequence's first new token. Without it, that is 0."""
    cache_batch_idx: Tensor | None = None
    block_table: Tensor | None = None
    slot_mapping: Tensor | None = None
    """[tokens], for a packed `k`: page * page_size + the slot in the page."""
    rotary: Rotary | None = None
    rotates_k: bool = False
    """Whether the keys and the queries take the Hadamard rotation, after any rotary embedding."""
    rotates_v: bool = False
    queries: Queries | None = None
    """Not with `rotary`, which has its own."""

    @property
    def any_queries(self) -> Rotary | Queries | None:
        return self.rotary or self.queries


class Sizes(NamedTuple):
    """All that the bound plan of a packed append must be told of a call."""

    cache_tokens: int
    q_len: int
    new_tokens: int


def token_bucket(tokens: int) -> int:
    """Rounds up to four significant bits: an engine's steps share a few grids, of which at most a ninth is idle."""
    step = 1 << max(tokens.bit_length() - 4, 0)
    return ceil_div(tokens, step) * step
