"""The online softmax, in base 2. A row's state is its largest score so far and its sum of weights relative to that.

The largest score starts at the lowest finite float, not -inf, so that a row with nothing to see yields no NaN.
"""

import triton
import triton.language as tl

from autotune_kernels.runtime.numerics import LOG2_E


@triton.jit
def softmax_step(
    scores: tl.tensor, scale: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Takes in [rows, keys] scores, to be multiplied by a positive scale a row.

    Returns their weights, the factor by which all earlier weights shrink, and the new state.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale[:, None] - new_max[:, None])
    shrink = tl.exp2(row_max - new_max)
    return weights, shrink, new_max, row_sum * shrink + tl.sum(weights, 1)


@triton.jit
def softmax_finish(
    row_max: tl.tensor, row_sum: tl.tensor, sinks: tl.tensor, heads: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The factor that normalizes each row's weighted sum, and its natural log-sum-exp. `sinks` may be None."""
    shrink = 1.0
    if sinks is not None:
        sink = tl.load(sinks + heads).to(tl.float32) * LOG2_E
        new_max = tl.maximum(row_max, sink)
        shrink = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * shrink + tl.exp2(sink - new_max)
    empty = row_sum == 0
    row_sum = tl.where(empty, 1.0, row_sum)
    return shrink / row_sum, tl.where(empty, float("inf"), (row_max + tl.log2(row_sum)) * (1 / LOG2_E))
