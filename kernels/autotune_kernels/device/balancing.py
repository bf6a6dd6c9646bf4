"""Balances a decode over ragged lengths: each sequence's keys are cut into pieces, as many as its length earns.

A team of sequences pools `splits + 1` slots for each. The grid's axes are the jobs of one piece, the teams, and a
team's slots. To the attention kernels a piece is a sliding window, so they run unchanged. `combine_pieces` merges them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.device.addressing import admit_next_kernel, await_earlier_kernels, divide, locate_sequence
from autotune_kernels.device.arguments import Cache, Lengths, Outputs, ScoreTerms, Sequence, Strided
from autotune_kernels.device.tiled import tiled_attention

TEAM = tl.constexpr(32)
"""The most sequences that pool their slots: one for each lane of a warp."""
TIERS = tl.constexpr(4)
"""Of pieces, by their length. The longest start first, so that the last to start end soon."""


class Shares(NamedTuple):
    """What the pieces hand to `combine_pieces`."""

    partials: Any
    """fp32 [slots, q_len, heads, v_head_dim], each piece normalized by itself."""
    lse: Any
    """fp32 [slots, q_len, heads]."""
    places: Any
    """int32 [batch, 2]: a sequence's first slot, and how many pieces it has."""


class TeamSizes(NamedTuple):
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
    team_size: Any
    splits: Any


class Piece(NamedTuple):
    batch: Any
    slot: Any
    number: Any
    out_of: Any
    """How many pieces the sequence has. 0 for a slot that none takes."""


@triton.jit
def first_tile_key(sequence: Sequence, sizes: TeamSizes, BLOCK_N: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """The first key that is seen, moved back so that without left padding the pieces start where pages or tiles do."""
    STEP: tl.constexpr = max(min(SPEC.page_size, BLOCK_N), 1)
    return tl.maximum(sequence.diagonal - sizes.window_left, 0) // STEP * STEP


@triton.jit
def seen_tiles(sequence: Sequence, sizes: TeamSizes, BLOCK_N: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.maximum(sequence.k_len - first_tile_key(sequence, sizes, BLOCK_N, SPEC), 0), BLOCK_N)


@triton.jit
def rank_pieces(tiles: tl.tensor, counts: tl.tensor, longest: tl.tensor) -> tl.tensor:
    """For each sequence, how many pieces start no later than its last. No piece has more than `longest` tiles."""
    tiers = counts * 0
    for tier in tl.static_range(1, TIERS):
        tiers += (tiles * TIERS >= counts * longest * tier).to(tl.int32)
    ends = counts * 0
    for tier in tl.static_range(TIERS):
        own = tl.where(tiers == tier, counts, 0)
        ends += tl.where(tiers == tier, tl.cumsum(own, 0), tl.where(tiers < tier, tl.sum(own, 0), 0))
    return ends


@triton.jit
def find_piece(
    lanes: tl.tensor, lengths: Lengths, sizes: TeamSizes, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
) -> Piece:
    first_batch, rank = tl.program_id(1) * sizes.team_size, tl.program_id(2)
    members = tl.minimum(sizes.team_size, sizes.batch_size - first_batch)
    is_member = lanes < members
    batches = first_batch + tl.where(is_member, lanes, 0)
    sequences = locate_sequence(lengths, batches, sizes.q_len, sizes.seqlen, sizes.appended, SPEC)
    tiles = tl.where(is_member, seen_tiles(sequences, sizes, BLOCK_N, SPEC), 0)

    # No sequence gets a whole piece more than its share, which is what its one spare slot is for.
    shared_slots = members * sizes.splits
    piece_tiles, _rest = divide(tl.maximum(tl.sum(tiles, 0), 1) + shared_slots - 1, shared_slots)
    counts, _rests = divide(tiles + piece_tiles - 1 - piece_tiles // 4, piece_tiles)
    counts = tl.where(is_member, tl.maximum(counts, 1), 0)
    ends = rank_pieces(tiles, counts, piece_tiles + piece_tiles // 4)
    is_mine = (ends - counts <= rank) & (rank < ends)
    return Piece(
        tl.sum(tl.where(is_mine, batches, 0), 0),
        first_batch * (sizes.splits + 1) + rank,
        tl.sum(tl.where(is_mine, rank - (ends - counts), 0), 0),
        tl.sum(tl.where(is_mine, counts, 0), 0),
    )


@triton.jit
def window_of(
    piece: Piece, sequence: Sequence, sizes: TeamSizes, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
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
    sizes: TeamSizes,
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
    piece = find_piece(lanes, lengths, sizes, BLOCK_N, SPEC)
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
        sizes.kv_heads, piece.batch * sizes.kv_heads, 1, sizes.row_tiles, sizes.kv_heads, BLOCK_M, BLOCK_N, LOOP, K, V,
        SPEC,
    )  # fmt: skip


@triton.jit(do_not_specialize=TeamSizes._fields)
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
    team_size: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNMASKED_LOOP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    sizes = TeamSizes(
        q_len, seqlen, appended, window_left, window_right, table_stride, kv_heads, row_tiles, batch_size, team_size,
        splits,
    )  # fmt: skip
    attend_to_piece(
        tiled_attention, tl.arange(0, TEAM), q, k, v, outputs, lengths, terms, softmax_scale, sizes, BLOCK_M, BLOCK_N,
        UNMASKED_LOOP, K, V, SPEC, DEPENDENT_LAUNCH,
    )  # fmt: skip
