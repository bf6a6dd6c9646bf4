"""The stream-K schedule: the short sequences' tiles are laid end to end, and each worker takes an equal stretch.

The grid's axes are the KV heads and the workers. Each program reads the lengths and finds its own stretch. Only its
first and last pieces can be partial, so it has two places for those, whatever the batch.

Tiles of rows that lie end to end each read their keys from memory. MLA has many, so there they go `abreast` on the
first axis, and find their keys in the L2 cache.
"""

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import admit_next_kernel, await_earlier_kernels, divide
from autotune_kernels.attention.common.arguments import Cache, Lengths, Outputs, ScoreTerms, Sequence, Strided
from autotune_kernels.attention.schedule.pieces import (
    HEADER_WORDS,
    LANES,
    LENGTHS_IN_A_LANE,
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


@triton.jit
def measure(
    sequence: Sequence, sizes: BatchSizes, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tiles of keys for each tile of its rows, and all that it takes up, with a gap before each tile of rows."""
    rows, tiles = count_rows(sequence, SPEC), most_tiles(sequence, sizes, BLOCK_M, BLOCK_N, SPEC)
    return tiles, tl.where(rows <= sizes.short_rows, tl.cdiv(rows, BLOCK_M * SPEC.abreast) * (tiles + START_TILES), 0)


@triton.jit
def spans_of(
    batches: tl.tensor,
    lengths: Lengths,
    sizes: BatchSizes,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    exist = batches < sizes.batch_size
    sequences = sequence_at(tl.where(exist, batches, 0), lengths, sizes, SPEC)
    return tl.where(exist, measure(sequences, sizes, BLOCK_M, BLOCK_N, SPEC)[1], 0)


@triton.jit
def locate_stretch(
    lanes: tl.tensor,
    lengths: Lengths,
    sizes: BatchSizes,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """The sequence that this worker starts in, how far into its span, a full stretch's length, and this one's."""
    totals = lanes * 0
    for first in tl.range(0, sizes.batch_size, LENGTHS_IN_A_LANE * LANES, num_stages=1):
        for step in tl.static_range(LENGTHS_IN_A_LANE):  # their loads overlap
            totals += spans_of(first + step * LANES + lanes, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
    total = tl.sum(totals, 0)
    stretch = tl.maximum(divide(total + tl.num_programs(1) - 1, tl.num_programs(1))[0], 1)
    offset = tl.program_id(1) * stretch
    length = tl.minimum(stretch, total - offset)
    batch, first_batch = tl.where(length > 0, 0, -1), 0
    while batch == first_batch:
        spans = spans_of(first_batch + lanes, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
        end_before = tl.cumsum(spans, 0) <= offset
        batch += tl.sum(end_before.to(tl.int32), 0)
        offset -= tl.sum(tl.where(end_before, spans, 0), 0)
        first_batch += LANES
    return batch, offset, stretch, length


@triton.jit
def place_of(worker: tl.tensor, is_continued: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    return ((2 * tl.program_id(0) + is_continued) * tl.num_programs(1) + worker) * BLOCK_M


@triton.jit
def forget_cached_reads(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """For a kernel that does not wait for earlier ones, and might find older data in the L1 cache."""
    if DEPENDENT_LAUNCH:
        tl.inline_asm_elementwise("fence.acq_rel.gpu; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


def stream_k_attention(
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
    follows_long: tl.tensor,
    ATTEND: tl.constexpr,
    ARANGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOOP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """The long sequences' kernel has waited for the inputs before it lets this one in, and shares no output with it.

    So where this one `follows_long`, its programs start on each SM as soon as that has room.
    """
    sizes = BatchSizes(
        q_len, capacity, appended, window_left, window_right, table_stride, kv_heads, batch_size, short_rows
    )
    lanes = ARANGE(LANES)
    kv_head, worker = tl.program_id(0), tl.program_id(1)
    program = kv_head * tl.num_programs(1) + worker
    header = headers + program * HEADER_WORDS
    kv_head, lane = kv_head // SPEC.abreast, kv_head % SPEC.abreast
    if follows_long != 0:
        forget_cached_reads(SPEC.dependent_launch)
    else:
        await_earlier_kernels(SPEC.dependent_launch)
    batch, offset, stretch, left = locate_stretch(lanes, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
    admit_next_kernel(SPEC.dependent_launch)
    tl.store(header + lanes, 0, lanes < HEADER_WORDS)
    end = worker * stretch + left
    # Code hoisted out of this loop would delay the first loads, and hold registers.
    while left > 0 if INTERPRETED else tl.condition(left > 0, disable_licm=True):
        sequence = sequence_at(batch, lengths, sizes, SPEC)
        tiles, span = measure(sequence, sizes, BLOCK_M, BLOCK_N, SPEC)
        row_tile, first_tile = divide(offset, tiles + START_TILES)
        first_tile -= START_TILES
        taken = tl.where(span > 0, tl.minimum(tiles - first_tile, left), 0)
        count = taken + tl.minimum(first_tile, 0)
        place = tl.where(count == tiles, WHOLE, place_of(worker, (first_tile > 0).to(tl.int32), BLOCK_M))
        piece = Piece(
            batch, kv_head, (row_tile * SPEC.abreast + lane) * BLOCK_M, tl.maximum(first_tile, 0), count, place
        )
        if first_tile > 0:
            start = end - left - first_tile
            first_worker = divide(start, stretch)[0]
            pieces = divide(start + tiles - 1, stretch)[0] + 1 - first_worker
            first_place, second_place = place_of(first_worker, 0, BLOCK_M), place_of(first_worker + 1, 1, BLOCK_M)
            places = (pieces, worker - first_worker - 1, first_place, second_place)
            store_header(header, lanes, places, piece, sequence, BLOCK_M, SPEC)
        left, offset = left - taken, offset + taken
        batch, offset = batch + (offset == span).to(tl.int32), tl.where(offset == span, 0, offset)
        if count > 0:
            work = work_of(piece, sequence, sizes, BLOCK_M, BLOCK_N, SPEC)
            sums = ATTEND(q, k, v, lengths, terms, softmax_scale, work, BLOCK_M, BLOCK_N, LOOP, K, V, SPEC)
            store_piece(outputs, sums, work, place, V.dim, SPEC)
    # The next kernel takes this one's end for the end of the long sequences too.
    if program == tl.num_programs(0) * tl.num_programs(1) - 1:
        await_earlier_kernels(SPEC.dependent_launch)
