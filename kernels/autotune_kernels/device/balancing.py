"""Runs an attention kernel on each piece of a slot, as `slots` finds them.

To that kernel a piece is a sliding window. `combine_pieces` merges the pieces of the sequences that were divided.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.attention.whole_sequences import Tradeoff
from autotune_kernels.device.addressing import admit_next_kernel, await_earlier_kernels, locate_sequence, locate_tile
from autotune_kernels.device.arguments import Cache, Lengths, Outputs, PieceOutputs, ScoreTerms, Sequence, Strided
from autotune_kernels.device.slots import (
    LANES,
    START_TILES,
    BatchSizes,
    first_tile_key,
    locate_slot,
    seen_tiles,
    store_places,
)
from autotune_kernels.device.tiled import tiled_attention


class Shares(NamedTuple):
    """What the pieces hand to `combine_pieces`."""

    partials: Any
    """fp32 [pieces, q_len, heads, v_head_dim], each normalized by itself."""
    lse: Any
    """fp32 [pieces, q_len, heads]."""
    places: Any
    """int32 [batch, 2]: a sequence's first piece, and how many it has."""


@triton.jit
def publish_stores(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """Lands this program's stores in the L2 cache, where the next kernel may read them as soon as it is admitted."""
    if DEPENDENT_LAUNCH:
        tl.inline_asm_elementwise("fence.acq_rel.gpu; bar.sync 0; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def window_of(
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    sequence: Sequence,
    sizes: BatchSizes,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The keys before and after a query's position. One side is negative where the piece lies wholly on the other.

    The tiles may reach beyond the sequence's own.
    """
    before = sequence.diagonal - first_tile_key(sequence, sizes, BLOCK_N, SPEC)
    is_last = end_tile >= seen_tiles(sequence, sizes, BLOCK_N, SPEC)
    left = tl.where(first_tile <= 0, sizes.window_left, before - first_tile * BLOCK_N)
    right = tl.where(is_last, sizes.window_right, end_tile * BLOCK_N - 1 - before)
    return left, tl.minimum(right, sizes.window_right)


@triton.jit
def attend_to_slot(
    ATTEND: tl.constexpr,
    lanes: tl.tensor,
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Outputs,
    shares: Shares,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: tl.tensor,
    tradeoff: Tradeoff,
    sizes: BatchSizes,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOOP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """SPEC is bounded on both sides, and neither splits nor waits. LOOP is the one constant in which ATTENDs differ."""
    row_tile = locate_tile(tl.program_id(0), sizes.row_tiles, 1, sizes.kv_heads)[1]
    first_token, heads = row_tile * BLOCK_M // SPEC.group_size, sizes.kv_heads * SPEC.group_size
    await_earlier_kernels(DEPENDENT_LAUNCH)
    batch, first_tile, slot_tiles, end_batch = locate_slot(lanes, lengths, sizes, tradeoff, BLOCK_N, SPEC)
    if tl.program_id(0) == 0 and tl.program_id(1) == sizes.publishing_slot:
        store_places(shares.places, slot_tiles, lanes, lengths, sizes, BLOCK_N, SPEC)
        publish_stores(DEPENDENT_LAUNCH)
    admit_next_kernel(DEPENDENT_LAUNCH)
    while (batch < end_batch) & (first_tile + slot_tiles > 0):
        sequence = locate_sequence(lengths, batch, sizes.q_len, sizes.seqlen, sizes.appended, SPEC)
        tiles = seen_tiles(sequence, sizes, BLOCK_N, SPEC)
        left, right = window_of(first_tile, first_tile + slot_tiles, sequence, sizes, BLOCK_N, SPEC)
        first_row = ((batch + tl.program_id(1)) * sizes.q_len - sequence.q_start).to(tl.int64) * heads
        # More queries than the call's bound would overrun the piece's rows.
        if (first_token < sequence.q_len) & (sequence.q_len <= sizes.q_len):
            # Built in place: in a variable, a tuple's constants would become tensors.
            ATTEND(
                q, k, v,
                PieceOutputs(
                    outputs,
                    Outputs(
                        Strided(shares.partials + first_row * V.dim, 0, heads * V.dim, V.dim, 1, 1, False, False),
                        Strided(shares.lse + first_row, 0, heads, 1, 0, 1, False, False),
                        None, None, None, None,
                    ),
                    (first_tile <= 0) & (first_tile + slot_tiles >= tiles),
                    None,
                ),
                lengths, terms, softmax_scale, sizes.q_len, sizes.seqlen, sizes.appended, left, right,
                sizes.table_stride, sizes.kv_heads, batch * sizes.kv_heads, 1, sizes.row_tiles, sizes.kv_heads,
                BLOCK_M, BLOCK_N, LOOP, K, V, SPEC,
            )  # fmt: skip
        batch, first_tile = batch + 1, first_tile - tiles - START_TILES


@triton.jit(do_not_specialize=BatchSizes._fields)
def balanced_tiled_attention(
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Outputs,
    shares: Shares,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: tl.tensor,
    q_len: tl.tensor,
    seqlen: tl.tensor,
    appended: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    table_stride: tl.tensor,
    kv_heads: tl.tensor,
    row_tiles: tl.tensor,
    batch_size: tl.tensor,
    slots: tl.tensor,
    laps: tl.tensor,
    publishing_slot: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNMASKED_LOOP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    sizes = BatchSizes(
        q_len, seqlen, appended, window_left, window_right, table_stride, kv_heads, row_tiles, batch_size, slots, laps,
        publishing_slot,
    )  # fmt: skip
    lanes = tl.arange(0, LANES)
    attend_to_slot(
        tiled_attention, lanes, q, k, v, outputs, shares, lengths, terms, softmax_scale, None, sizes, BLOCK_M,
        BLOCK_N, UNMASKED_LOOP, K, V, SPEC, DEPENDENT_LAUNCH,
    )  # fmt: skip
