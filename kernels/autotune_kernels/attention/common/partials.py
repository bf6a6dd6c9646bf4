"""What the pieces of a divided sequence leave for whoever merges them, and how they are weighed."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.attention.common.softmax import softmax_step
from autotune_kernels.runtime.numerics import LOG2_E


class Shares(NamedTuple):
    partials: Any
    """fp32 [pieces, q_len, heads, v_head_dim], each normalized by itself."""
    lse: Any
    """fp32 [pieces, q_len, heads]."""
    places: Any
    """int32 [batch, 2], for `combine_partials`: a sequence's first piece, and how many it has."""
    arrivals: Any
    """int64 [batch, work tiles], for `fixup`. None in a kernel that cannot merge."""


@triton.jit
def filled_like(indices: tl.tensor, number: tl.constexpr) -> tl.tensor:
    """In fp32. Unlike `tl.full`, it keeps a Gluon tensor's layout."""
    return (indices * 0).to(tl.float32) + number


@triton.jit
def weigh_pieces(lse: tl.tensor, rows: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    """A step of a softmax in which a piece stands for a key, and its log-sum-exp for the score."""
    # Scaled here: fused with the subtraction in one layout and not in another, a weight would have two values.
    scores = tl.where(lse == float("inf"), float("-inf"), lse * LOG2_E)  # +inf: the row sees no key in this piece
    return softmax_step(scores, filled_like(rows, 1.0), row_max, row_sum)
