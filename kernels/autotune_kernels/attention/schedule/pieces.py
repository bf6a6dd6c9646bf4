"""What stream-K and claims have in common: a piece of a tile of rows, and where its result goes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import (
    ANY_LENGTH,
    await_earlier_kernels,
    divide,
    locate_rows,
    locate_sequence,
)
from autotune_kernels.attention.common.arguments import Lengths, Outputs, Sequence, Sums, WorkTile
from autotune_kernels.attention.common.combine import Pieces, Rows, combine
from autotune_kernels.attention.common.epilogue import store_finished, store_partial
from autotune_kernels.attention.common.masking import key_tiles, start_of_run, visible_keys
from autotune_kernels.runtime.numerics import INTERPRETED

WHOLE = tl.constexpr(-1)
LANES = tl.constexpr(32)
"""Sequences that are looked at together. Within one warp, their sums need no barrier."""
LENGTHS_IN_A_LANE = tl.constexpr(1 if INTERPRETED else 8)
"""Loaded in one turn, since each turn waits for the memory before any key is asked for."""
START_TILES = tl.constexpr(2)
"""The time that it takes to start and end a piece, in tiles of keys."""
ROWS_FOR_A_PROGRAM, CHANNELS_FOR_A_PROGRAM = tl.constexpr(32), tl.constexpr(128)
"""A header has one combining program for so much of a tile. More would take longer to start than to combine."""


class BatchSizes(NamedTuple):
    """The integer arguments of a kernel that takes pieces. Bundled on the device."""

    q_len: Any
    """Of each sequence, unless the queries are packed."""
    capacity: Any
    """The keys that a sequence has room for."""
    appended: Any
    window_left: Any
    window_right: Any
    table_stride: Any
    kv_heads: Any
    batch_size: Any
    short_rows: Any
    """The most query rows for each KV head that a short sequence has. Stream-K takes those, and claims the others."""


class Piece(NamedTuple):
    """A tile of one KV head's rows, and `tiles` tiles of the keys that it sees."""

    batch: Any
    kv_head: Any
    first_row: Any
    first_tile: Any
    tiles: Any
    place: Any
    """Its first row among the partial results, or WHOLE if it has all the keys."""


class Header(NamedTuple):
    """Each piece of a tile but the first leaves one, so that `combine_pieces` gets programs in step with the pieces."""

    pieces: Any
    """0 in a header that is not used."""
    rank: Any
    """Among the tile's headers."""
    first_place: Any
    second_place: Any
    q_batch: Any
    q_start: Any
    kv_head: Any
    first_row: Any
    end_row: Any


class Partials(NamedTuple):
    """One kernel's scratch."""

    totals: Any
    stats: Any
    headers: Any


HEADER_WORDS = tl.constexpr(len(Header._fields))


@triton.jit
def sequence_at(batch: tl.tensor, lengths: Lengths, sizes: BatchSizes, SPEC: tl.constexpr) -> Sequence:
    q_len = sizes.q_len if lengths.cu_seqlens_q is None else ANY_LENGTH
    sequence: Sequence = locate_sequence(lengths, batch, q_len, sizes.capacity, sizes.appended, SPEC)
    return sequence


@triton.jit
def count_rows(sequence: Sequence, SPEC: tl.constexpr) -> tl.tensor:
    return tl.maximum(sequence.q_len, 0) * SPEC.group_size


@triton.jit
def first_key_seen(sequence: Sequence, sizes: BatchSizes, SPEC: tl.constexpr) -> tl.tensor:
    return visible_keys(sequence, 0, sizes.window_left, sizes.window_right, SPEC)[0]


