"""Merges the pieces of a stream-K decode, of which each sequence has its own number."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import admit_next_kernel, await_earlier_kernels, divide
from autotune_kernels.attention.common.arguments import Outputs
from autotune_kernels.attention.common.epilogue import store_finished
from autotune_kernels.attention.common.partials import Shares, weigh_pieces
from autotune_kernels.runtime.numerics import LOWEST

CHANNELS = tl.constexpr(128)
"""For each program, which is one warp."""
FEW_PIECES, SOME_PIECES, MANY_PIECES = tl.constexpr(4), tl.constexpr(8), tl.constexpr(32)
"""Merged at once. A lone warp is slow to issue instructions, and absent pieces take as many as the others."""
MANY_ROWS = tl.constexpr(8)
"""For each program of a large batch. With one each, starting the programs would take longer than merging."""


class Merging(NamedTuple):
    """The pieces of some rows, and where those go. A row is one of `head_count` heads of one token."""

    batch: Any
    first_place: Any
    """Of row 0 in the first piece, but for `lead`. Each later piece lies `piece_rows` further on."""
    lead: Any
    pieces: Any
    piece_rows: Any
    first_token: Any
    first_head: Any
    head_count: Any
    end_row: Any


@triton.jit
def place_of(merging: Merging, piece: tl.tensor) -> tl.tensor:
    return merging.first_place + piece * merging.piece_rows + tl.where(piece == 0, merging.lead, 0)


@triton.jit
def store_merged(
    outputs: Outputs,
    merging: Merging,
    strips: tl.tuple,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    rows: tl.tensor,
    DIM: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """`strips` are the program's channels, in one or more [rows, channels] tiles."""
    WIDTH: tl.constexpr = strips[0].shape[1]
    # Not sooner: the next kernel's programs would crowd whichever SMs had room.
    admit_next_kernel(DEPENDENT_LAUNCH)
    tokens, heads = divide(rows, merging.head_count)
    tokens, heads, wanted = tokens + merging.first_token, heads + merging.first_head, rows < merging.end_row
    for strip in tl.static_range(len(strips)):
        channels = tl.program_id(1) * CHANNELS + strip * WIDTH + tl.arange(0, WIDTH)
        # A packed output has a batch stride of 0.
        store_finished(outputs, strips[strip], row_max, row_sum, merging.batch, tokens, heads, wanted, channels, DIM)


