"""`transposed` or `sliced` on a stream-K decode's pieces. Apart from `schedule`, which must load without Gluon."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.attention.common.arguments import Cache, Lengths, Outputs, ScoreTerms, Strided
from autotune_kernels.attention.common.partials import Shares
from autotune_kernels.attention.decode.prefetch import (
    is_prefetching_warp,
    prefetch_block_table,
    prefetch_first_sequence,
)
from autotune_kernels.attention.decode.swap_ab import swap_ab_attention
from autotune_kernels.attention.decode.warp_split import warp_split_attention
from autotune_kernels.attention.schedule.stream_k import attend_to_worker
from autotune_kernels.attention.schedule.whole_sequences import Tradeoff
from autotune_kernels.attention.schedule.workers import LANES, BatchSizes


@gluon.constexpr_function
def merging_layout(rows: int, warps: int) -> gl.BlockedLayout:
    """Each row has its own threads, so that a thread works out one row's weights."""
    warp_rows = rows // warps
    return gl.BlockedLayout([1, 4], [warp_rows, 32 // warp_rows], [warps, 1], [1, 0])


@gluon.jit(do_not_specialize=[*BatchSizes._fields, "prefetching_workers", "last_page"])
def stream_k_decode_attention(
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Outputs,
    shares: Shares,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: gl.tensor,
    tradeoff: Tradeoff,
    q_len: gl.tensor,
    seqlen: gl.tensor,
    appended: gl.tensor,
    window_left: gl.tensor,
    window_right: gl.tensor,
    table_stride: gl.tensor,
    kv_heads: gl.tensor,
    row_tiles: gl.tensor,
    batch_size: gl.tensor,
    workers: gl.tensor,
    laps: gl.tensor,
    last_pieces: gl.tensor,
    publishing_worker: gl.tensor,
    prefetching_workers: gl.tensor,
    last_page: gl.tensor,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
    SLICED: gl.constexpr,
) -> None:
    sizes = BatchSizes(
        q_len, seqlen, appended, window_left, window_right, table_stride, kv_heads, row_tiles, batch_size, workers,
        laps, last_pieces, publishing_worker,
    )  # fmt: skip
    lanes = gl.arange(0, LANES, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    MERGING: gl.constexpr = merging_layout(BLOCK_M, gl.num_warps())
    rows, channels = gl.arange(0, BLOCK_M, gl.SliceLayout(1, MERGING)), gl.arange(0, V.dim, gl.SliceLayout(0, MERGING))
    if tradeoff is not None:
        if lengths.block_table is not None:
            if is_prefetching_warp():
                prefetch_block_table(lanes, lengths.block_table, sizes, SPEC)
        if (gl.program_id(1) < prefetching_workers) & is_prefetching_warp():
            prefetch_first_sequence(lanes, q, k, v, lengths, sizes, last_page, BLOCK_M, K, V, SPEC)
    attend_to_worker(
        warp_split_attention if SLICED else swap_ab_attention, lanes, rows, channels, q, k, v, outputs, shares, lengths,
        terms, softmax_scale, tradeoff, sizes, BLOCK_M, BLOCK_N, STAGES, K, V, SPEC, DEPENDENT_LAUNCH,
    )  # fmt: skip
