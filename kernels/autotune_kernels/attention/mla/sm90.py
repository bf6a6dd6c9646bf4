"""MLA for 64 rows at a time on Hopper. One warpgroup runs Q·K and the softmax, a tile ahead of two that run P·V.

Those two have half of V's channels each, and refill a stage when they are done with it, unless a fourth loads.
Shared memory has room for two 16-bit stages and a tile of codes only because half of Q stays in registers, and a tile's
weights replace its tail.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from autotune_kernels.attention.common.arguments import Cache, Lengths, ScoreTerms, Strided, Sums, WorkTile
from autotune_kernels.attention.common.gluon_tiles import load_queries, mask_scores, sums_of
from autotune_kernels.attention.common.kv_loading import tensor_scale
from autotune_kernels.attention.common.softmax import softmax_step
from autotune_kernels.attention.decode.kv_copy import dequantize, read_tile, some_channels, tile_at
from autotune_kernels.attention.decode.page_lookahead import read_entries, take_runs
from autotune_kernels.attention.mla.latent import fetch_latent, like_the_keys, make_latent_buffers
from autotune_kernels.attention.sm90.rings import GROUP_ROWS, barriers, product_layout
from autotune_kernels.quant.dequantize import merge_planes
from autotune_kernels.runtime.numerics import LOG2_E, LOWEST

PV_THREADS = gl.constexpr(256)
LOADER_REGISTERS = gl.constexpr(40)
STAGES = gl.constexpr(2)
OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))


class Stages(NamedTuple):
    latent: Any
    tails: Any
    of_rows: Any
    """Numbers for each row: its scale at first, then by how much each stage shrinks it, and last its softmax state."""
    full: Any
    weighed: Any
    queries_held: Any
    free: Any
    """A tuple: empty, or with the barriers for which a loader waits."""


@gluon.constexpr_function
def totals_layout(columns: int, has_loader: bool) -> gl.NVMMADistributedLayout:
    """One instruction's sums must fit the registers that a thread starts with, and a loader leaves it 128."""
    width = min(columns // 2, 128 if has_loader else 256)
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 2], instr_shape=[16, width, 16])


