"""Balances a decode over ragged lengths: each sequence's keys are cut into pieces, as many as its length earns.

The grid has `splits + 1` slots for each sequence, and a team of sequences pools its slots. To the attention kernels a
piece is a sliding window, so they run unchanged. `combine_pieces` merges their results.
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
from autotune_kernels.device.arguments import Cache, Lengths, Outputs, ScoreTerms, Sequence, Sizes, Strided
from autotune_kernels.device.tiled import tiled_attention

TEAM = tl.constexpr(32)
"""The most sequences that pool their slots: one for each lane of a warp."""


class Shares(NamedTuple):
    """What the pieces hand to `combine_pieces`."""

    partials: Any
    """fp32 [slots, q_len, heads, v_head_dim], each piece normalized by itself."""
    lse: Any
    """fp32 [slots, q_len, heads]."""
    places: Any
    """int32 [batch, 2]: a sequence's first slot, and how many pieces it has."""


class Piece(NamedTuple):
    batch: Any
    slot: Any
    number: Any
    out_of: Any
    """How many pieces the sequence has. 0 for a slot that none takes."""


@triton.jit
def first_tile_key(sequence: Sequence, sizes: Sizes, BLOCK_N: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """The first key that is seen, moved back so that without left padding the pieces start where pages or tiles do."""
    STEP: tl.constexpr = max(min(SPEC.page_size, BLOCK_N), 1)
    return tl.maximum(sequence.diagonal - sizes.window_left, 0) // STEP * STEP


@triton.jit
def seen_tiles(sequence: Sequence, sizes: Sizes, BLOCK_N: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.maximum(sequence.k_len - first_tile_key(sequence, sizes, BLOCK_N, SPEC), 0), BLOCK_N)


@triton.jit
def find_piece(
    lanes: tl.tensor, own_batch: tl.tensor, lengths: Lengths, sizes: Sizes, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
) -> Piece:
    """The piece for this program, which the grid lists under the sequence `own_batch`."""
    batch_size, _ = divide(sizes.sections * sizes.section_heads, sizes.kv_heads)
    team_size = tl.cdiv(batch_size, tl.cdiv(batch_size, TEAM))
    _, own_lane = divide(own_batch, team_size)
    first_batch = own_batch - own_lane
    members = tl.minimum(team_size, batch_size - first_batch)
    is_member = lanes < members
    batches = first_batch + tl.where(is_member, lanes, 0)
    sequences = locate_sequence(lengths, batches, sizes.q_len, sizes.seqlen, sizes.appended, SPEC)
    tiles = tl.where(is_member, seen_tiles(sequences, sizes, BLOCK_N, SPEC), 0)

    # No sequence gets a whole piece more than its share, which is what its one spare slot is for.
    piece_tiles = tl.maximum(tl.cdiv(tl.sum(tiles, 0), members * (tl.num_programs(1) - 1)), 1)
    counts, _rest = divide(tiles + piece_tiles - 1 - piece_tiles // 4, piece_tiles)
    counts = tl.where(is_member, tl.maximum(counts, 1), 0)
    rank = tl.program_id(1) * members + own_lane
    ends = tl.cumsum(counts, 0)
    is_mine = (ends - counts <= rank) & (rank < ends)
    return Piece(
        tl.sum(tl.where(is_mine, batches, 0), 0),
        first_batch * tl.num_programs(1) + rank,
        tl.sum(tl.where(is_mine, rank - (ends - counts), 0), 0),
        tl.sum(tl.where(is_mine, counts, 0), 0),
    )


@triton.jit
def window_of(
    piece: Piece, sequence: Sequence, sizes: Sizes, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys before and after a query's position. One side is negative where the piece lies wholly on the other."""
    share, left_over = divide(seen_tiles(sequence, sizes, BLOCK_N, SPEC), piece.out_of)
    first_tile = piece.number * share + tl.minimum(piece.number, left_over)
    begin = first_tile_key(sequence, sizes, BLOCK_N, SPEC) + first_tile * BLOCK_N
    end = begin + (share + (piece.number < left_over).to(tl.int32)) * BLOCK_N
    left = tl.where(piece.number == 0, sizes.window_left, sequence.diagonal - begin)
    right = tl.where(piece.number == piece.out_of - 1, sizes.window_right, end - 1 - sequence.diagonal)
    return left, tl.minimum(right, sizes.window_right)


@triton.jit
def attend_to_piece(
    ATTEND: tl.constexpr,
    lanes: tl.tensor,
    q: Strided,
    k: Cache,
    v: Cache,
    shares: Shares,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: tl.tensor,
    sizes: Sizes,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOOP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """SPEC is bounded on both sides and never splits. LOOP is the one constant in which the two ATTENDs differ."""
    head, _row_tile = locate_tile(tl.program_id(0), sizes.row_tiles, sizes.sections, sizes.section_heads)
    own_batch, _kv_head = divide(head, sizes.kv_heads)
    await_earlier_kernels(SPEC.dependent_launch)
    admit_next_kernel(SPEC.dependent_launch)
    piece = find_piece(lanes, own_batch, lengths, sizes, BLOCK_N, SPEC)
    if piece.out_of == 0:
        return
    tl.store(shares.places + 2 * piece.batch, piece.slot - piece.number)
    tl.store(shares.places + 2 * piece.batch + 1, piece.out_of)
    sequence = locate_sequence(lengths, piece.batch, sizes.q_len, sizes.seqlen, sizes.appended, SPEC)
    if sequence.q_len > sizes.q_len:  # a false bound, and its rows would overrun the slot
        return
    left, right = window_of(piece, sequence, sizes, BLOCK_N, SPEC)
    heads = sizes.kv_heads * SPEC.group_size
    first_row = (piece.slot * sizes.q_len - sequence.q_start).to(tl.int64) * heads
    # Built in place: in a variable, a tuple's constants would become tensors.
    ATTEND(
        q, k, v,
        Outputs(
            Strided(shares.partials + first_row * V.dim, 0, heads * V.dim, V.dim, 1, 1, False, False),
            Strided(shares.lse + first_row, 0, heads, 1, 0, 1, False, False),
            None, None, None, None,
        ),
        lengths, terms, softmax_scale, sizes.q_len, sizes.seqlen, sizes.appended, left, right, sizes.table_stride,
        sizes.kv_heads, (piece.batch - own_batch) * sizes.kv_heads, sizes.sections, sizes.row_tiles,
        sizes.section_heads, BLOCK_M, BLOCK_N, LOOP, K, V, SPEC,
    )  # fmt: skip


@triton.jit(do_not_specialize=Sizes._fields)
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
    first_head: tl.tensor,
    sections: tl.tensor,
    row_tiles: tl.tensor,
    section_heads: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNMASKED_LOOP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    sizes = Sizes(
        q_len, seqlen, appended, window_left, window_right, table_stride, kv_heads, first_head, sections, row_tiles,
        section_heads,
    )  # fmt: skip
    attend_to_piece(
        tiled_attention, tl.arange(0, TEAM), q, k, v, outputs, lengths, terms, softmax_scale, sizes, BLOCK_M, BLOCK_N,
        UNMASKED_LOOP, K, V, SPEC,
    )  # fmt: skip
