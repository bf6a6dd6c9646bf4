"""Combines the partial results of rows whose keys were shared out in pieces.

A decode waits for this with the memory idle, so its time is its latency: one round of loads, and few barriers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import admit_next_kernel, await_earlier_kernels, divide
from autotune_kernels.attention.common.arguments import Outputs
from autotune_kernels.attention.common.epilogue import store_finished
from autotune_kernels.quant.formats import BLOCK_SIZE
from autotune_kernels.runtime.numerics import LOWEST

FEW_PIECES, FEW_PIECES_ROWS = tl.constexpr(8), tl.constexpr(8)
MOST_AT_ONCE = tl.constexpr(256)
ROUND_VALUES = tl.constexpr(4096)
"""What the registers of a program that takes one row hold."""


class Pieces(NamedTuple):
    """Row r's result from piece p is at place `first + r * row_step + p * piece_step`, plus `lead` if p is 0."""

    totals: Any
    stats: Any
    number: Any
    first: Any
    row_step: Any
    piece_step: Any
    lead: Any


class Rows(NamedTuple):
    """Rows [begin, end), which count through `heads` heads, then `tokens` tokens, then the batch."""

    begin: Any
    end: Any
    heads: Any
    tokens: Any
    first_batch: Any
    first_token: Any
    first_head: Any


