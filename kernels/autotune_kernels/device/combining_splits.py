"""Merges the shares of a call whose sequences are all split alike."""

import triton
import triton.language as tl

from autotune_kernels.attention.tiling import SPLITS_COMBINED_AT_ONCE
from autotune_kernels.device.addressing import admit_next_kernel, await_earlier_kernels
from autotune_kernels.device.arguments import Outputs
from autotune_kernels.device.numerics import LOWEST
from autotune_kernels.device.results import store_finished

FEW_SPLITS = tl.constexpr(8)
# The (rows, splits, channels) that a program takes at once. A larger tile's registers would slow the other calls.
FEW_SPLITS_TILE = tl.constexpr((8, 4, 64))
MANY_SPLITS_TILE = tl.constexpr((1, SPLITS_COMBINED_AT_ONCE, 32))


@triton.jit
def combine_rows(
    outputs: Outputs,
    row_count: tl.tensor,
    batch_tokens: tl.tensor,
    head_count: tl.tensor,
    splits: tl.tensor,
    TILE: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = TILE[0]
    SPLITS: tl.constexpr = TILE[1]
    CHANNELS: tl.constexpr = TILE[2]
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    wanted = rows < row_count
    row_max = tl.full([ROWS], LOWEST, tl.float32)
    row_sum = tl.zeros([ROWS], tl.float32)
    total = tl.zeros([ROWS, CHANNELS], tl.float32)
    for first in tl.range(0, splits, SPLITS, num_stages=1):
        split = first + tl.arange(0, SPLITS)
        # [ROWS, SPLITS, 1]
        slots = (rows.to(tl.int64)[:, None] * splits + split[None, :])[:, :, None]
        present = (wanted[:, None] & (split < splits)[None, :])[:, :, None]
        shares = tl.load(outputs.partials + slots * DIM + channels, present & (channels < DIM), 0.0)
        share_max = tl.load(outputs.partial_stats + 2 * slots, present, LOWEST)
        share_sum = tl.load(outputs.partial_stats + 2 * slots + 1, present, 0.0)

        new_max = tl.maximum(row_max, tl.max(share_max, 1).reshape(ROWS))
        weights = tl.exp2(share_max - new_max[:, None, None])
        shrink = tl.exp2(row_max - new_max)
        total = total * shrink[:, None] + tl.sum(shares * weights, 1)
        row_sum = row_sum * shrink + tl.sum(share_sum * weights, 1).reshape(ROWS)
        row_max = new_max
    tokens, heads = rows // head_count, rows % head_count
    batch, tokens = tokens // batch_tokens, tokens % batch_tokens
    store_finished(outputs, total, row_max, row_sum, batch, tokens, heads, wanted, channels, DIM)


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
    """The tile's shape is picked at run time, so that one binary serves every length."""
    await_earlier_kernels(DEPENDENT_LAUNCH)
    admit_next_kernel(DEPENDENT_LAUNCH)
    if splits <= FEW_SPLITS:
        combine_rows(outputs, row_count, batch_tokens, head_count, splits, FEW_SPLITS_TILE, DIM)
    else:
        combine_rows(outputs, row_count, batch_tokens, head_count, splits, MANY_SPLITS_TILE, DIM)