@gluon.constexpr_function
def codes_layout(dim: int, planes: int) -> gl.BlockedLayout:
    """A thread has whole blocks, or in the tail half of one. Neighbouring lanes have keys in other banks."""
    return gl.BlockedLayout([1, min(dim // 4, 32) // planes], [8, 4], [8, 1], [0, 1])


@gluon.jit
def unforeseen_zero() -> gl.tensor:
    """Given a constant, the compiler would keep the descriptors of all matmuls with Q in registers, and spill."""
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def unpack(codes: gl.tuple, target: gl.shared_memory_descriptor, V: gl.constexpr) -> None:
    target.store(merge_planes(dequantize(read_tile(codes, codes_layout(target.shape[1], V.planes)), V)))


@gluon.jit
def hand_over(barrier: gl.shared_memory_descriptor, COUNT: gl.constexpr) -> None:
    """What all of this partition's threads have stored, to the other's tensor cores."""
    fence_async_shared()
    tl.debug_barrier()
    mbarrier.arrive(barrier, count=COUNT)


@gluon.jit
def weigh_keys(stages: Stages, queries: gl.tuple, terms: ScoreTerms, work: WorkTile, SPEC: gl.constexpr) -> None:
    BLOCK_N: gl.constexpr = stages.latent.shape[1]
    HALF: gl.constexpr = stages.latent.shape[2] // 2
    SCORES: gl.constexpr = product_layout(BLOCK_N)
    held = stages.latent.index(1).slice(0, HALF, dim=1).load(gl.DotOperandLayout(0, SCORES, 2))
    scale = stages.of_rows.index(0).load(gl.SliceLayout(1, SCORES))
    hand_over(stages.queries_held.index(0), 1)
    row_max, row_sum = gl.full_like(scale, LOWEST), gl.zeros_like(scale) + work.sequence.first_sum
    for tile in range(gl.maximum(work.tiles, 1)):
        stage = tile & 1
        latent, tail = stages.latent.index(stage), stages.tails.index(stage)
        second_half, q_tail = tile_at(queries, unforeseen_zero())
        mbarrier.wait(stages.full.index(stage), tile >> 1 & 1)
        fence_async_shared()
        scores = gl.zeros([GROUP_ROWS, BLOCK_N], gl.float32, SCORES)
        scores = warpgroup_mma(held, latent.slice(0, HALF, dim=1).permute((1, 0)), scores, use_acc=False, is_async=True)
        scores = warpgroup_mma(second_half, latent.slice(HALF, HALF, dim=1).permute((1, 0)), scores, is_async=True)
        scores = warpgroup_mma(q_tail, tail.permute((1, 0)), scores, is_async=True)
        scores, scale_left = warpgroup_mma_wait(0, deps=[scores]), scale
        if terms.scale_first:
            scores, scale_left = scores * scale[:, None], gl.full_like(scale, 1.0)
        if terms.scale_first or (tile < work.clear_begin) | (tile >= work.clear_end):
            scores = mask_scores(scores, terms, work, tile, SPEC)
        weights, shrink, row_max, row_sum = softmax_step(scores, scale_left, row_max, row_sum)
        tl.debug_barrier()  # every warp has read the tail
        tail.store(weights.to(tail.dtype))
        stages.of_rows.index(stage).store(shrink)
        hand_over(stages.weighed.index(stage), 1)
    stages.of_rows.index(2).store(row_max)
    stages.of_rows.index(3).store(row_sum)


@gluon.jit
def start_loading(
    stages: Stages,
    codes: gl.tuple,
    tile: gl.tensor,
    entries: gl.tensor,
    k: Cache,
    lengths: Lengths,
    work: WorkTile,
    MAY_LEAD: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tensor:
    """Into the tile's stage, or as codes. Returns the block table's entries for the next."""
    runs, entries = take_runs(entries, lengths, work, tile, stages.latent.shape[1], SPEC)
    if V.planes == 1:
        fetch_latent(((stages.latent,), (stages.tails,)), tile & 1, k, work, runs, MAY_LEAD, V, SPEC)
        for _ in gl.static_range(PV_THREADS // (32 * gl.num_warps())):  # a loader has half as many threads
            async_copy.mbarrier_arrive(stages.full.index(tile & 1), increment_count=False)
    else:
        fetch_latent(codes, 0, k, work, runs, MAY_LEAD, V, SPEC)
    return entries


@gluon.jit
def fill_stage(
    stages: Stages,
    codes: gl.tuple,
    tile: gl.tensor,
    entries: gl.tensor,
    k: Cache,
    lengths: Lengths,
    work: WorkTile,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tensor:
    if V.planes == 1:
        entries = start_loading(stages, codes, tile, entries, k, lengths, work, False, V, SPEC)
    else:
        async_copy.wait_group(0)
        HALF: gl.constexpr = V.dim // 2
        for half in gl.static_range(2):  # beside the totals, all the codes at once would spill
            part = some_channels(tile_at(codes[0], 0), half * HALF, HALF, V)
            unpack(part, stages.latent.index(tile & 1).slice(half * HALF, HALF, dim=1), V)
        unpack(tile_at(codes[1], 0), stages.tails.index(tile & 1), V)
        hand_over(stages.full.index(tile & 1), PV_THREADS)
        entries = start_loading(stages, codes, tile + 1, entries, k, lengths, work, False, V, SPEC)
    return entries


@gluon.jit
def load_tiles(stages: Stages, k: Cache, lengths: Lengths, work: WorkTile, V: gl.constexpr, SPEC: gl.constexpr) -> None:
    """All but the first, in 16 bits. Starting so many copies takes a while, in which P·V could run."""
    BLOCK_N: gl.constexpr = stages.latent.shape[1]
    _, entries = take_runs(read_entries(lengths, work, 0, BLOCK_N, SPEC), lengths, work, 0, BLOCK_N, SPEC)
    mbarrier.wait(stages.queries_held.index(0), 0)
    for tile in range(1, work.tiles):
        mbarrier.wait(stages.free[0].index(tile & 1), (tile >> 1 & 1) ^ 1)
        entries = start_loading(stages, (), tile, entries, k, lengths, work, False, V, SPEC)
    async_copy.wait_group(0)


@gluon.jit
def add_values(
    stages: Stages,
    codes: gl.tuple,
    entries: gl.tensor,
    k: Cache,
    lengths: Lengths,
    work: WorkTile,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    V_DIM: gl.constexpr = V.dim
    HAS_LOADER: gl.constexpr = len(stages.free) > 0
    TOTALS: gl.constexpr = totals_layout(V_DIM, HAS_LOADER)
    # Rows that see nothing still take one tile, all masked.
    tiles = gl.maximum(work.tiles, 1)
    if not HAS_LOADER:
        mbarrier.wait(stages.queries_held.index(0), 0)
        for first_tile in range(1 if V.planes == 1 else 0, gl.minimum(tiles, 2)):
            entries = fill_stage(stages, codes, first_tile, entries, k, lengths, work, V, SPEC)
    total = gl.zeros([GROUP_ROWS, V_DIM], gl.float32, TOTALS)
    for tile in range(tiles):
        stage = tile & 1
        mbarrier.wait(stages.weighed.index(stage), tile >> 1 & 1)
        total *= stages.of_rows.index(stage).load(gl.SliceLayout(1, TOTALS))[:, None]
        total = warpgroup_mma(stages.tails.index(stage), stages.latent.index(stage), total)
        if tile + 2 < tiles:
            tl.debug_barrier()  # both warpgroups are done with the stage
            if HAS_LOADER:
                mbarrier.arrive(stages.free[0].index(stage))
            else:
                entries = fill_stage(stages, codes, tile + 2, entries, k, lengths, work, V, SPEC)
    async_copy.wait_group(0)
    return (total,)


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
    LOOP: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> Sums:
    V_DIM: gl.constexpr = V.dim
    HALF: gl.constexpr = V.dim // 2
    TAIL: gl.constexpr = K.dim - V.dim
    DTYPE: gl.constexpr = q.data.dtype.element_ty if K.planes == 1 else gl.float16
    ROWS: gl.constexpr = gl.SliceLayout(1, totals_layout(V_DIM, LOOP.loader))
    stages = Stages(
        gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_N, V_DIM], OPERAND),
        gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_N, TAIL], OPERAND),
        gl.allocate_shared_memory(gl.float32, [4, BLOCK_M], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        barriers(STAGES, PV_THREADS),
        barriers(STAGES, 1),
        barriers(1, 1),
        (barriers(STAGES, 1),) if LOOP.loader else (),
    )
    codes = make_latent_buffers(1, BLOCK_N, K, V) if K.planes > 1 else ()
    tl.debug_barrier()
    entries = read_entries(lengths, work, 0, BLOCK_N, SPEC)
    entries = start_loading(stages, codes, 0, entries, k, lengths, work, True, V, SPEC)

    rows = (
        load_queries(q, work, 0, BLOCK_M, HALF, SPEC),
        load_queries(q, work, 0, BLOCK_M, HALF, SPEC, HALF),
        load_queries(q, work, 0, BLOCK_M, TAIL, SPEC, V_DIM),
    )
    scale = softmax_scale * LOG2_E * tensor_scale(k, K)
    scale = gl.full([BLOCK_M], scale, gl.float32, gl.SliceLayout(1, rows[0].type.layout))
    rows, scale = like_the_keys(rows, scale, K)
    queries = (
        gl.allocate_shared_memory(DTYPE, [1, BLOCK_M, HALF], OPERAND),
        gl.allocate_shared_memory(DTYPE, [1, BLOCK_M, TAIL], OPERAND),
    )
    stages.latent.index(1).slice(0, HALF, dim=1).store(rows[0])
    queries[0].index(0).store(rows[1])
    queries[1].index(0).store(rows[2])
    stages.of_rows.index(0).store(scale)
    fence_async_shared()

    if LOOP.loader:
        (total,) = gl.warp_specialize(
            [
                (add_values, (stages, codes, entries, k, lengths, work, V, SPEC)),
                (weigh_keys, (stages, queries, terms, work, SPEC)),
                (load_tiles, (stages, k, lengths, work, V, SPEC)),
            ],
            [4, 4],
            [LOOP.qk_registers, LOADER_REGISTERS],
        )
    else:
        (total,) = gl.warp_specialize(
            [
                (add_values, (stages, codes, entries, k, lengths, work, V, SPEC)),
                (weigh_keys, (stages, queries, terms, work, SPEC)),
            ],
            [4],
            [LOOP.qk_registers],
        )
    for stage in gl.static_range(STAGES):  # the next work tile makes its own
        mbarrier.invalidate(stages.full.index(stage))
        mbarrier.invalidate(stages.weighed.index(stage))
        if LOOP.loader:
            mbarrier.invalidate(stages.free[0].index(stage))
    mbarrier.invalidate(stages.queries_held.index(0))
    row_max, row_sum = stages.of_rows.index(2).load(ROWS), stages.of_rows.index(3).load(ROWS)
    sums: Sums = sums_of(total * tensor_scale(v, V), row_max, row_sum)
    return sums
