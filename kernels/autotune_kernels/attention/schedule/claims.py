"""The claims schedule: persistent programs claim one piece of the long sequences after another from a counter.

Stream-K would have the programs far apart in K and V. These run side by side, and find them in the L2 cache. Each
program decides for itself, and like all the others, how finely the keys are split. From that and the lengths it works
out each piece that it claims, so nothing is stored for each sequence.

The counter is in scratch that nothing has zeroed, since zeroing would be a launch too, and a counter that outlived a
call would be shared by streams and CUDA graphs. So a count starts at MARK, any value out of its range means that it has
not begun, and the last claim wipes it. Random bytes fall in that range with a chance of pieces in 2^64.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import admit_next_kernel, await_earlier_kernels, divide
from autotune_kernels.attention.common.arguments import Cache, Lengths, Outputs, ScoreTerms, Sequence, Strided
from autotune_kernels.attention.schedule.pieces import (
    HEADER_WORDS,
    LANES,
    START_TILES,
    WHOLE,
    BatchSizes,
    Piece,
    count_rows,
    most_tiles,
    sequence_at,
    store_header,
    store_piece,
    work_of,
)
from autotune_kernels.runtime.numerics import INTERPRETED

TRIALS = tl.constexpr(4)
MOST_WAVES = tl.constexpr(TRIALS.value - 1)
"""Of pieces of split sequences, each of which needs a place for its partial result."""
SECTION_VALUES = tl.constexpr(64 * 1024)
"""Of K and V, for each program. KV heads go a section at a time, so that their tiles stay in the L2 cache."""
MARK = tl.constexpr(0x7FF5_FFA3_7F9B_0000)
"""No tensor of floats of 16 bits or more holds this, since it has a NaN that no arithmetic makes."""


class Splitting(NamedTuple):
    pieces: Any
    splits_a_tile: Any
    """A sequence has as many splits as this times the tiles that its rows see on average."""
    heavy_tiles: Any
    """Split sequences go first, then those whose rows see this many tiles, and the light ones fill the end."""
    first_batch: Any
    turns: Any
    """In so many turns of LANES sequences from `first_batch` on, a program comes by all the long ones."""


@triton.jit
def measure_long(
    sequence: Sequence, sizes: BatchSizes, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its tiles of rows, or 0 if it is short; and the most and the mean tiles of keys that those see."""
    rows, most = count_rows(sequence, SPEC), most_tiles(sequence, sizes, BLOCK_M, BLOCK_N, SPEC)
    mean = most
    if SPEC.right_bounded:
        mean = tl.minimum(most, tl.cdiv(tl.maximum(sequence.k_len - sequence.q_len // 2, 1), BLOCK_N))
    return tl.where(rows > sizes.short_rows, tl.cdiv(rows, BLOCK_M), 0), most, mean


@triton.jit
def measure_many(
    batches: tl.tensor,
    lengths: Lengths,
    sizes: BatchSizes,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `measure_long`, but with the tiles of rows of all KV heads."""
    exist = batches < sizes.batch_size
    sequences = sequence_at(tl.where(exist, batches, 0), lengths, sizes, SPEC)
    row_tiles, most, mean = measure_long(sequences, sizes, BLOCK_M, BLOCK_N, SPEC)
    return tl.where(exist, row_tiles * sizes.kv_heads, 0), most, mean


@triton.jit
def splits_of(mean_tiles: tl.tensor, splits_a_tile: tl.tensor) -> tl.tensor:
    return tl.maximum((mean_tiles.to(tl.float32) * splits_a_tile).to(tl.int32), 1)


@triton.jit
def make_schedule(
    lanes: tl.tensor,
    headers: tl.tensor,
    lengths: Lengths,
    sizes: BatchSizes,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> Splitting:
    """Tries pieces so small that they would fill from none to MOST_WAVES waves, and takes those that end soonest.

    Every program waits for this, so each trial has a warp of its own: there are TRIALS times LANES `lanes`.
    """
    programs, zeros = tl.num_programs(0), (lanes * 0).to(tl.float32)
    totals, firsts, lasts = zeros, lanes * 0 + sizes.batch_size, lanes * 0 - 1
    for first in tl.range(0, sizes.batch_size, TRIALS * LANES, num_stages=1):
        row_tiles, _most, mean = measure_many(first + lanes, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
        totals += row_tiles.to(tl.float32) * mean
        firsts = tl.where(row_tiles > 0, tl.minimum(firsts, first + lanes), firsts)
        lasts = tl.where(row_tiles > 0, first + lanes, lasts)
    first_batch, end_batch = tl.min(firsts, 0), tl.max(lasts, 0) + 1
    # A hair more, so that rounding costs no sequence a split that fits exactly.
    wave_rate = programs.to(tl.float32) * 1.00001 / tl.maximum(tl.sum(totals, 0), 1.0)

    counts, costs, longests = lanes * 0, zeros, zeros
    for start in tl.range(first_batch, end_batch, LANES, num_stages=1):
        row_tiles, most, mean = measure_many(start + lanes % LANES, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
        splits = splits_of(mean, tl.minimum(wave_rate * (lanes // LANES), 1.0))
        extra = tl.where(splits > 1, 2 * START_TILES, START_TILES)  # combining costs about as much again
        counts += row_tiles * splits
        costs += row_tiles.to(tl.float32) * (mean + splits * extra)
        longests = tl.maximum(longests, tl.where(row_tiles > 0, most.to(tl.float32) / splits + extra, 0.0))
    count, longest = tl.sum(counts.reshape(TRIALS, LANES), 1), tl.max(longests.reshape(TRIALS, LANES), 1)
    mean_cost = tl.sum(costs.reshape(TRIALS, LANES), 1) / tl.maximum(count, 1)
    times = tl.maximum(longest, divide(count + programs - 1, programs)[0] * mean_cost)
    waves = tl.max((lanes // LANES).reshape(TRIALS, LANES), 1)
    # A positive float's bits are in its order. The trial's number takes the place of the last two.
    best = tl.min(times.to(tl.int32, bitcast=True) & -TRIALS | waves, 0) & TRIALS - 1
    pieces, heavy_tiles = (
        tl.max(tl.where(waves == best, count, 0), 0),
        tl.max(tl.where(waves == best, longest, 0.0), 0) / 2,
    )
    indices = tl.program_id(0) + lanes * programs  # a header that has a piece is written when that is claimed
    tl.store(headers + indices * HEADER_WORDS, 0, (lanes < MOST_WAVES) & (indices >= pieces))
    return Splitting(
        pieces,
        tl.minimum(wave_rate * best, 1.0),
        heavy_tiles.to(tl.int32),
        first_batch,
        tl.cdiv(end_batch - first_batch, LANES),
    )


@triton.jit
def claim_next(counter: tl.tensor, index: tl.tensor, pieces: tl.tensor) -> tl.tensor:
    """The piece after `index`. A program's first is that of its own number, and each is followed by one claim."""
    if index < tl.num_programs(0):
        earlier = tl.load(counter, volatile=True)
        has_begun = (earlier >= MARK) & (earlier < pieces.to(tl.int64) + MARK)
        # This fails, harmlessly, if another program has begun the count, which is never 0 before this one's claim.
        tl.atomic_cas(counter, tl.where(has_begun, 0, earlier), earlier * 0 + MARK, "relaxed")
    claims = (tl.atomic_add(counter, 1, sem="relaxed") - MARK).to(tl.int32)
    tl.store(counter, 0, claims == pieces - 1)
    return tl.num_programs(0) + claims


@triton.jit
def first_cursor() -> tl.tuple:
    """The turn to search from, and the pieces before it."""
    return tl.cast(0, tl.int32), tl.cast(0, tl.int32)


@triton.jit
def locate_claim(
    index: tl.tensor,
    cursor: tl.tuple,
    lanes: tl.tensor,
    schedule: Splitting,
    headers: tl.tensor,
    lengths: Lengths,
    sizes: BatchSizes,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    KEY_VALUES: tl.constexpr,
    SPEC: tl.constexpr,
) -> tuple[Piece, tl.tuple]:
    """The index-th piece, whose header it stores, and the cursor for a later one. KEY_VALUES counts K's and V's."""
    _, rate, heavy_tiles, first_batch, turns = schedule
    turn, before = cursor
    batch, from_end = -1, 0
    while batch < 0:
        rank, step = divide(turn, turns)
        batches = first_batch + step * LANES + lanes
        counts, mosts, means = measure_many(batches, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
        all_splits = splits_of(means, rate)
        ranks = tl.where(all_splits > 1, 0, tl.where(mosts >= heavy_tiles, 1, 2))
        counts = tl.where(ranks == rank, counts * all_splits, 0)
        ends = before + tl.cumsum(counts, 0)
        is_it = (ends - counts <= index) & (index < ends)
        batch, from_end = tl.max(tl.where(is_it, batches, -1), 0), tl.max(tl.where(is_it, ends - 1 - index, 0), 0)
        turn, before = turn + (batch < 0).to(tl.int32), tl.where(batch < 0, tl.max(ends, 0), before)

    # Counted from the end, since under a causal mask the last rows take longest, and go first.
    sequence = sequence_at(batch, lengths, sizes, SPEC)
    row_tiles, most, mean = measure_long(sequence, sizes, BLOCK_M, BLOCK_N, SPEC)
    splits = splits_of(mean, rate)
    tile, later_splits = divide(from_end, splits)
    split = splits - 1 - later_splits
    section_tiles = tl.num_programs(0) * SECTION_VALUES // (BLOCK_N * KEY_VALUES)
    section_heads = tl.minimum(tl.maximum(divide(section_tiles, most)[0], 1), sizes.kv_heads)
    section, within = divide(tile, section_heads * row_tiles)
    first_head = section * section_heads
    row_tile, head = divide(within, tl.minimum(section_heads, sizes.kv_heads - first_head))
    whole = Piece(batch, first_head + head, row_tile * BLOCK_M, 0, most, WHOLE)
    tiles = divide(work_of(whole, sequence, sizes, BLOCK_M, BLOCK_N, SPEC).tiles + splits - 1, splits)[0]
    # Split sequences go first, so a piece's number is below MOST_WAVES waves, and serves as its place.
    place = tl.where(splits > 1, index * BLOCK_M, WHOLE)
    piece = Piece(batch, whole.kv_head, whole.first_row, split * tiles, tiles, place)
    if index < tl.num_programs(0) * MOST_WAVES:
        places = (tl.where(split > 0, splits, 0), split - 1, (index - split) * BLOCK_M, (index - split + 1) * BLOCK_M)
        store_header(headers + index * HEADER_WORDS, lanes, places, piece, sequence, BLOCK_M, SPEC)
    return piece, (turn, before)


def claims_attention(
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Outputs,
    headers: tl.tensor,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: tl.tensor,
    q_len: tl.tensor,
    capacity: tl.tensor,
    appended: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    table_stride: tl.tensor,
    kv_heads: tl.tensor,
    batch_size: tl.tensor,
    short_rows: tl.tensor,
    counter: tl.tensor,
    ATTEND: tl.constexpr,
    ARANGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOOP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    sizes = BatchSizes(
        q_len, capacity, appended, window_left, window_right, table_stride, kv_heads, batch_size, short_rows
    )
    lanes = ARANGE(LANES)
    await_earlier_kernels(SPEC.dependent_launch)
    admit_next_kernel(SPEC.dependent_launch)
    schedule = make_schedule(ARANGE(TRIALS * LANES), headers, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
    index, pieces, cursor = tl.program_id(0), schedule.pieces, first_cursor()
    while index < pieces if INTERPRETED else tl.condition(index < pieces, disable_licm=True):
        piece, cursor = locate_claim(
            index, cursor, lanes, schedule, headers, lengths, sizes, BLOCK_M, BLOCK_N, K.dim + V.dim, SPEC
        )
        work = work_of(piece, sequence_at(piece.batch, lengths, sizes, SPEC), sizes, BLOCK_M, BLOCK_N, SPEC)
        sums = ATTEND(q, k, v, lengths, terms, softmax_scale, work, BLOCK_M, BLOCK_N, LOOP, K, V, SPEC)
        store_piece(outputs, sums, work, piece.place, V.dim, SPEC)
        index = claim_next(counter, index, pieces)