@triton.jit
def most_tiles(
    sequence: Sequence, sizes: BatchSizes, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """The most tiles of keys that any tile of the sequence's rows sees, and at least one."""
    keys = sequence.k_len
    if SPEC.left_bounded:
        keys -= start_of_run(sequence, first_key_seen(sequence, sizes, SPEC), SPEC)
        if SPEC.right_bounded:
            reach = tl.minimum(sizes.window_left, keys) + tl.minimum(sizes.window_right, keys)
            keys = tl.minimum(keys, reach + (BLOCK_M // SPEC.group_size + 1 + SPEC.page_run))
    return tl.cdiv(tl.maximum(keys, 1), BLOCK_N)


@triton.jit
def work_of(
    piece: Piece,
    sequence: Sequence,
    sizes: BatchSizes,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> WorkTile:
    tokens = piece.first_row // SPEC.group_size, (piece.first_row + BLOCK_M - 1) // SPEC.group_size
    first_seen, begin, end, tiles, clear_begin, clear_end = key_tiles(sequence, tokens, piece, sizes, BLOCK_N, SPEC)
    return WorkTile(
        sequence, sizes, piece.kv_head, piece.first_row, first_seen, begin, end, tiles, clear_begin, clear_end
    )


@triton.jit
def one_in_each_lane(lanes: tl.tensor, numbers: tl.tuple) -> tl.tensor:
    vector = lanes * 0
    for lane in tl.static_range(len(numbers)):
        vector = tl.where(lanes == lane, numbers[lane], vector)
    return vector


@triton.jit
def store_header(
    header: tl.tensor,
    lanes: tl.tensor,
    places: tl.tuple,
    piece: Piece,
    sequence: Sequence,
    BLOCK_M: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """`places` are the first four of its words."""
    end_row = tl.minimum(piece.first_row + BLOCK_M, count_rows(sequence, SPEC))
    rows = sequence.q_batch, sequence.q_start, piece.kv_head, piece.first_row, end_row
    tl.store(header + lanes, one_in_each_lane(lanes, places + rows), lanes < HEADER_WORDS)


@triton.jit
def store_whole(outputs: Outputs, sums: Sums, work: WorkTile, DIM: tl.constexpr, SPEC: tl.constexpr) -> None:
    total, row_max, row_sum, rows, channels = sums
    tokens, heads = locate_rows(work.first_row + rows, work.kv_head, SPEC)
    wanted, tokens = tokens < work.sequence.q_len, work.sequence.q_start + tokens
    store_finished(outputs, total, row_max, row_sum, work.sequence.q_batch, tokens, heads, wanted, channels, DIM)


@triton.jit
def store_piece(
    outputs: Outputs, sums: Sums, work: WorkTile, place: tl.tensor, DIM: tl.constexpr, SPEC: tl.constexpr
) -> None:
    if place == WHOLE:
        store_whole(outputs, sums, work, DIM, SPEC)
    else:
        total, row_max, row_sum, rows, channels = sums
        wanted = work.first_row + rows < count_rows(work.sequence, SPEC)
        store_partial(outputs, total, row_max, row_sum, place + rows, wanted, channels, DIM)


@triton.jit(do_not_specialize=["short_programs", "short_block_m", "long_block_m", "group_size"])
def combine_pieces(
    short: Partials,
    long: Partials,
    outputs: Outputs,
    short_programs: tl.tensor,
    short_block_m: tl.tensor,
    long_block_m: tl.tensor,
    group_size: tl.tensor,
    DIM: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Of the short and the long sequences. The programs of a tile's headers share out its rows."""
    is_short = tl.program_id(0) < short_programs
    values, stats = tl.where(is_short, short.totals, long.totals), tl.where(is_short, short.stats, long.stats)
    block_m = tl.where(is_short, short_block_m, long_block_m)
    programs_each = tl.cdiv(block_m, ROWS_FOR_A_PROGRAM)
    index, own = divide(tl.program_id(0) - tl.where(is_short, 0, short_programs), programs_each)
    words = tl.where(is_short, short.headers, long.headers) + index * HEADER_WORDS
    await_earlier_kernels(DEPENDENT_LAUNCH)
    loaded: tl.tuple = ()
    for word in tl.static_range(HEADER_WORDS):
        loaded += (tl.load(words + word),)
    header = Header(*loaded)
    if header.pieces == 0:
        return
    place, first_head = header.second_place - block_m, header.kv_head * group_size
    pieces = Pieces(values, stats, header.pieces, place - header.first_row, 1, block_m, header.first_place - place)
    tokens = tl.cast(ANY_LENGTH, tl.int32)
    rows = Rows(header.first_row, header.end_row, group_size, tokens, header.q_batch, header.q_start, first_head)
    program = (header.rank * programs_each + own) * tl.num_programs(1) + tl.program_id(1)
    programs = (header.pieces - 1) * programs_each * tl.num_programs(1)
    # The next kernel is not admitted early: its programs would crowd whichever SMs had room.
    combine(outputs, pieces, rows, program, programs, CHANNELS_FOR_A_PROGRAM, CHANNELS_FOR_A_PROGRAM, DIM, False)
