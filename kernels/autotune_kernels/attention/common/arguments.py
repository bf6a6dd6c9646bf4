"""The bundles in which the attention kernels take their arguments.

Named tuples are passed at run time, with their None members compiled away. Dataclasses are compile-time constants.
Lengths travel outside the tuples, because Triton specializes a binary on every integer inside one.
A tuple that holds a tuple has a constant or a None after it: Triton 3.6 otherwise forgets the inner tuple's constants.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

PAGE_RUN = 16


class Strided(NamedTuple):
    """A [batch, token, head, channel] tensor. Strides count elements; the batch of a paged cache is the page."""

    data: Any
    batch_stride: Any
    token_stride: Any
    head_stride: Any
    channel_stride: Any
    alignment: Any
    """Constant: a number that divides the strides. Triton by itself notices only 16."""
    wide: Any
    """Constant: whether offsets within one tile need 64 bits."""
    interleaved: Any
    """Constant: whether channels come in runs of 32, `channel_stride` apart."""


class Cache(NamedTuple):
    """K or V. Quantized codes are addressed as 16-bit words."""

    rows: Any
    block_scales: Any
    tensor_scale: Any


class Lengths(NamedTuple):
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    seqused_k: Any
    cache_batch_idx: Any
    cache_leftpad: Any
    block_table: Any


class ScoreTerms(NamedTuple):
    softcap: Any
    alibi_slopes: Any
    mask: Any
    scale_first: Any
    """Constant: whether scores are scaled before the softmax, which otherwise folds the scale into its exponent."""


class Outputs(NamedTuple):
    out: Any
    lse: Any
    sinks: Any
    factor: Any
    partials: Any
    """fp32 [places, v_head_dim]: each piece's weighted sum of values, not yet normalized."""
    partial_stats: Any
    """fp32 [places, 2]: each piece's largest score and sum of weights."""
    rotates: Any
    """Constant: whether the output takes the Hadamard rotation."""


class Sizes(NamedTuple):
    """A split-KV kernel's integer arguments. Bundled on the device."""

    q_len: Any
    seqlen: Any
    appended: Any
    window_left: Any
    window_right: Any
    table_stride: Any
    kv_heads: Any
    first_head: Any
    sections: Any
    row_tiles: Any
    section_heads: Any


class Sequence(NamedTuple):
    """Where one sequence's queries and keys lie. Made on the device."""

    batch: Any
    q_batch: Any
    q_start: Any
    q_len: Any
    k_batch: Any
    k_start: Any
    k_len: Any
    diagonal: Any
    """The key position at which query 0 stands."""
    first_sum: Any
    """Where its rows' sums of weights start: 0, or NaN if it claims more keys than there is room for."""


class WorkTile(NamedTuple):
    """The keys [begin, end), in `tiles` tiles. Every row sees the whole of the tiles [clear_begin, clear_end).

    In a paged cache `begin` is where a run starts, which may be before the `first_seen` key of any row.
    """

    sequence: Any
    sizes: Any
    kv_head: Any
    first_row: Any
    first_seen: Any
    begin: Any
    end: Any
    tiles: Any
    clear_begin: Any
    clear_end: Any


class Sums(NamedTuple):
    """What a work tile comes to: [rows, channels] weighted values, each row's softmax state, and both indices."""

    total: Any
    row_max: Any
    row_sum: Any
    rows: Any
    channels: Any


@dataclass(frozen=True)
class CacheSpec:
    """How to read K or V. A head is read as a tile of `width` channels and perhaps a second of `tail_width`."""

    format: str
    dim: int
    width: int
    tail_width: int
    planes: int
    """Codes in a 16-bit word; 1 where the values are not quantized."""
    headroom: int
    """Values are dequantized to fp16 over 2 to this power, so that bf16's large ones stay finite."""

    def with_dim(self, dim: int) -> "CacheSpec":
        return replace(self, dim=dim)


@dataclass(frozen=True)
class AttentionSpec:
    group_size: int
    packed_heads: int
    """The query heads that share a tile: a whole group, or 1."""
    page_size: int
    page_run: int
    """So many tokens, from a multiple of it on, lie in one page: PAGE_RUN, or 1 for other pages. 0 with no pages."""
    left_bounded: bool
    right_bounded: bool
    top_left: bool
    slot_bits: int = 0
    """An entry of a sparse call's block table ends in so many bits of the slot in its page."""
    abreast: int = 1
    """Under stream-K, so many tiles of rows go through the same keys side by side."""
    staged: bool = False
    """Whether K and V are read from the scratch that `stage_kv` has filled."""
    integer_values: bool = False
    """Whether int8 values meet int8 weights. Otherwise both are made bf16, and only Q·K is in integers."""
    may_split: bool = False
    claims_tiles: bool = False
    """Whether persistent programs claim their work tiles from a counter. Otherwise the order is fixed."""
    dependent_launch: bool = False
    """Whether a launch may start while the one before it still runs."""
