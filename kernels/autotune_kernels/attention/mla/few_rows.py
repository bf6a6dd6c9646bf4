"""MLA for up to 16 rows at a time, on every architecture. It is `swap_ab` with one buffer for K and V.

The queries are too wide for registers, and are read from shared memory at every tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from autotune_kernels.attention.common.arguments import Cache, Lengths, ScoreTerms, Strided, Sums, WorkTile
from autotune_kernels.attention.common.gluon_tiles import load_queries, sums_of
from autotune_kernels.attention.common.kv_loading import tensor_scale
from autotune_kernels.attention.decode.kv_copy import buffer_layout, next_stage, planes_of, read_tile, tile_at
from autotune_kernels.attention.decode.page_lookahead import read_entries, take_runs
from autotune_kernels.attention.decode.swap_ab import (
    add_values,
    left_layout,
    no_sums,
    right_layout,
    score,
    softmax_layout,
    values_layout,
    weigh,
)
from autotune_kernels.attention.mla.latent import COPIES, fetch_latent, like_the_keys, make_latent_buffers
from autotune_kernels.quant.dequantize import merge_planes, split_planes
from autotune_kernels.runtime.numerics import LOG2_E, LOWEST


@gluon.jit
def stash(plane: gl.tensor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(plane.dtype, plane.shape, buffer_layout(plane.shape[1], False), plane)


@gluon.jit
def read_planes(buffers: gl.tuple, stage: gl.tensor, k: Cache, LAYOUT: gl.constexpr, K: gl.constexpr) -> gl.tuple:
    return planes_of(read_tile(tile_at(buffers, stage), LAYOUT), k, K)


@gluon.jit
def attend_mla(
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
    buffers, entries = make_latent_buffers(STAGES, BLOCK_N, K, V), read_entries(lengths, work, 0, BLOCK_N, SPEC)
    scale = gl.full([BLOCK_M], softmax_scale * LOG2_E * tensor_scale(k, K), gl.float32, gl.SliceLayout(1, SOFTMAX))
    rows = load_queries(q, work, 0, BLOCK_M, V.dim, SPEC), load_queries(q, work, 0, BLOCK_M, K.dim - V.dim, SPEC, V.dim)
    for first_tile in gl.static_range(STAGES):
        runs, entries = take_runs(entries, lengths, work, first_tile, BLOCK_N, SPEC)
        fetch_latent(buffers, first_tile, k, work, runs, first_tile == 0, V, SPEC)
    rows, scale = like_the_keys(rows, scale, K)
    queries = [stash(plane) for plane in split_planes(rows[0], K.planes) + split_planes(rows[1], K.planes)]

    row_max, row_sum = gl.full_like(scale, LOWEST), gl.zeros_like(scale) + work.sequence.first_sum
    total, stage = no_sums(BLOCK_M, V), 0
    for tile in range(work.tiles):
        runs, entries = take_runs(entries, lengths, work, tile + STAGES, BLOCK_N, SPEC)
        async_copy.wait_group(COPIES * (STAGES - 1))
        keys = read_planes(buffers[0], stage, k, LEFT, K) + read_planes(buffers[1], stage, k, LEFT, K)
        scores = score(keys, [stashed.permute((1, 0)).load(RIGHT) for stashed in queries])
        weights, shrink, row_max, row_sum = weigh(scores, scale, row_max, row_sum, terms, work, tile, SOFTMAX, SPEC)
        total = add_values(total, shrink, weights, read_planes(buffers[0], stage, k, V_LAYOUT, K))
        fetch_latent(buffers, stage, k, work, runs, False, V, SPEC)
        stage = next_stage(buffers[0], stage)

    async_copy.wait_group(0)
    sums: Sums = sums_of(merge_planes([plane.T for plane in total]) * tensor_scale(v, V), row_max, row_sum)
    return sums
