"""Merges the pieces of a balanced decode, of which each sequence has its own number."""

import triton
import triton.language as tl

from autotune_kernels.device.addressing import admit_next_kernel, await_earlier_kernels, divide
from autotune_kernels.device.arguments import Outputs
from autotune_kernels.device.balancing import Shares
from autotune_kernels.device.numerics import LOG2_E, LOWEST
from autotune_kernels.device.results import normalize, store_rows
from autotune_kernels.device.softmax import softmax_step

CHANNELS = tl.constexpr(128)
"""Of one row, for each program, which is one warp."""
FEW_PIECES, MANY_PIECES = tl.constexpr(4), tl.constexpr(32)


@triton.jit
def merge(
    shares: Shares,
    first_row: tl.tensor,
    slot_rows: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    AT_ONCE: tl.constexpr,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One row's state of the softmax, in which a piece stands for a key, and its log-sum-exp for the score."""
    row_max, row_sum = tl.full([1], LOWEST, tl.float32), tl.zeros([1], tl.float32)
    total = tl.zeros([1, CHANNELS], tl.float32)
    for first in tl.range(0, count, AT_ONCE, num_stages=1):
        pieces = first + tl.arange(0, AT_ONCE)
        rows, present = first_row + pieces * slot_rows, pieces < count
        values = tl.load(shares.partials + rows[:, None] * DIM + channels, present[:, None] & (channels < DIM), 0.0)
        lse = tl.load(shares.lse + rows, present, float("inf"))
        scores = tl.where(lse == float("inf"), float("-inf"), lse)  # +inf: the row sees no key in this piece
        scale = tl.full([1], LOG2_E, tl.float32)
        weights, shrink, row_max, row_sum = softmax_step(scores[None, :], scale, row_max, row_sum)
        total = total * shrink[:, None] + tl.sum(values * weights.reshape(AT_ONCE, 1), 0)[None, :]
    return total, row_max, row_sum


@triton.jit(do_not_specialize=["q_len", "head_count", "admits_early"])
def combine_pieces(
    shares: Shares,
    outputs: Outputs,
    cu_seqlens_q: tl.tensor,
    q_len: tl.tensor,
    head_count: tl.tensor,
    admits_early: tl.tensor,
    DIM: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    if admits_early != 0:  # the pieces fill the card, so the next kernel can only take their places as they end
        admit_next_kernel(DEPENDENT_LAUNCH)
    slot_rows = q_len * head_count
    batch, row = divide(tl.program_id(0), slot_rows)
    token, head = divide(row, head_count)
    await_earlier_kernels(DEPENDENT_LAUNCH)
    first_slot, count = tl.load(shares.places + 2 * batch), tl.load(shares.places + 2 * batch + 1)
    if cu_seqlens_q is not None:
        token += tl.load(cu_seqlens_q + batch)
        if token >= tl.load(cu_seqlens_q + batch + 1):
            return
    first_row = first_slot * slot_rows + row
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    if count <= FEW_PIECES:
        total, row_max, row_sum = merge(shares, first_row, slot_rows, count, channels, FEW_PIECES, DIM)
    else:
        total, row_max, row_sum = merge(shares, first_row, slot_rows, count, channels, MANY_PIECES, DIM)
    # Otherwise only now: the next kernel's programs would crowd whichever multiprocessors had room.
    admit_next_kernel(DEPENDENT_LAUNCH)
    # A packed output has a batch stride of 0.
    one_row = tl.zeros([1], tl.int32)
    tokens, heads, wanted = token + one_row, head + one_row, one_row == 0
    values = normalize(outputs, total, row_max, row_sum, batch, tokens, heads, wanted)
    store_rows(outputs.out, values, batch, tokens, heads, wanted, channels, DIM)
