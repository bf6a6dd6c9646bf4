"""The shared memory through which the warpgroups of `sm90_swap_ab_attention` hand each other their work.

One ring orders it all. A buffer of weights is `full` only after the one before it is `free`, and `free` once its values
are summed and the copies that it set off have landed. So K's and V's buffers need no barriers of their own.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.attention.sm90.rings import barriers, make_ring

STAGES = gl.constexpr(3)
"""Of K and of V: one is being read, one has landed, and one is on its way."""
GROUP_CHANNELS = gl.constexpr(128)
"""Of V, for each warpgroup that sums values."""
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Handover(NamedTuple):
    weights: Any
    """A ring of [keys, rows] tiles."""
    head_start: Any
    """Barriers like that ring's `full`, for the first warpgroup that sums. They do not wait for a vacancy."""
    has_shrunk: Any
    """For each tile of weights, whether the earlier tiles' sums must first be multiplied by its `shrink`."""
    shrink: Any
    row_max: Any
    row_sum: Any
    can_weigh: Any
    """A barrier: Q and the first tiles of K have landed."""
    can_sum: Any
    """A barrier: the first tiles of V have landed."""
    finished: Any
    """A barrier: `row_max` and `row_sum` are final."""


@gluon.jit
def make_vectors(SHAPE: gl.constexpr, dtype: gl.constexpr = gl.float32) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def make_handover(BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, PV_GROUPS: gl.constexpr) -> Handover:
    return Handover(
        make_ring(gl.float16, 2, BLOCK_N, BLOCK_M, PV_GROUPS + 1),
        barriers(2, 1),
        make_vectors([2, 1], gl.int32),
        make_vectors([2, BLOCK_M]),
        make_vectors([BLOCK_M]),
        make_vectors([BLOCK_M]),
        barriers(1, PV_GROUPS + 1),
        barriers(1, 1),
        barriers(1, PV_GROUPS + 1),
    )


@gluon.jit
def side_by_side(left: gl.tensor, right: gl.tensor, RUN: gl.constexpr) -> gl.tensor:
    """RUN columns from each in turn."""
    ROWS: gl.constexpr = left.shape[0]
    COLUMNS: gl.constexpr = left.shape[1]
    return gl.join(left, right).reshape(ROWS, COLUMNS // RUN, RUN, 2).permute(0, 1, 3, 2).reshape(ROWS, 2 * COLUMNS)
