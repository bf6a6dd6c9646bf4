"""Decode in Gluon, for every architecture.

It computes K·Qᵀ and Vᵀ·Pᵀ. Tensor cores pad their left operand to 16 rows but their right one to only 8 columns, so a
few queries on the right take half the matmuls, scores and sums, and leave registers for longer tiles.

Several warps divide K's keys and V's channels. In between each takes all the scores, and repeats the others' softmax:
that is one exchange, where a shared softmax would take three.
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
from autotune_kernels.attention.common.kv_loading import tensor_scale
from autotune_kernels.attention.common.softmax import softmax_step
from autotune_kernels.attention.decode.kv_copy import next_stage
from autotune_kernels.attention.decode.page_lookahead import take_runs
from autotune_kernels.attention.decode.pipeline import start_streams, take_planes
from autotune_kernels.quant.dequantize import merge_planes, split_planes
from autotune_kernels.runtime.numerics import LOG2_E, LOWEST, rows_to_fp16


@gluon.constexpr_function
def product_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])


@gluon.constexpr_function
def left_layout(warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, product_layout(warps), 2)


@gluon.constexpr_function
def right_layout(warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(1, product_layout(warps), 2)


@gluon.jit
def values_layout(KEYS: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    """A tensor in the layout that makes a tile of V's words, transposed, a left operand."""
    WORDS: gl.constexpr = V.dim // V.planes
    return gl.zeros([WORDS, KEYS], gl.int16, left_layout(gl.num_warps())).T


@gluon.jit
def softmax_layout(ROWS: gl.constexpr, KEYS: gl.constexpr) -> gl.tensor:
    """A tensor in the layout that gives each warp all the scores."""
    WARPS: gl.constexpr = gl.num_warps()
    return gl.zeros([KEYS, ROWS], gl.float16, product_layout(WARPS) if WARPS == 1 else right_layout(WARPS)).T


@gluon.jit
def no_sums(ROWS: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    PLANES: gl.constexpr = V.planes
    WORDS: gl.constexpr = V.dim // V.planes
    total: gl.tuple = ()
    for _ in gl.static_range(PLANES):
        total += (gl.zeros([WORDS, ROWS], gl.float32, product_layout(gl.num_warps())),)
    return total


@gluon.jit
def score(keys: gl.tuple, queries: gl.tuple) -> gl.tensor:
    """[rows, keys], from the planes of each."""
    product = gl.zeros([keys[0].shape[0], queries[0].shape[1]], gl.float32, product_layout(gl.num_warps()))
    for plane in gl.static_range(len(keys)):
        product = mma_v2(keys[plane], queries[plane], product)
    return product.T


@gluon.jit
def weigh(
    scores: gl.tensor,
    scale: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    terms: ScoreTerms,
    work: WorkTile,
    tile: gl.tensor,
    SOFTMAX: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """As `softmax_step`, after the score terms and the mask."""
    if terms.scale_first:
        scores *= gl.convert_layout(scale, gl.SliceLayout(1, scores.type.layout))[:, None]
        scale = gl.full_like(scale, 1.0)
    scores = gl.convert_layout(mask_scores(scores, terms, work, tile, SPEC), SOFTMAX)
    return softmax_step(scores, scale, row_max, row_sum)


@gluon.jit
def add_values(total: gl.tuple, shrink: gl.tensor, weights: gl.tensor, values: gl.tuple) -> gl.tuple:
    """`total` has a [channels, rows] tile for each plane."""
    WARPS: gl.constexpr = gl.num_warps()
    weights = gl.convert_layout(weights.to(values[0].dtype).T, right_layout(WARPS))
    shrink = gl.convert_layout(shrink, gl.SliceLayout(0, product_layout(WARPS)))[None, :]
    new_total: gl.tuple = ()
    for plane in gl.static_range(len(values)):
        channels = gl.convert_layout(values[plane].T, left_layout(WARPS), True)
        new_total += (mma_v2(channels, weights, total[plane] * shrink),)
    return new_total


@gluon.jit
def attend_swap_ab(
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
    LEFT: gl.constexpr = left_layout(gl.num_warps())
    RIGHT: gl.constexpr = right_layout(gl.num_warps())
    V_LAYOUT: gl.constexpr = values_layout(BLOCK_N, V).type.layout
    SOFTMAX: gl.constexpr = softmax_layout(BLOCK_M, BLOCK_N).type.layout
    ROWS: gl.constexpr = gl.SliceLayout(1, SOFTMAX)
    rows, k_buffers, v_buffers, entries = start_streams(q, k, v, lengths, work, BLOCK_M, BLOCK_N, STAGES, K, V, SPEC)

    scale = gl.full([BLOCK_M], softmax_scale * LOG2_E * tensor_scale(k, K), gl.float32, ROWS)
    if K.planes > 1 and rows.dtype == gl.bfloat16:
        halves, powers = rows_to_fp16((rows,))
        rows = halves[0]
        scale *= gl.convert_layout(powers, ROWS)
    queries = [gl.convert_layout(piece.T, RIGHT) for piece in split_planes(rows, K.planes)]

    row_max, row_sum = gl.full_like(scale, LOWEST), gl.zeros_like(scale) + work.sequence.first_sum
    total, stage = no_sums(BLOCK_M, V), 0
    for tile in range(work.tiles):
        runs, entries = take_runs(entries, lengths, work, tile + STAGES, BLOCK_N, SPEC)
        scores = score(take_planes(k_buffers, stage, k, work, runs, LEFT, K, SPEC), queries)
        weights, shrink, row_max, row_sum = weigh(scores, scale, row_max, row_sum, terms, work, tile, SOFTMAX, SPEC)
        values = take_planes(v_buffers, stage, v, work, runs, V_LAYOUT, V, SPEC)
        total = add_values(total, shrink, weights, values)
        stage = next_stage(k_buffers, stage)

    async_copy.wait_group(0)
    merged = merge_planes([plane.T for plane in total]) * tensor_scale(v, V)
    sums: Sums = sums_of(merged, row_max, row_sum)
    return sums
