"""Balances a decode: the tiles of all its sequences are laid end to end, and cut into slots of equal length.

A slot's part of one sequence is a piece. The grid's axes are the jobs of one piece, and the slots. To the attention
kernels a piece is a sliding window, so they need no code for it. `combine_pieces` merges a sequence's pieces.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.device.addressing import (
    admit_next_kernel,
    await_earlier_kernels,
    divide,
    locate_sequence,
    locate_tile,
)
from autotune_kernels.device.arguments import Cache, Lengths, Outputs, ScoreTerms, Sequence, Strided
from autotune_kernels.device.tiled import tiled_attention

LANES = tl.constexpr(32)
"""Sequences that are looked at together. Within one warp, their sums need no barrier."""
START_TILES = tl.constexpr(2)
"""A gap between sequences, for the time that a program takes to start on the next."""


class Shares(NamedTuple):
    """What the pieces hand to `combine_pieces`."""

    partials: Any
    """fp32 [pieces, q_len, heads, v_head_dim], each normalized by itself. A piece's number is batch + slot."""
    lse: Any
    """fp32 [pieces, q_len, heads]."""
    places: Any
    """int32 [batch, 2]: a sequence's first piece, and how many it has."""


class BatchSizes(NamedTuple):
    """A balanced kernel's integer arguments. Bundled on the device."""

    q_len: Any
    seqlen: Any
    appended: Any
    window_left: Any
    window_right: Any
    table_stride: Any
    kv_heads: Any
    row_tiles: Any
    batch_size: Any


@triton.jit
def first_tile_key(sequence: Sequence, sizes: BatchSizes, BLOCK_N: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """The first key that is seen, moved back so that without left padding the pieces start where pages or tiles do."""
    STEP: tl.constexpr = max(min(SPEC.page_size, BLOCK_N), 1)
    return tl.maximum(sequence.diagonal - sizes.window_left, 0) // STEP * STEP


@triton.jit
def seen_tiles(sequence: Sequence, sizes: BatchSizes, BLOCK_N: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """At least one, so that an empty sequence has a piece too."""
    return tl.cdiv(tl.maximum(sequence.k_len - first_tile_key(sequence, sizes, BLOCK_N, SPEC), 1), BLOCK_N)


@triton.jit
def spans_of(
    batches: tl.tensor, lengths: Lengths, sizes: BatchSizes, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """The tiles that each sequence takes up, with the gap after it. 0 past the last."""
    exist = batches < sizes.batch_size
    sequences = locate_sequence(lengths, tl.where(exist, batches, 0), sizes.q_len, sizes.seqlen, sizes.appended, SPEC)
    return tl.where(exist, START_TILES + seen_tiles(sequences, sizes, BLOCK_N, SPEC), 0)


@triton.jit
def locate_slot(
    lanes: tl.tensor, lengths: Lengths, sizes: BatchSizes, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tiles in a slot, the first sequence that does not end before this slot, and the tile at which it starts."""
    totals = lanes * 0
    for first in tl.range(0, sizes.batch_size, 4 * LANES, num_stages=1):
        for quarter in tl.static_range(4):  # their loads overlap
            totals += spans_of(first + quarter * LANES + lanes, lengths, sizes, BLOCK_N, SPEC)
    slot_tiles, _rest = divide(tl.sum(totals, 0) - START_TILES + tl.num_programs(1) - 1, tl.num_programs(1))

    batch, start, first_batch = 0, 0, 0
    while batch == first_batch:
        spans = spans_of(first_batch + lanes, lengths, sizes, BLOCK_N, SPEC)
        end_before = (spans > 0) & (start + tl.cumsum(spans, 0) - START_TILES <= tl.program_id(1) * slot_tiles)
        batch += tl.sum(end_before.to(tl.int32), 0)
        start += tl.sum(tl.where(end_before, spans, 0), 0)
        first_batch += LANES
    return slot_tiles, batch, start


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
    shares: Shares,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: tl.tensor,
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
    await_earlier_kernels(DEPENDENT_LAUNCH)
    admit_next_kernel(DEPENDENT_LAUNCH)
    first_token = locate_tile(tl.program_id(0), sizes.row_tiles, 1, sizes.kv_heads)[1] * BLOCK_M // SPEC.group_size
    slot_tiles, batch, start = locate_slot(lanes, lengths, sizes, BLOCK_N, SPEC)
    slot, heads = tl.program_id(1), sizes.kv_heads * SPEC.group_size
    while (batch < sizes.batch_size) & (start < (slot + 1) * slot_tiles):
        sequence = locate_sequence(lengths, batch, sizes.q_len, sizes.seqlen, sizes.appended, SPEC)
        end = start + seen_tiles(sequence, sizes, BLOCK_N, SPEC)
        first_slot, last_slot = divide(start, slot_tiles)[0], divide(end - 1, slot_tiles)[0]
        tl.store(shares.places + 2 * batch, batch + first_slot)
        tl.store(shares.places + 2 * batch + 1, last_slot + 1 - first_slot)

        first_tile = slot * slot_tiles - start
        left, right = window_of(first_tile, first_tile + slot_tiles, sequence, sizes, BLOCK_N, SPEC)
        first_row = ((batch + slot) * sizes.q_len - sequence.q_start).to(tl.int64) * heads
        # More queries than the call's bound would overrun the piece's rows.
        if (first_token < sequence.q_len) & (sequence.q_len <= sizes.q_len):
            # Built in place: in a variable, a tuple's constants would become tensors.
            ATTEND(
                q, k, v,
                Outputs(
                    Strided(shares.partials + first_row * V.dim, 0, heads * V.dim, V.dim, 1, 1, False, False),
                    Strided(shares.lse + first_row, 0, heads, 1, 0, 1, False, False),
                    None, None, None, None,
                ),
                lengths, terms, softmax_scale, sizes.q_len, sizes.seqlen, sizes.appended, left, right,
                sizes.table_stride, sizes.kv_heads, batch * sizes.kv_heads, 1, sizes.row_tiles, sizes.kv_heads,
                BLOCK_M, BLOCK_N, LOOP, K, V, SPEC,
            )  # fmt: skip
        batch, start = batch + 1, end + START_TILES


@triton.jit(do_not_specialize=BatchSizes._fields)
def balanced_tiled_attention(
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Shares,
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNMASKED_LOOP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    sizes = BatchSizes(
        q_len, seqlen, appended, window_left, window_right, table_stride, kv_heads, row_tiles, batch_size
    )
    lanes = tl.arange(0, LANES)
    attend_to_slot(
        tiled_attention, lanes, q, k, v, outputs, lengths, terms, softmax_scale, sizes, BLOCK_M, BLOCK_N,
        UNMASKED_LOOP, K, V, SPEC, DEPENDENT_LAUNCH,
    )  # fmt: skip
