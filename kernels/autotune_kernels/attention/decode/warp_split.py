"""Decode of a 16-bit cache in Gluon, for every architecture, with up to 16 rows in a tile.

Each warp takes its own slice of every tile's keys, with a softmax and sums of its own. So the warps exchange nothing
until the end, and none repeats another's work. The first axis of a three-axis tensor is the warp.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from autotune_kernels.attention.common.arguments import (
    Cache,
    Lengths,
    ScoreTerms,
    Strided,
    Sums,
    WorkTile,
)
from autotune_kernels.attention.common.gluon_tiles import mask_scores, sums_of
from autotune_kernels.attention.common.softmax import softmax_step
from autotune_kernels.attention.decode.kv_copy import buffer_layout, next_stage
from autotune_kernels.attention.decode.page_lookahead import take_runs
from autotune_kernels.attention.decode.pipeline import start_streams, take_planes
from autotune_kernels.runtime.numerics import LOG2_E, LOWEST


@gluon.constexpr_function
def product_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def operand_layout(side: int, warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(side, product_layout(warps), 2)


@gluon.jit
def for_each_warp(rows: gl.tensor) -> gl.tensor:
    """By way of shared memory. From a plain load, ptxas would put the registers in order again at every tile."""
    LEFT: gl.constexpr = operand_layout(0, gl.num_warps())
    buffer = gl.allocate_shared_memory(rows.dtype, rows.shape, buffer_layout(rows.shape[1], False), rows)
    return buffer.load(gl.SliceLayout(0, LEFT))[None, :, :].broadcast_to(gl.num_warps(), rows.shape[0], rows.shape[1])


@gluon.jit
def score(queries: gl.tensor, keys: gl.tensor) -> gl.tensor:
    """[warps, rows, keys], from [keys, channels]."""
    WARPS: gl.constexpr = gl.num_warps()
    slices = keys.reshape(WARPS, keys.shape[0] // WARPS, keys.shape[1]).permute(0, 2, 1)
    zeros = gl.zeros([WARPS, queries.shape[1], slices.shape[2]], gl.float32, product_layout(WARPS))
    return mma_v2(queries, gl.convert_layout(slices, operand_layout(1, WARPS), True), zeros)


@gluon.jit
def mask_slices(scores: gl.tensor, terms: ScoreTerms, work: WorkTile, tile: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """To the softmax, each row of each slice is a row."""
    WARPS: gl.constexpr = scores.shape[0]
    ROWS: gl.constexpr = scores.shape[1]
    KEYS: gl.constexpr = scores.shape[2]
    whole_rows = scores.permute(1, 0, 2).reshape(ROWS, WARPS * KEYS)
    if terms.scale_first or (tile < work.clear_begin) | (tile >= work.clear_end):
        whole_rows = mask_scores(whole_rows, terms, work, tile, SPEC)
    return whole_rows.reshape(ROWS, WARPS, KEYS).permute(1, 0, 2).reshape(WARPS * ROWS, KEYS)


@gluon.jit
def add_values(total: gl.tensor, shrink: gl.tensor, weights: gl.tensor, values: gl.tensor) -> gl.tensor:
    WARPS: gl.constexpr = total.shape[0]
    ROWS: gl.constexpr = total.shape[1]
    KEYS: gl.constexpr = weights.shape[1]
    weights = gl.convert_layout(weights.to(values.dtype).reshape(WARPS, ROWS, KEYS), operand_layout(0, WARPS), True)
    values = gl.convert_layout(values.reshape(WARPS, KEYS, values.shape[1]), operand_layout(1, WARPS), True)
    shrink = gl.convert_layout(shrink.reshape(WARPS, ROWS), gl.SliceLayout(2, total.type.layout), True)
    return mma_v2(weights, values, total * shrink[:, :, None])


@gluon.jit
def merge_slices(total: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    WARPS: gl.constexpr = total.shape[0]
    ROWS: gl.constexpr = total.shape[1]
    ALL_SLICES_IN_A_THREAD: gl.constexpr = gl.BlockedLayout([WARPS, 1, 4], [1, 4, 8], [1, WARPS, 1], [2, 1, 0])
    maxima = gl.convert_layout(row_max.reshape(WARPS, ROWS), gl.SliceLayout(2, ALL_SLICES_IN_A_THREAD))
    sums = gl.convert_layout(row_sum.reshape(WARPS, ROWS), maxima.type.layout)
    largest = gl.max(maxima, 0)
    shrink = gl.exp2(maxima - largest[None, :])
    merged = gl.sum(gl.convert_layout(total, ALL_SLICES_IN_A_THREAD) * shrink[:, :, None], 0)
    return merged, largest, gl.sum(sums * shrink, 0)


@gluon.jit
def attend_warp_split(
    q: Strided,
    k: Cache,
    v: Cache,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: gl.tensor,
    work: WorkTile,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> Sums:
    WARPS: gl.constexpr = gl.num_warps()
    KEYS: gl.constexpr = BLOCK_N // WARPS
    K_DIM: gl.constexpr = K.dim
    V_DIM: gl.constexpr = V.dim
    RIGHT: gl.constexpr = operand_layout(1, WARPS)
    K_LAYOUT: gl.constexpr = (
        gl.zeros([WARPS, K_DIM, KEYS], gl.int16, RIGHT).permute(0, 2, 1).reshape(BLOCK_N, K_DIM).type.layout
    )
    V_LAYOUT: gl.constexpr = gl.zeros([WARPS, KEYS, V_DIM], gl.int16, RIGHT).reshape(BLOCK_N, V_DIM).type.layout
    SOFTMAX: gl.constexpr = (
        gl.zeros([WARPS, BLOCK_M, KEYS], gl.float32, product_layout(WARPS)).reshape(WARPS * BLOCK_M, KEYS).type.layout
    )
    rows, k_buffers, v_buffers, entries = start_streams(q, k, v, lengths, work, BLOCK_M, BLOCK_N, STAGES, K, V, SPEC)

    queries, scale = for_each_warp(rows), softmax_scale * LOG2_E
    scale_left = gl.full([WARPS * BLOCK_M], 1.0 if terms.scale_first else scale, gl.float32, gl.SliceLayout(1, SOFTMAX))
    row_max, row_sum = gl.full_like(scale_left, LOWEST), gl.zeros_like(scale_left) + work.sequence.first_sum
    total = gl.zeros([WARPS, BLOCK_M, V_DIM], gl.float32, product_layout(WARPS))
    stage = 0
    for tile in range(work.tiles):
        runs, entries = take_runs(entries, lengths, work, tile + STAGES, BLOCK_N, SPEC)
        scores = score(queries, take_planes(k_buffers, stage, k, work, runs, K_LAYOUT, K, SPEC)[0])
        if terms.scale_first:
            scores *= scale
        scores_by_slice = gl.convert_layout(mask_slices(scores, terms, work, tile, SPEC), SOFTMAX, True)
        weights, shrink, row_max, row_sum = softmax_step(scores_by_slice, scale_left, row_max, row_sum)
        total = add_values(total, shrink, weights, take_planes(v_buffers, stage, v, work, runs, V_LAYOUT, V, SPEC)[0])
        stage = next_stage(k_buffers, stage)

    async_copy.wait_group(0)
    merged, largest, weight = merge_slices(total, row_max, row_sum)
    sums: Sums = sums_of(merged, largest, weight)
    return sums
