"""Shares out a decode: the tiles of all its sequences are laid end to end, and each worker takes an equal stretch.

A worker's part of one sequence is a piece. Where dividing the sequences would gain less than it costs, workers take
whole ones, and only those of a thin last wave are cut. The grid's axes are one piece's work tiles, and the workers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import divide, locate_sequence
from autotune_kernels.attention.common.arguments import Lengths, Sequence
from autotune_kernels.attention.schedule import whole_sequences
from autotune_kernels.attention.schedule.whole_sequences import Tradeoff

LANES = tl.constexpr(32)
"""Sequences that are looked at together. Within one warp, their sums need no barrier."""
LENGTHS_IN_A_LANE = tl.constexpr(8)
"""Loaded in one turn, since each turn waits for the memory before any key is asked for."""
START_TILES = tl.constexpr(whole_sequences.START_TILES)
FEWEST_LAST_TILES = tl.constexpr(4)
"""In a piece of the last wave. Fewer take less time than merging them would."""
NO_WORKER = tl.constexpr(-1)
EXPOSED_LEAD = tl.constexpr(1 / 3)
"""Of the longest sequence's lead over the mean. It speeds up as the others end, and leave it the memory."""


class BatchSizes(NamedTuple):
    """A stream-K kernel's integer arguments. Bundled on the device."""

    q_len: Any
    seqlen: Any
    appended: Any
    window_left: Any
    window_right: Any
    table_stride: Any
    kv_heads: Any
    row_tiles: Any
    batch_size: Any
    workers: Any
    """Among which sequences are divided. The grid may have more, for whole ones."""
    laps: Any
    """The sequences that a worker takes, if it takes them whole."""
    last_pieces: Any
    """The most that each sequence of the last wave is cut into, if the others stay whole. 1 leaves it whole too."""
    publishing_worker: Any
    """Its first program tells `combine_partials` where the pieces are. NO_WORKER where they merge themselves."""


class Worker(NamedTuple):
    """`tiles` tiles from `first_tile` of sequence `batch` on, which is negative in the gap before it."""

    batch: Any
    first_tile: Any
    tiles: Any
    end_batch: Any
    number: Any
    """A piece's number is its batch plus this. In a last wave that is cut it starts anew, to fit the scratch."""


@triton.jit
def first_tile_key(sequence: Sequence, sizes: BatchSizes, BLOCK_N: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """The first key that is seen, moved back so that without left padding the pieces start where pages or tiles do."""
    STEP: tl.constexpr = max(min(SPEC.page_size & -SPEC.page_size, BLOCK_N), 1)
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
def locate_last_piece(
    number: tl.tensor,
    first_batch: tl.tensor,
    lengths: Lengths,
    sizes: BatchSizes,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> Worker:
    """In a last wave, which starts with sequence `first_batch`. A short sequence leaves its later workers idle."""
    later, piece = divide(number, sizes.last_pieces)
    batch = first_batch + later
    own_tiles = spans_of(batch, lengths, sizes, BLOCK_N, SPEC) - START_TILES
    tiles = tl.maximum(tl.cdiv(own_tiles, sizes.last_pieces), FEWEST_LAST_TILES)
    return Worker(batch, piece * tiles, tiles, batch + (piece * tiles < own_tiles).to(tl.int32), number)


@triton.jit
def locate_worker(
    lanes: tl.tensor,
    lengths: Lengths,
    sizes: BatchSizes,
    tradeoff: Tradeoff,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> Worker:
    """With no `tradeoff`, workers never take whole sequences on purpose."""
    totals, longests = lanes * 0, lanes * 0
    for first in tl.range(0, sizes.batch_size, LENGTHS_IN_A_LANE * LANES, num_stages=1):
        for step in tl.static_range(LENGTHS_IN_A_LANE):  # their loads overlap
            each = spans_of(first + step * LANES + lanes, lengths, sizes, BLOCK_N, SPEC)
            totals, longests = totals + each, tl.maximum(longests, each)
    total, worker = tl.sum(totals, 0), tl.program_id(1)
    number = worker
    stay_whole = False
    if tradeoff is not None:
        # All are times the batch, which saves a division.
        padded = tl.max(longests, 0).to(tl.float32) * sizes.batch_size
        lost_tiles = (padded - total) * EXPOSED_LEAD + padded * tradeoff.idle_share
        stay_whole = lost_tiles <= tradeoff.spare_tiles * sizes.batch_size

    if stay_whole:
        batch, first_tile, tiles = worker * sizes.laps, 0, total
        end_batch = tl.minimum(batch + sizes.laps, sizes.batch_size)
        if sizes.last_pieces > 1:
            in_full_waves = sizes.batch_size - divide(sizes.batch_size, sizes.workers)[1]
            if worker >= in_full_waves:
                batch, first_tile, tiles, end_batch, number = locate_last_piece(
                    worker - in_full_waves, in_full_waves, lengths, sizes, BLOCK_N, SPEC
                )
    else:
        tiles, _rest = divide(total - START_TILES + sizes.workers - 1, sizes.workers)
        first_tile, first_batch, end_batch = worker * tiles, 0, sizes.batch_size
        batch = tl.where(worker < sizes.workers, 0, end_batch)  # spares an idle worker the search
        while batch == first_batch:
            spans = spans_of(first_batch + lanes, lengths, sizes, BLOCK_N, SPEC)
            end_before = (spans > 0) & (tl.cumsum(spans, 0) - START_TILES <= first_tile)
            batch += tl.sum(end_before.to(tl.int32), 0)
            first_tile -= tl.sum(tl.where(end_before, spans, 0), 0)
            first_batch += LANES
    return Worker(batch, first_tile, tiles, end_batch, number)


@triton.jit
def workers_of(start: tl.tensor, tiles: tl.tensor, worker_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first worker of a sequence whose tiles lie from `start` on, and how many pieces it has."""
    first_worker = divide(start, worker_tiles)[0]
    return first_worker, divide(start + tiles - 1, worker_tiles)[0] + 1 - first_worker


@triton.jit
def store_places(
    places: tl.tensor,
    worker_tiles: tl.tensor,
    lanes: tl.tensor,
    lengths: Lengths,
    sizes: BatchSizes,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Each sequence's first piece, and how many it has."""
    start = 0
    for first in tl.range(0, sizes.batch_size, LANES, num_stages=1):
        batches = first + lanes
        spans = spans_of(batches, lengths, sizes, BLOCK_N, SPEC)
        first_workers, pieces = workers_of(start + tl.cumsum(spans, 0) - spans, spans - START_TILES, worker_tiles)
        tl.store(places + 2 * batches, batches + first_workers, spans > 0)
        tl.store(places + 2 * batches + 1, pieces, spans > 0)
        start += tl.sum(spans, 0)
