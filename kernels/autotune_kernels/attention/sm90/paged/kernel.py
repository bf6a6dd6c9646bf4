"""A step's long sequences on Hopper: one warpgroup fetches pages, and two run the `mainloop`.

A tile's rows are a KV head's whole group for one token after another, so a short turn reads its history once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.attention.common.addressing import admit_next_kernel, await_earlier_kernels
from autotune_kernels.attention.common.arguments import Cache, Lengths, Outputs, ScoreTerms, Strided
from autotune_kernels.attention.common.gluon_tiles import arange
from autotune_kernels.attention.common.kv_loading import tensor_scale
from autotune_kernels.attention.schedule.claims import TRIALS, make_schedule
from autotune_kernels.attention.schedule.pieces import LANES, BatchSizes
from autotune_kernels.attention.sm90.consumers import consumer
from autotune_kernels.attention.sm90.mainloop import declare_vote
from autotune_kernels.attention.sm90.paged.consumer import consume
from autotune_kernels.attention.sm90.paged.producer import PRODUCER_THREADS, make_tickets, produce
from autotune_kernels.attention.sm90.paged.staging import Staging
from autotune_kernels.attention.sm90.rings import GROUP_ROWS, barriers, make_ring
from autotune_kernels.runtime.numerics import LOG2_E


@gluon.jit(do_not_specialize=BatchSizes._fields)
def sm90_paged_attention(
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Outputs,
    headers: gl.tensor,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: gl.tensor,
    capacity: gl.tensor,
    window_left: gl.tensor,
    window_right: gl.tensor,
    table_stride: gl.tensor,
    kv_heads: gl.tensor,
    batch_size: gl.tensor,
    short_rows: gl.tensor,
    counter: gl.tensor,
    staging: Staging,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    Q_STAGES: gl.constexpr,
    Q_HELD: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    PRODUCER_REGISTERS: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    ROW_GROUPS: gl.constexpr = BLOCK_M // GROUP_ROWS
    GROUPS: gl.constexpr = 2
    # With this producer, taking turns loses up to 7%.
    FIRST: gl.constexpr = consumer(0, GROUPS, ROW_GROUPS, False)
    SECOND: gl.constexpr = consumer(1, GROUPS, ROW_GROUPS, False)
    dtype: gl.constexpr = q.data.dtype.element_ty if K.planes == 1 else gl.float16
    rings = (
        make_ring(dtype, Q_STAGES * ROW_GROUPS, GROUP_ROWS, K.dim, GROUPS // ROW_GROUPS, PRODUCER_THREADS),
        make_ring(dtype, STAGES, BLOCK_N, K.dim, GROUPS, PRODUCER_THREADS),
        make_ring(dtype, STAGES, BLOCK_N, V.dim, GROUPS, PRODUCER_THREADS),
        make_tickets(GROUPS),
        barriers(1, GROUPS if ROW_GROUPS == 1 and K.planes > 1 else 0),
    )
    sizes = BatchSizes(0, capacity, 0, window_left, window_right, table_stride, kv_heads, batch_size, short_rows)
    declare_vote()
    await_earlier_kernels(SPEC.dependent_launch)
    admit_next_kernel(SPEC.dependent_launch)
    schedule = make_schedule(arange(TRIALS * LANES), headers, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
    scale = softmax_scale * LOG2_E * tensor_scale(k, K)
    # Constants turn into run-time values in a tuple that is given a name, so the partitions are written out.
    gl.warp_specialize(
        [
            (consume, (rings, v, outputs, lengths, terms, sizes, scale, FIRST, BLOCK_M, Q_HELD, K, V, SPEC)),
            (consume, (rings, v, outputs, lengths, terms, sizes, scale, SECOND, BLOCK_M, Q_HELD, K, V, SPEC)),
            (produce, (rings, q, k, v, staging, schedule, counter, headers, lengths, sizes, BLOCK_M, K, V, SPEC)),
        ],
        [4, 4],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )
