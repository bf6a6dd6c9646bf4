"""A chunk of queries against a quantized cache on Hopper, in Gluon, with no 16-bit copy of K or V in any memory.

It computes K·Qᵀ and Vᵀ·Pᵀ, since only the left operand of Hopper's matmul can come from registers, where K and V are
dequantized. One warpgroup turns keys into weights, one for each 128 of V's channels sums the values, and a last loads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from autotune_kernels.attention.common.addressing import admit_next_kernel
from autotune_kernels.attention.common.arguments import Cache, Lengths, Outputs, ScoreTerms, Sizes, Strided, WorkTile
from autotune_kernels.attention.common.kv_loading import tensor_scale
from autotune_kernels.attention.decode.kv_copy import make_buffers
from autotune_kernels.attention.schedule.split_kv import has_rows, locate_work
from autotune_kernels.attention.sm90.swap_ab.handover import GROUP_CHANNELS, STAGES, Handover, make_handover
from autotune_kernels.attention.sm90.swap_ab.producer import produce
from autotune_kernels.attention.sm90.swap_ab.pv_consumer import consume_values
from autotune_kernels.attention.sm90.swap_ab.qk_consumer import consume_keys
from autotune_kernels.attention.sm90.swap_ab.queries import Queries, make_queries, share_queries
from autotune_kernels.runtime.numerics import LOG2_E


@gluon.jit
def share_then_sum(
    q: Strided,
    k: Cache,
    v: Cache,
    queries: Queries,
    buffers: gl.tuple,
    handover: Handover,
    outputs: Outputs,
    work: WorkTile,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """These warpgroups have nothing to sum at first, so they share out the loading of Q."""
    OWN_ROWS: gl.constexpr = queries.tile.shape[0] * GROUP_CHANNELS // V.dim
    share_queries(queries, q, work, scale * tensor_scale(k, K), GROUP * OWN_ROWS, OWN_ROWS, K, SPEC)
    mbarrier.arrive(handover.can_weigh.index(0))
    consume_values(v, buffers[1], handover, outputs, work, GROUP, V, SPEC)


@gluon.jit(do_not_specialize=Sizes._fields)
def sm90_swap_ab_attention(
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Outputs,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: gl.tensor,
    q_len: gl.tensor,
    seqlen: gl.tensor,
    appended: gl.tensor,
    window_left: gl.tensor,
    window_right: gl.tensor,
    table_stride: gl.tensor,
    kv_heads: gl.tensor,
    first_head: gl.tensor,
    sections: gl.tensor,
    row_tiles: gl.tensor,
    section_heads: gl.tensor,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BY_TMA: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Takes its arguments as `split_kv_attention` does."""
    PV_GROUPS: gl.constexpr = V.dim // GROUP_CHANNELS
    PRODUCER_WARPS: gl.constexpr = 1 if BY_TMA else 4
    handover = make_handover(BLOCK_M, BLOCK_N, PV_GROUPS)
    queries = make_queries(BLOCK_M, K.dim)
    buffers = make_buffers(STAGES, BLOCK_N, K, BY_TMA), make_buffers(STAGES, BLOCK_N, V, BY_TMA)
    sizes = Sizes(
        q_len, seqlen, appended, window_left, window_right, table_stride, kv_heads, first_head, sections, row_tiles,
        section_heads,
    )  # fmt: skip
    scale = softmax_scale * LOG2_E
    work = locate_work(lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
    admit_next_kernel(SPEC.dependent_launch)
    if not has_rows(work, SPEC):
        return
    # The first partition has the registers that the others leave.
    if PV_GROUPS == 1:
        gl.warp_specialize(
            [
                (consume_keys, (q, k, queries, buffers[0], handover, terms, work, scale, K, SPEC)),
                (share_then_sum, (q, k, v, queries, buffers, handover, outputs, work, scale, 0, K, V, SPEC)),
                (produce, (k, v, buffers, handover, lengths, work, BY_TMA, K, V, SPEC)),
            ],
            [4, PRODUCER_WARPS],
            [224, 56],
        )
    else:
        gl.warp_specialize(
            [
                (consume_keys, (q, k, queries, buffers[0], handover, terms, work, scale, K, SPEC)),
                (share_then_sum, (q, k, v, queries, buffers, handover, outputs, work, scale, 0, K, V, SPEC)),
                (share_then_sum, (q, k, v, queries, buffers, handover, outputs, work, scale, 1, K, V, SPEC)),
                (produce, (k, v, buffers, handover, lengths, work, BY_TMA, K, V, SPEC)),
            ],
            [4, 4, PRODUCER_WARPS],
            [168, 168, 24 if BY_TMA else 32],
        )