@triton.constexpr_function
def most_at_once(rotates: bool) -> int:
    """Of a row's pieces. A rotation needs whole blocks of channels in a round."""
    return int(ROUND_VALUES.value // BLOCK_SIZE if rotates else MOST_AT_ONCE.value)


@triton.jit
def load_stats(stats: tl.tensor, present: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(stats, present, LOWEST), tl.load(stats + 1, present, 0.0)


@triton.jit
def load_values(values: tl.tensor, present: tl.tensor, channels: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(values[:, None] + channels[None, :], present[:, None] & (channels < DIM)[None, :], 0.0)


@triton.jit
def step_to(pieces: Pieces, piece: tl.tensor) -> tl.tensor:
    return piece * pieces.piece_step + tl.where(piece == 0, pieces.lead, 0)


@triton.jit
def store_combined(
    outputs: Outputs, sums: tl.tuple, rows: Rows, numbers: tl.tensor, channels: tl.tensor, DIM: tl.constexpr
) -> None:
    tokens, heads = divide(numbers, rows.heads)
    batch, tokens = divide(tokens, rows.tokens)
    batch, tokens, heads = batch + rows.first_batch, tokens + rows.first_token, heads + rows.first_head
    store_finished(outputs, sums[0], sums[1], sums[2], batch, tokens, heads, numbers < rows.end, channels, DIM)


@triton.jit
def combine_rows(
    outputs: Outputs,
    pieces: Pieces,
    rows: Rows,
    first_row: tl.tensor,
    channels: tl.tensor,
    DIM: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    """Of up to FEW_PIECES pieces, all of which each thread loads for its own channels."""
    numbers = first_row + tl.arange(0, FEW_PIECES_ROWS)
    places = pieces.first + numbers.to(tl.int64) * pieces.row_step
    counts = tl.where(numbers < rows.end, pieces.number, 0)
    stats, values = pieces.stats + 2 * places, pieces.totals + places * DIM
    await_earlier_kernels(WAITS)
    admit_next_kernel(WAITS)
    loaded: tl.tuple = ()
    row_max = tl.full([FEW_PIECES_ROWS], LOWEST, tl.float32)
    for piece in tl.static_range(FEW_PIECES):
        step = step_to(pieces, piece)
        own_max, own_sum = load_stats(stats + 2 * step, piece < counts)
        loaded += ((own_max, own_sum, load_values(values + step * DIM, piece < counts, channels, DIM)),)
        row_max = tl.maximum(row_max, own_max)
    row_sum, total = tl.zeros_like(row_max), tl.zeros_like(loaded[0][2])
    for piece in tl.static_range(FEW_PIECES):
        own_max, own_sum, own_total = loaded[piece]
        weights = tl.exp2(own_max - row_max)
        row_sum, total = row_sum + own_sum * weights, total + own_total * weights[:, None]
    store_combined(outputs, (total, row_max, row_sum), rows, numbers, channels, DIM)


@triton.jit
def combine_row(
    outputs: Outputs,
    pieces: Pieces,
    rows: Rows,
    row: tl.tensor,
    channels: tl.tensor,
    PIECES: tl.constexpr,
    DIM: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    """PIECES at once."""
    place = pieces.first + row.to(tl.int64) * pieces.row_step
    stats, values = pieces.stats + 2 * place, pieces.totals + place * DIM
    total, row_max, row_sum = (
        tl.zeros(channels.shape, tl.float32),
        tl.full([], LOWEST, tl.float32),
        tl.zeros([], tl.float32),
    )
    await_earlier_kernels(WAITS)
    admit_next_kernel(WAITS)
    for first in tl.range(0, pieces.number if PIECES == most_at_once(outputs.rotates) else 1, PIECES, num_stages=1):
        own = first + tl.arange(0, PIECES)
        own_max, own_sum = load_stats(stats + 2 * step_to(pieces, own), own < pieces.number)
        own_total = load_values(values + step_to(pieces, own) * DIM, own < pieces.number, channels, DIM)
        new_max = tl.maximum(row_max, tl.max(own_max, 0))
        weights, shrink = tl.exp2(own_max - new_max), tl.exp2(row_max - new_max)
        total = total * shrink + tl.sum(own_total * weights[:, None], 0)
        row_max, row_sum = new_max, row_sum * shrink + tl.sum(own_sum * weights, 0)
    sums = total[None, :], row_max[None], row_sum[None]
    store_combined(outputs, sums, rows, row + tl.arange(0, 1), channels, DIM)


@triton.jit
def combine_share(
    outputs: Outputs,
    pieces: Pieces,
    rows: Rows,
    program: tl.tensor,
    programs: tl.tensor,
    PIECES: tl.constexpr,
    MOST_CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = FEW_PIECES_ROWS if PIECES == FEW_PIECES else 1
    WIDTH: tl.constexpr = min(MOST_CHANNELS, ROUND_VALUES // PIECES)
    BLOCKS: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    for index in tl.range(program, tl.cdiv(rows.end - rows.begin, ROWS) * BLOCKS, programs, disable_licm=True):
        tile = tl.cast(index, tl.uint32)
        row, channels = (
            rows.begin + (tile // BLOCKS).to(tl.int32) * ROWS,
            (tile % BLOCKS).to(tl.int32) * WIDTH + tl.arange(0, WIDTH),
        )
        if PIECES == FEW_PIECES:
            combine_rows(outputs, pieces, rows, row, channels, DIM, WAITS)
        else:
            combine_row(outputs, pieces, rows, row, channels, PIECES, DIM, WAITS)


@triton.jit
def combine(
    outputs: Outputs,
    pieces: Pieces,
    rows: Rows,
    program: tl.tensor,
    programs: tl.tensor,
    ROWS_CHANNELS: tl.constexpr,
    ROW_CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    """`programs` share out tiles of several rows with ROWS_CHANNELS, or of one with ROW_CHANNELS at most.

    The tile is picked at run time, so that one binary serves every length, and before the wait, which hides that.
    """
    if pieces.number <= FEW_PIECES:
        combine_share(outputs, pieces, rows, program, programs, FEW_PIECES, ROWS_CHANNELS, DIM, WAITS)
    elif pieces.number <= 32:
        combine_share(outputs, pieces, rows, program, programs, 32, ROW_CHANNELS, DIM, WAITS)
    elif pieces.number <= 64:
        combine_share(outputs, pieces, rows, program, programs, 64, ROW_CHANNELS, DIM, WAITS)
    elif outputs.rotates or pieces.number <= 128:
        combine_share(outputs, pieces, rows, program, programs, 128, ROW_CHANNELS, DIM, WAITS)
    else:
        combine_share(outputs, pieces, rows, program, programs, MOST_AT_ONCE, ROW_CHANNELS, DIM, WAITS)
