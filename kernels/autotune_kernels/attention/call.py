"""The tensors of one attention call, in the one form that plans and the reference both take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from autotune_kernels.kv_cache.quantized import QuantizedKV


@dataclass(frozen=True, kw_only=True)
class AttentionCall:
    """Causality, the window and the bounds on the lengths are in the problem that goes with it.

    q, k, v, out, lse and mask may have any strides, but a row of quantized codes is contiguous and starts at an even
    address. The other tensors are contiguous in their last dimension. Lengths and indices are int32.
    """

    q: Tensor
    """[batch, q_len, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`.

    In an interleaved problem q, k, v and out are [tokens, heads, dim / 32, 32].
    """
    k: Tensor | QuantizedKV
    """[batch, capacity, kv_heads, dim]; [tokens, ...] with `cu_seqlens_k`; [pages, page_size, ...] if paged."""
    v: Tensor | QuantizedKV
    out: Tensor
    softmax_scale: float
    """In an int8 problem, the whole factor on the integer product of q and k."""
    lse: Tensor | None = None
    """fp32 [batch, heads, q_len], or [heads, tokens]. It counts the sink, and is +inf for a row that sees nothing."""

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    """With a block table, it gives lengths only."""
    seqused_k: Tensor | None = None
    """[batch]: where each sequence's keys end. Without it or `cu_seqlens_k`, they fill the `capacity`."""
    appended: int = 0
    """Added to `seqused_k`."""
    capacity: int = 0
    """The most keys that a sequence has room for, where the problem's seqlen is only a hint. With more it gets NaN."""
    cache_batch_idx: Tensor | None = None
    cache_leftpad: Tensor | None = None
    """[batch]: where each sequence's keys start."""
    block_table: Tensor | None = None
    indices: Tensor | None = None
    """int32 or int64 [batch, q_len, top_k]: a query sees only these slots of its sequence, once for each mention."""
    top_left: bool = False
    """Query i stands at key position i, as in SDPA. Otherwise the last query stands at the last key."""

    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    """fp32 [batch, heads], possibly expanded. The bias is -slope * |query position - key position|."""
    mask: Tensor | None = None
    """[batch, heads, q_len, seqlen], possibly expanded: bool (True attends) or a float that is added."""
    sinks: Tensor | None = None
    """[heads], of any float type: the logit of one more key, whose value is zero."""

    rotates_out: bool = False
    """Whether the output takes the Hadamard rotation, which undoes that of the values."""
    out_factor: float = 1.0
    """Multiplies the output of an int8 problem. An int8 `out` is then rounded to nearest and cut to ±127."""
    num_splits: int = 0
    """Overrides the config's KV splits where it is positive."""
