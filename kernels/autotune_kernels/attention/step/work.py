"""What both kinds of a step's work have in common: a piece of a tile of rows, and where its result goes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import ANY_LENGTH, locate_rows, locate_sequence
from autotune_kernels.attention.common.arguments import Lengths, Outputs, Sequence, Strided, Sums, WorkTile
from autotune_kernels.attention.common.epilogue import store_finished
from autotune_kernels.attention.common.masking import visible_keys
from autotune_kernels.attention.common.partials import Shares

WHOLE = tl.constexpr(-1)
HEADER_WORDS = tl.constexpr(8)


class StepSizes(NamedTuple):
    """A step kernel's integer arguments. Bundled on the device."""

    capacity: Any
    """The keys that a row of the block table has room for."""
    window_left: Any
    window_right: Any
    table_stride: Any
    kv_heads: Any
    batch_size: Any
    short_rows: Any
    """The most query rows for each KV head that a short sequence has."""
    start_tiles: Any
    """The time that it takes to start and end a piece, in tiles of keys."""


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
    """Each piece of a tile but the first leaves one, so that `combine_step` gets programs in step with the pieces."""

    pieces: Any
    """0 in a header that is not used."""
    rank: Any
    """Among the tile's headers."""
    first_place: Any
    second_place: Any
    q_start: Any
    kv_head: Any
    first_row: Any
    end_row: Any


@triton.jit
def sequence_at(batch: tl.tensor, lengths: Lengths, sizes: StepSizes, SPEC: tl.constexpr) -> Sequence:
    sequence: Sequence = locate_sequence(lengths, batch, ANY_LENGTH, sizes.capacity, 0, SPEC)
    return sequence


@triton.jit
def count_rows(sequence: Sequence, SPEC: tl.constexpr) -> tl.tensor:
    return tl.maximum(sequence.q_len, 0) * SPEC.group_size


@triton.jit
def start_of_run(key: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return key & -SPEC.page_run


@triton.jit
def first_key_seen(sequence: Sequence, sizes: StepSizes, SPEC: tl.constexpr) -> tl.tensor:
    return visible_keys(sequence, 0, sizes.window_left, sizes.window_right, SPEC)[0]


@triton.jit
def most_tiles(
    sequence: Sequence, sizes: StepSizes, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """The most tiles of keys that any tile of the sequence's rows sees, and at least one."""
    keys = sequence.k_len
    if SPEC.left_bounded:
        keys -= start_of_run(first_key_seen(sequence, sizes, SPEC), SPEC)
        if SPEC.right_bounded:
            reach = tl.minimum(sizes.window_left, keys) + tl.minimum(sizes.window_right, keys)
            keys = tl.minimum(keys, reach + (BLOCK_M // SPEC.group_size + 1 + SPEC.page_run))
    return tl.cdiv(tl.maximum(keys, 1), BLOCK_N)


@triton.jit
def measure_long(
    sequence: Sequence, sizes: StepSizes, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its tiles of rows, or 0 if it is short; and the most and the mean tiles of keys that those see."""
    rows, most = count_rows(sequence, SPEC), most_tiles(sequence, sizes, BLOCK_M, BLOCK_N, SPEC)
    mean = most
    if SPEC.right_bounded:
        mean = tl.minimum(most, tl.cdiv(tl.maximum(sequence.k_len - sequence.q_len // 2, 1), BLOCK_N))
    return tl.where(rows > sizes.short_rows, tl.cdiv(rows, BLOCK_M), 0), most, mean


@triton.jit
def work_of(
    piece: Piece, sequence: Sequence, sizes: StepSizes, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
) -> WorkTile:
    first_token = piece.first_row // SPEC.group_size
    last_token = tl.minimum((piece.first_row + BLOCK_M - 1) // SPEC.group_size, sequence.q_len - 1)
    first_seen, shared_end = visible_keys(sequence, first_token, sizes.window_left, sizes.window_right, SPEC)
    shared_begin, end = visible_keys(sequence, last_token, sizes.window_left, sizes.window_right, SPEC)
    begin = start_of_run(first_seen, SPEC) + piece.first_tile * BLOCK_N
    end = tl.minimum(end, begin + piece.tiles * BLOCK_N)
    tiles = tl.cdiv(tl.maximum(end - begin, 0), BLOCK_N)
    clear_begin = tl.minimum(tl.cdiv(tl.maximum(shared_begin - begin, 0), BLOCK_N), tiles)
    clear_end = tl.maximum(tl.maximum(tl.minimum(shared_end, end) - begin, 0) // BLOCK_N, clear_begin)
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
    shares: Shares,
    index: tl.tensor,
    lanes: tl.tensor,
    places: tl.tuple,
    piece: Piece,
    sequence: Sequence,
    BLOCK_M: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """`places` are the first four of its words."""
    end_row = tl.minimum(piece.first_row + BLOCK_M, count_rows(sequence, SPEC))
    words = one_in_each_lane(lanes, places + (sequence.q_start, piece.kv_head, piece.first_row, end_row))  # noqa: RUF005
    tl.store(shares.places + index * HEADER_WORDS + lanes, words, lanes < HEADER_WORDS)


@triton.jit
def store_piece(shares: Shares, place: tl.tensor, sums: Sums, wanted: tl.tensor, DIM: tl.constexpr) -> None:
    total, row_max, row_sum, rows, channels = sums
    # Built in place: in a variable, a tuple's constants would become tensors.
    store_finished(
        Outputs(
            Strided(shares.partials, 0, DIM, 0, 1, 1, False, False),
            Strided(shares.lse, 0, 1, 0, 0, 1, False, False),
            None, None, None, None,
        ),
        total, row_max, row_sum, 0, place + rows, 0, wanted, channels, DIM,
    )  # fmt: skip


@triton.jit
def store_whole(outputs: Outputs, sums: Sums, work: WorkTile, DIM: tl.constexpr, SPEC: tl.constexpr) -> None:
    total, row_max, row_sum, rows, channels = sums
    tokens, heads = locate_rows(work.first_row + rows, work.kv_head, SPEC)
    wanted, tokens = tokens < work.sequence.q_len, work.sequence.q_start + tokens
    store_finished(outputs, total, row_max, row_sum, work.sequence.q_batch, tokens, heads, wanted, channels, DIM)


@triton.jit
def store_sums(
    outputs: Outputs,
    shares: Shares,
    sums: Sums,
    work: WorkTile,
    place: tl.tensor,
    DIM: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    if place == WHOLE:
        store_whole(outputs, sums, work, DIM, SPEC)
    else:
        store_piece(shares, place, sums, work.first_row + sums.rows < count_rows(work.sequence, SPEC), DIM)