@triton.jit
def merge_row(
    shares: Shares,
    outputs: Outputs,
    merging: Merging,
    row: tl.tensor,
    PIECES: tl.constexpr,
    DIM: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    rows, channels = row + tl.arange(0, 1), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    row_max, row_sum = tl.full([1], LOWEST, tl.float32), tl.zeros([1], tl.float32)
    total = tl.zeros([1, CHANNELS], tl.float32)
    await_earlier_kernels(DEPENDENT_LAUNCH)
    for first in tl.range(0, merging.pieces, PIECES, num_stages=1):
        pieces = first + tl.arange(0, PIECES)
        places = rows[:, None] + place_of(merging, pieces)[None, :]
        present = (pieces < merging.pieces)[None, :]
        values = tl.load(
            shares.partials + places[:, :, None] * DIM + channels, present[:, :, None] & (channels < DIM), 0.0
        )
        lse = tl.load(shares.lse + places, present, float("inf"))
        weights, shrink, row_max, row_sum = weigh_pieces(lse, rows, row_max, row_sum)
        total = total * shrink[:, None] + tl.sum(values * weights[:, :, None], 1)
    store_merged(outputs, merging, (total,), row_max, row_sum, rows, DIM, DEPENDENT_LAUNCH)


@triton.jit
def merge_many_rows(
    shares: Shares,
    outputs: Outputs,
    merging: Merging,
    first_row: tl.tensor,
    DIM: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """In strips so narrow that each row has its own lanes. A thread then works out one row's weights, not all."""
    WIDTH: tl.constexpr = CHANNELS // MANY_ROWS
    STRIPS: tl.constexpr = (min(DIM, CHANNELS) + WIDTH - 1) // WIDTH
    rows, channels = first_row + tl.arange(0, MANY_ROWS), tl.program_id(1) * CHANNELS + tl.arange(0, WIDTH)[None, :]
    row_max, row_sum = tl.full([MANY_ROWS], LOWEST, tl.float32), tl.zeros([MANY_ROWS], tl.float32)
    strips: tl.tuple = ()
    for _ in tl.static_range(STRIPS):
        strips += (tl.zeros([MANY_ROWS, WIDTH], tl.float32),)
    await_earlier_kernels(DEPENDENT_LAUNCH)
    for first in tl.range(0, merging.pieces, FEW_PIECES, num_stages=1):
        for step in tl.static_range(FEW_PIECES):  # their loads overlap
            places = place_of(merging, first + step) + rows[:, None]
            present = (rows < merging.end_row)[:, None] & (first + step < merging.pieces)
            lse = tl.load(shares.lse + places, present, float("inf"))
            weights, shrink, row_max, row_sum = weigh_pieces(lse, rows, row_max, row_sum)
            pointers, earlier, strips = shares.partials + places * DIM + channels, strips, ()
            for strip in tl.static_range(STRIPS):
                values = tl.load(pointers + strip * WIDTH, present & (channels < DIM - strip * WIDTH), 0.0)
                strips += (earlier[strip] * shrink[:, None] + values * weights,)
    store_merged(outputs, merging, strips, row_max, row_sum, rows, DIM, DEPENDENT_LAUNCH)


@triton.jit(do_not_specialize=["q_len", "head_count", "rows_each", "admits_early"])
def combine_partials(
    shares: Shares,
    outputs: Outputs,
    cu_seqlens_q: tl.tensor,
    q_len: tl.tensor,
    head_count: tl.tensor,
    rows_each: tl.tensor,
    admits_early: tl.tensor,
    DIM: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """`rows_each` is 1 or MANY_ROWS."""
    if admits_early != 0:  # the pieces fill the card, so the next kernel can only take their places as they end
        admit_next_kernel(DEPENDENT_LAUNCH)
    piece_rows = q_len * head_count
    batch, row_tile = divide(tl.program_id(0), tl.cdiv(piece_rows, rows_each))
    first_row, first_token = row_tile * rows_each, 0
    # Places and lengths were written before this kernel was admitted. Volatile, since the L1 cache may hold older ones.
    first_piece = tl.load(shares.places + 2 * batch, volatile=True)
    pieces = tl.load(shares.places + 2 * batch + 1, volatile=True)
    if cu_seqlens_q is not None:
        first_token = tl.load(cu_seqlens_q + batch, volatile=True)
        q_len = tl.minimum(q_len, tl.load(cu_seqlens_q + batch + 1, volatile=True) - first_token)
    end_row = tl.minimum(first_row + rows_each, q_len * head_count)
    if (pieces == 1) | (end_row <= first_row):  # already in the output, or nothing to merge
        if tl.program_id(0) == 0:  # later kernels take this one's end for the end of the pieces too
            await_earlier_kernels(DEPENDENT_LAUNCH)
        return
    merging = Merging(batch, first_piece * piece_rows, 0, pieces, piece_rows, first_token, 0, head_count, end_row)
    # Each branch waits for the pieces itself, so that the jump to its cold code is over by the time that they end.
    if rows_each > 1 and pieces <= SOME_PIECES:
        merge_many_rows(shares, outputs, merging, first_row, DIM, DEPENDENT_LAUNCH)
    elif pieces <= FEW_PIECES:
        merge_row(shares, outputs, merging, first_row, FEW_PIECES, DIM, DEPENDENT_LAUNCH)
    elif pieces <= SOME_PIECES:
        merge_row(shares, outputs, merging, first_row, SOME_PIECES, DIM, DEPENDENT_LAUNCH)
    else:
        for row in range(first_row, end_row):
            merge_row(shares, outputs, merging, row, MANY_PIECES, DIM, DEPENDENT_LAUNCH)
