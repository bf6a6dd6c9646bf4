"""Merges the shares of a call whose sequences are all split alike.

A decode waits for this kernel with the memory idle, so its time is its latency: one round of loads, and few barriers.
"""

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import admit_next_kernel, await_earlier_kernels, divide
from autotune_kernels.attention.common.arguments import Outputs
from autotune_kernels.attention.common.epilogue import store_finished
from autotune_kernels.attention.schedule.tiling import MAX_SPLITS
from autotune_kernels.runtime.numerics import LOWEST

OPTIONS = {"num_warps": 2, "maxnreg": 128}
"""With no limit, ptxas saves registers by starting some loads only when others have ended."""
STEP_VALUES = tl.constexpr(4 * 32 * OPTIONS["num_warps"])
"""One load of 16 bytes in each thread."""
FEW_SPLITS, MANY_SPLITS, MOST_SPLITS = tl.constexpr(8), tl.constexpr(128), tl.constexpr(MAX_SPLITS)
FEW_SPLITS_ROWS, FEW_SPLITS_CHANNELS = tl.constexpr(8), tl.constexpr(64)
CHANNELS = tl.constexpr(32)
"""Of a program that takes one row. Beyond MANY_SPLITS, its registers hold half as many."""


def program_shape(splits: int) -> tuple[int, int]:
    """The rows and channels that each program takes."""
    if splits <= FEW_SPLITS.value:
        return FEW_SPLITS_ROWS.value, FEW_SPLITS_CHANNELS.value
    return 1, CHANNELS.value if splits <= MANY_SPLITS.value else CHANNELS.value // 2


@triton.jit
def load_stats(stats: tl.tensor, present: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(stats, present, LOWEST), tl.load(stats + 1, present, 0.0)


@triton.jit
def load_shares(partials: tl.tensor, present: tl.tensor, channels: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(partials, present[:, None] & (channels < DIM)[None, :], 0.0)


@triton.jit
def store_combined(
    outputs: Outputs,
    total: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    counts: tl.tuple,
    DIM: tl.constexpr,
) -> None:
    row_count, batch_tokens, head_count = counts
    tokens, heads = divide(rows, head_count)
    batch, tokens = divide(tokens, batch_tokens)
    store_finished(outputs, total, row_max, row_sum, batch, tokens, heads, rows < row_count, channels, DIM)


@triton.jit
def combine_rows(
    outputs: Outputs, counts: tl.tuple, splits: tl.tensor, DIM: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr
) -> None:
    """Of up to FEW_SPLITS splits, all of which each thread loads for its own channels."""
    rows = tl.program_id(0) * FEW_SPLITS_ROWS + tl.arange(0, FEW_SPLITS_ROWS)
    channels = tl.program_id(1) * FEW_SPLITS_CHANNELS + tl.arange(0, FEW_SPLITS_CHANNELS)
    first_slots, row_splits = rows.to(tl.int64) * splits, tl.where(rows < counts[0], splits, 0)
    stats = outputs.partial_stats + 2 * first_slots
    partials = outputs.partials + first_slots[:, None] * DIM + channels[None, :]
    await_earlier_kernels(DEPENDENT_LAUNCH)
    admit_next_kernel(DEPENDENT_LAUNCH)
    loaded: tl.tuple = ()
    row_max = tl.full([FEW_SPLITS_ROWS], LOWEST, tl.float32)
    for split in tl.static_range(FEW_SPLITS):
        present = split < row_splits
        share_max, share_sum = load_stats(stats + 2 * split, present)
        loaded += ((share_max, share_sum, load_shares(partials + split * DIM, present, channels, DIM)),)
        row_max = tl.maximum(row_max, share_max)
    row_sum, total = tl.zeros_like(row_max), tl.zeros(partials.shape, tl.float32)
    for split in tl.static_range(FEW_SPLITS):
        share_max, share_sum, shares = loaded[split]
        weights = tl.exp2(share_max - row_max)
        row_sum, total = row_sum + share_sum * weights, total + shares * weights[:, None]
    store_combined(outputs, total, row_max, row_sum, rows, channels, counts, DIM)


@triton.jit
def sum_of_weights(stats: tl.tensor, splits: tl.tensor, SPLITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A row's largest score and total weight. Every warp works out both, which needs no barrier."""
    lanes = tl.arange(0, 32)
    loaded: tl.tuple = ()
    lane_max, lane_sum = tl.full([32], LOWEST, tl.float32), tl.zeros([32], tl.float32)
    for first in tl.static_range(0, SPLITS, 32):
        loaded += (load_stats(stats + 2 * lanes + 2 * first, first < splits - lanes),)
        lane_max = tl.maximum(lane_max, loaded[-1][0])
    row_max = tl.max(lane_max, 0)
    for step in tl.static_range(len(loaded)):
        share_max, share_sum = loaded[step]
        lane_sum += share_sum * tl.exp2(share_max - row_max)
    return row_max, tl.sum(lane_sum, 0)


@triton.jit
def combine_row(
    outputs: Outputs,
    counts: tl.tuple,
    splits: tl.tensor,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Of up to SPLITS splits. In steps so small that each thread loads its own splits' maxima, and exchanges none."""
    STEP: tl.constexpr = STEP_VALUES // WIDTH
    first_slot, steps = tl.program_id(0).to(tl.int64) * splits, tl.arange(0, STEP)
    channels = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    stats = outputs.partial_stats + 2 * first_slot
    partials = outputs.partials + first_slot * DIM + (steps[:, None] * DIM + channels[None, :])
    await_earlier_kernels(DEPENDENT_LAUNCH)
    admit_next_kernel(DEPENDENT_LAUNCH)
    loaded: tl.tuple = ()
    for first in tl.static_range(0, SPLITS, STEP):
        present = first < splits - steps
        share_max = tl.load(stats + 2 * steps + 2 * first, present, LOWEST)
        loaded += ((share_max, load_shares(partials + first * DIM, present, channels, DIM)),)
    row_max, row_sum = sum_of_weights(stats, splits, SPLITS)
    total = tl.zeros([STEP, WIDTH], tl.float32)
    for step in tl.static_range(len(loaded)):
        share_max, shares = loaded[step]
        total += shares * tl.exp2(share_max - row_max)[:, None]
    rows = tl.program_id(0) + tl.arange(0, 1)
    store_combined(outputs, tl.sum(total, 0)[None, :], row_max[None], row_sum[None], rows, channels, counts, DIM)


@triton.jit(do_not_specialize=["row_count", "batch_tokens", "head_count", "splits"])
def combine_splits(
    outputs: Outputs,
    row_count: tl.tensor,
    batch_tokens: tl.tensor,
    head_count: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """The tile is picked at run time, so that one binary serves every length, and before the wait, which hides that."""
    counts = (row_count, batch_tokens, head_count)
    if splits <= FEW_SPLITS:
        combine_rows(outputs, counts, splits, DIM, DEPENDENT_LAUNCH)
    elif splits <= 32:
        combine_row(outputs, counts, splits, 32, CHANNELS, DIM, DEPENDENT_LAUNCH)
    elif splits <= 64:
        combine_row(outputs, counts, splits, 64, CHANNELS, DIM, DEPENDENT_LAUNCH)
    elif splits <= MANY_SPLITS:
        combine_row(outputs, counts, splits, MANY_SPLITS, CHANNELS, DIM, DEPENDENT_LAUNCH)
    else:
        combine_row(outputs, counts, splits, MOST_SPLITS, CHANNELS // 2, DIM, DEPENDENT_LAUNCH)
