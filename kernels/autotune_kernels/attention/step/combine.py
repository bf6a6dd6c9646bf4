"""Combines the pieces of a step's short and long sequences. The programs of a tile's headers share out its rows."""

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import await_earlier_kernels, divide
from autotune_kernels.attention.common.arguments import Outputs
from autotune_kernels.attention.common.combine_partials import (
    MANY_PIECES,
    MANY_ROWS,
    SOME_PIECES,
    Merging,
    merge_many_rows,
    merge_row,
)
from autotune_kernels.attention.common.partials import Shares
from autotune_kernels.attention.step.work import HEADER_WORDS, Header

ROWS_FOR_A_PROGRAM = tl.constexpr(32)
"""A header has one program for so many rows of a tile. More would take longer to start than to combine."""


@triton.jit(do_not_specialize=["short_programs", "short_block_m", "long_block_m", "group_size"])
def combine_step(
    short: Shares,
    long: Shares,
    outputs: Outputs,
    short_programs: tl.tensor,
    short_block_m: tl.tensor,
    long_block_m: tl.tensor,
    group_size: tl.tensor,
    DIM: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    is_short = tl.program_id(0) < short_programs
    partials, lse = tl.where(is_short, short.partials, long.partials), tl.where(is_short, short.lse, long.lse)
    block_m = tl.where(is_short, short_block_m, long_block_m)
    programs_each = tl.cdiv(block_m, ROWS_FOR_A_PROGRAM)
    index, own = divide(tl.program_id(0) - tl.where(is_short, 0, short_programs), programs_each)
    words = tl.where(is_short, short.places, long.places) + index * HEADER_WORDS
    await_earlier_kernels(DEPENDENT_LAUNCH)
    loaded: tl.tuple = ()
    for word in tl.static_range(HEADER_WORDS):
        loaded += (tl.load(words + word),)
    header = Header(*loaded)
    if header.pieces == 0:
        return

    place, first_head = header.second_place - block_m, header.kv_head * group_size
    merging = Merging(
        0, place - header.first_row, header.first_place - place, header.pieces, block_m, header.q_start, first_head,
        group_size, header.end_row,
    )  # fmt: skip
    sharers, sharer = (header.pieces - 1) * programs_each, header.rank * programs_each + own
    if header.pieces > SOME_PIECES:
        for row in range(header.first_row + sharer, header.end_row, sharers):
            merge_row(Shares(partials, lse, None, None), outputs, merging, row, MANY_PIECES, DIM, DEPENDENT_LAUNCH)
    else:
        for row in range(header.first_row + sharer * MANY_ROWS, header.end_row, sharers * MANY_ROWS):
            merge_many_rows(Shares(partials, lse, None, None), outputs, merging, row, DIM, DEPENDENT_LAUNCH)
