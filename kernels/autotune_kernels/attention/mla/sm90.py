"""MLA for 64 rows at a time on Hopper. Two warpgroups divide a tile's keys for Q·K, and its channels for P·V.

Shared memory holds the queries and two 16-bit tiles, one of which is loading. A quantized cache has one such tile, and
its codes load beside it.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from autotune_kernels.attention.common.arguments import Cache, Lengths, ScoreTerms, Strided, Sums, WorkTile
from autotune_kernels.attention.common.gluon_tiles import mask_scores, sums_of
from autotune_kernels.attention.common.kv_loading import tensor_scale
from autotune_kernels.attention.common.softmax import softmax_step
from autotune_kernels.attention.decode.kv_copy import dequantize, read_tile, tile_at
from autotune_kernels.attention.decode.page_lookahead import read_entries, take_runs
from autotune_kernels.attention.mla.latent import fetch_latent, load_query_runs, make_latent_buffers
from autotune_kernels.quant.dequantize import merge_planes
from autotune_kernels.runtime.numerics import LOG2_E, LOWEST


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 2], instr_shape=[16, columns // 2, 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(2 * columns, 128), 16)


@gluon.constexpr_function
def codes_layout(planes: int) -> gl.BlockedLayout:
    """A thread has whole blocks. Neighbouring lanes have neighbouring keys, which the swizzles put in other banks."""
    return gl.BlockedLayout([1, 32 // planes], [8, 4], [8, 1], [0, 1])


@gluon.jit
def make_tiles(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """As the one part of a 16-bit cache's buffers."""
    return (gl.allocate_shared_memory(dtype, [COUNT, ROWS, WIDTH], operand_layout(WIDTH)),)


@gluon.jit
def show_to_tensor_cores() -> None:
    """What every thread has written to shared memory."""
    fence_async_shared()
    tl.debug_barrier()


@gluon.jit
def unforeseen_zero() -> gl.tensor:
    """Given a constant, the compiler would keep the descriptors of all 36 matmuls with Q in registers, and spill."""
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def attend_sm90_mla(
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
    V_DIM: gl.constexpr = V.dim
    SCORES: gl.constexpr = product_layout(BLOCK_N)
    TOTAL: gl.constexpr = product_layout(V_DIM)
    entries = read_entries(lengths, work, 0, BLOCK_N, SPEC)
    scale = gl.full([BLOCK_M], softmax_scale * LOG2_E * tensor_scale(k, K), gl.float32, gl.SliceLayout(1, SCORES))
    rows, scale = load_query_runs(q, work, scale, K, V, SPEC)
    DTYPE: gl.constexpr = rows[0].dtype
    tiles = make_tiles(DTYPE, STAGES, BLOCK_N, V_DIM), make_tiles(DTYPE, STAGES, BLOCK_N, K.dim - V_DIM)
    landing = tiles if K.planes == 1 else make_latent_buffers(1, BLOCK_N, K, V)
    runs, entries = take_runs(entries, lengths, work, 0, BLOCK_N, SPEC)
    fetch_latent(landing, 0, k, work, runs, True, V, SPEC)
    queries = make_tiles(DTYPE, 1, BLOCK_M, V_DIM) + make_tiles(DTYPE, 1, BLOCK_M, K.dim - V_DIM)
    for run in gl.static_range(2):
        queries[run].index(0).store(rows[run])

    row_max, row_sum = gl.full_like(scale, LOWEST), gl.zeros_like(scale) + work.sequence.first_sum
    total = gl.zeros([BLOCK_M, V_DIM], gl.float32, TOTAL)
    for tile in range(work.tiles):
        runs, entries = take_runs(entries, lengths, work, tile + 1, BLOCK_N, SPEC)
        latent, tail = [parts[0].index(tile & STAGES - 1) for parts in tiles]
        async_copy.wait_group(0)
        if K.planes > 1:
            held = [read_tile(tile_at(codes, 0), codes_layout(K.planes)) for codes in landing]
            fetch_latent(landing, 0, k, work, runs, False, V, SPEC)
            latent.store(merge_planes(dequantize(held[0], K)))
            tail.store(merge_planes(dequantize(held[1], K)))
        show_to_tensor_cores()
        q_latent, q_tail = tile_at(queries, unforeseen_zero())
        scores = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, SCORES)
        scores = warpgroup_mma(q_latent, latent.permute((1, 0)), scores, use_acc=False, is_async=True)
        scores = warpgroup_mma(q_tail, tail.permute((1, 0)), scores, is_async=True)
        if K.planes == 1:
            fetch_latent(landing, ~tile & 1, k, work, runs, False, V, SPEC)
        scores, scale_left = warpgroup_mma_wait(0, deps=[scores]), scale
        if terms.scale_first:
            scores, scale_left = scores * scale[:, None], gl.full_like(scale, 1.0)
        if terms.scale_first or (tile < work.clear_begin) | (tile >= work.clear_end):
            scores = mask_scores(scores, terms, work, tile, SPEC)
        weights, shrink, row_max, row_sum = softmax_step(scores, scale_left, row_max, row_sum)
        shared = gl.allocate_shared_memory(DTYPE, weights.shape, operand_layout(BLOCK_N), weights.to(DTYPE))
        total *= gl.convert_layout(shrink, gl.SliceLayout(1, TOTAL))[:, None]
        show_to_tensor_cores()
        total = warpgroup_mma(shared, latent, total)

    async_copy.wait_group(0)
    sums: Sums = sums_of(total * tensor_scale(v, V), row_max, row_sum)
    return sums
