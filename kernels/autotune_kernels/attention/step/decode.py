"""A step's short sequences on the swap-AB or the warp-split kernel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.attention.common.arguments import Cache, Lengths, Outputs, ScoreTerms, Strided
from autotune_kernels.attention.common.partials import Shares
from autotune_kernels.attention.decode.swap_ab import attend_swap_ab
from autotune_kernels.attention.decode.warp_split import attend_warp_split
from autotune_kernels.attention.schedule.workers import LANES
from autotune_kernels.attention.step.stream_k import attend_to_stretch
from autotune_kernels.attention.step.work import StepSizes


@gluon.jit(do_not_specialize=[*StepSizes._fields, "follows_long"])
def decode_step_attention(
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Outputs,
    shares: Shares,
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
    start_tiles: gl.tensor,
    follows_long: gl.tensor,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    SPLITS_WARPS: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
) -> None:
    sizes = StepSizes(capacity, window_left, window_right, table_stride, kv_heads, batch_size, short_rows, start_tiles)
    lanes = gl.arange(0, LANES, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    attend_to_stretch(
        attend_warp_split if SPLITS_WARPS else attend_swap_ab, lanes, q, k, v, outputs, shares, lengths, terms,
        softmax_scale, sizes, follows_long, BLOCK_M, BLOCK_N, STAGES, K, V, SPEC, DEPENDENT_LAUNCH,
    )  # fmt: skip
