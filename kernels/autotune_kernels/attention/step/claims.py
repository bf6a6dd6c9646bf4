"""The schedule of a step's long sequences: persistent programs claim one piece after another from a counter.

Stream-K would have the programs far apart in K and V. These run side by side, and find them in the L2 cache.
`schedule_step` only decides how finely the keys are split. From that and the lengths a program works out each piece
that it claims, so nothing is stored for each sequence.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import admit_next_kernel, await_earlier_kernels, divide
from autotune_kernels.attention.common.arguments import Cache, Lengths
from autotune_kernels.attention.common.partials import Shares
from autotune_kernels.attention.schedule.workers import LANES
from autotune_kernels.attention.step.staging import Staging, stage_share
from autotune_kernels.attention.step.work import (
    HEADER_WORDS,
    WHOLE,
    Piece,
    StepSizes,
    measure_long,
    one_in_each_lane,
    sequence_at,
    store_header,
    work_of,
)

MOST_WAVES = tl.constexpr(3)
"""Of pieces of split sequences, each of which needs a place for its partial result."""
SEQUENCES_AT_ONCE = tl.constexpr(128)


class Schedule(NamedTuple):
    """The words that `schedule_step` stores."""

    claimed: Any
    pieces: Any
    splits_a_tile: Any
    """The bits of a float. A sequence has as many splits as this times the tiles that its rows see on average."""
    heavy_tiles: Any
    """Split sequences go first, then those whose rows see this many tiles, and the light ones fill the end."""
    first_batch: Any
    turns: Any
    """In so many turns of LANES sequences from `first_batch` on, a program comes by all the long ones."""
    section_tiles: Any
    """KV heads go a section at a time, with about this many tiles in all, so that those stay in the L2 cache."""


SCHEDULE_WORDS = tl.constexpr(len(Schedule._fields))


@triton.jit
def measure_many(
    batches: tl.tensor,
    lengths: Lengths,
    sizes: StepSizes,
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


@triton.jit(do_not_specialize=[*StepSizes._fields, "programs", "section_tiles"])
def schedule_step(
    schedule: tl.tensor,
    headers: tl.tensor,
    k: Cache,
    v: Cache,
    staging: Staging,
    lengths: Lengths,
    capacity: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    table_stride: tl.tensor,
    kv_heads: tl.tensor,
    batch_size: tl.tensor,
    short_rows: tl.tensor,
    start_tiles: tl.tensor,
    programs: tl.tensor,
    section_tiles: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Tries pieces so small that they would fill from none to MOST_WAVES waves, and takes those that end soonest.

    That is its first program's work. Any others fill `staging`, which spares a launch.
    """
    sizes = StepSizes(capacity, window_left, window_right, table_stride, kv_heads, batch_size, short_rows, start_tiles)
    lanes, waves = tl.arange(0, SEQUENCES_AT_ONCE), tl.arange(0, MOST_WAVES + 1)
    await_earlier_kernels(DEPENDENT_LAUNCH)
    admit_next_kernel(DEPENDENT_LAUNCH)
    if staging is not None:
        if tl.program_id(0) > 0:
            stagers = tl.num_programs(0) - 1
            stage_share(
                tl.program_id(0) - 1, stagers, lanes, k, v, staging, lengths, sizes, BLOCK_M, BLOCK_N, K, V, SPEC
            )
            return
    totals, firsts, lasts = tl.zeros(lanes.shape, tl.float32), lanes * 0 + batch_size, lanes * 0 - 1
    for first in tl.range(0, batch_size, SEQUENCES_AT_ONCE, num_stages=1):
        row_tiles, _most, mean = measure_many(first + lanes, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
        totals += row_tiles.to(tl.float32) * mean
        firsts = tl.where(row_tiles > 0, tl.minimum(firsts, first + lanes), firsts)
        lasts = tl.where(row_tiles > 0, first + lanes, lasts)
    for first in tl.range(0, programs * MOST_WAVES, SEQUENCES_AT_ONCE, num_stages=1):
        tl.store(headers + (first + lanes) * HEADER_WORDS, 0, first + lanes < programs * MOST_WAVES)
    first_batch, end_batch = tl.min(firsts, 0), tl.max(lasts, 0) + 1

    # A hair more, so that rounding costs no sequence a split that fits exactly.
    rates = tl.minimum((waves * programs).to(tl.float32) * 1.00001 / tl.maximum(tl.sum(totals, 0), 1.0), 1.0)
    counts = tl.zeros([MOST_WAVES + 1, SEQUENCES_AT_ONCE], tl.int32)
    costs, longests = tl.zeros(counts.shape, tl.float32), tl.zeros(counts.shape, tl.float32)
    for first in tl.range(first_batch, end_batch, SEQUENCES_AT_ONCE, num_stages=1):
        row_tiles, most, mean = measure_many(first + lanes[None, :], lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
        splits = splits_of(mean, rates[:, None])
        extra = tl.where(splits > 1, 2 * start_tiles, start_tiles)  # combining costs about as much again
        counts += row_tiles * splits
        costs += row_tiles.to(tl.float32) * (mean + splits * extra)
        longests = tl.maximum(longests, tl.where(row_tiles > 0, most.to(tl.float32) / splits + extra, 0.0))
    pieces, longest = tl.sum(counts, 1), tl.max(longests, 1)
    times = tl.maximum(longest, tl.cdiv(pieces, programs) * tl.sum(costs, 1) / tl.maximum(pieces, 1))
    is_best = waves == tl.argmin(times, 0)
    words = Schedule(
        programs,
        tl.sum(tl.where(is_best, pieces, 0), 0),
        tl.sum(tl.where(is_best, rates, 0.0), 0).to(tl.int32, bitcast=True),
        (tl.sum(tl.where(is_best, longest, 0.0), 0) / 2).to(tl.int32),
        first_batch,
        tl.cdiv(end_batch - first_batch, LANES),
        section_tiles,
    )
    tl.store(schedule + lanes, one_in_each_lane(lanes, words), lanes < SCHEDULE_WORDS)


@triton.jit
def count_pieces(schedule: tl.tensor) -> tl.tensor:
    return tl.load(schedule + 1)


@triton.jit
def claim_next(schedule: tl.tensor) -> tl.tensor:
    """A program's first piece is that of its own number."""
    return tl.atomic_add(schedule, 1, sem="relaxed")


@triton.jit
def first_cursor() -> tl.tuple:
    """The turn to search from, and the pieces before it."""
    return tl.cast(0, tl.int32), tl.cast(0, tl.int32)


@triton.jit
def locate_claim(
    index: tl.tensor,
    cursor: tl.tuple,
    lanes: tl.tensor,
    schedule: tl.tensor,
    shares: Shares,
    lengths: Lengths,
    sizes: StepSizes,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> tuple[Piece, tl.tuple]:
    """The index-th piece, whose header it stores, and the cursor for a later one."""
    rate = tl.load(schedule + 2).to(tl.float32, bitcast=True)
    heavy_tiles, first_batch = tl.load(schedule + 3), tl.load(schedule + 4)
    turns, section_tiles = tl.load(schedule + 5), tl.load(schedule + 6)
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
    section_heads = tl.minimum(tl.maximum(divide(section_tiles, most)[0], 1), sizes.kv_heads)
    section, within = divide(tile, section_heads * row_tiles)
    first_head = section * section_heads
    row_tile, head = divide(within, tl.minimum(section_heads, sizes.kv_heads - first_head))
    whole = Piece(batch, first_head + head, row_tile * BLOCK_M, 0, most, WHOLE)
    tiles = divide(work_of(whole, sequence, sizes, BLOCK_M, BLOCK_N, SPEC).tiles + splits - 1, splits)[0]
    # Split sequences go first, so a piece's number is below MOST_WAVES waves, and serves as its place.
    place = tl.where(splits > 1, index * BLOCK_M, WHOLE)
    piece = Piece(batch, whole.kv_head, whole.first_row, split * tiles, tiles, place)
    if split > 0:
        places = (splits, split - 1, (index - split) * BLOCK_M, (index - split + 1) * BLOCK_M)
        store_header(shares, index, lanes, places, piece, sequence, BLOCK_M, SPEC)
    return piece, (turn, before)
