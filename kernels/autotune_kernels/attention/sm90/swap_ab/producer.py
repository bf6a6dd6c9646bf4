"""The warps of `sm90_swap_ab_attention` that copy codes and scales to shared memory.

When a tile's weights are there, its keys and the previous tile's values have been read, so those buffers are refilled.
The weights' buffer is not free until the copies have landed, which is how their readers learn of them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from autotune_kernels.attention.common.addressing import row_offsets
from autotune_kernels.attention.common.arguments import Cache, CacheSpec, Lengths, Strided, WorkTile
from autotune_kernels.attention.decode.kv_copy import (
    SCALES,
    fetch_tile,
    first_word,
    locate_runs,
    next_stage,
    parts_of,
    tile_at,
)
from autotune_kernels.attention.sm90.rings import await_tile, await_vacancy, place_in, release_tile
from autotune_kernels.attention.sm90.swap_ab.handover import STAGES, Handover
from autotune_kernels.runtime.async_copies import tma_load


@gluon.jit
def describe_part(
    tensor: Strided, buffer: gl.shared_memory_descriptor, work: WorkTile, FIRST_WORD: gl.constexpr
) -> tma.tensor_descriptor:
    """Of the work tile's own head, up to its last key. TMA reads zeros after that."""
    start = row_offsets(tensor, work.sequence.k_batch, work.sequence.k_start, work.kv_head) + FIRST_WORD
    return tma.make_tensor_descriptor(
        tensor.data.to(gl.pointer_type(gl.int16)) + start,
        [work.end, buffer.shape[2]],
        [tensor.token_stride, 1],
        [buffer.shape[1], buffer.shape[2]],
        buffer.layout,
    )


@gluon.jit
def describe_parts(cache: Cache, buffers: gl.tuple, work: WorkTile, CACHE: gl.constexpr) -> gl.tuple:
    PARTS: gl.constexpr = parts_of(CACHE)
    descriptors: gl.tuple = ()
    for part in gl.static_range(len(PARTS)):
        if PARTS[part] == SCALES:
            descriptors += (describe_part(cache.block_scales, buffers[part], work, first_word(CACHE, part)),)
        else:
            descriptors += (describe_part(cache.rows, buffers[part], work, first_word(CACHE, part)),)
    return descriptors


@gluon.constexpr_function
def tile_bytes(keys: int, cache: CacheSpec) -> int:
    return sum(2 * keys * cache.dim // channels for channels in parts_of(cache))


@gluon.jit
def copy_tile(
    descriptors: gl.tuple, parts: gl.tuple, work: WorkTile, tile: gl.tensor, barrier: gl.shared_memory_descriptor
) -> None:
    for part in gl.static_range(len(parts)):
        first_key = work.begin + tile * parts[part].shape[0]
        tma_load(descriptors[part], [first_key, 0], barrier, parts[part])


@gluon.jit
def start_copying(
    cache: Cache,
    buffers: gl.tuple,
    work: WorkTile,
    barrier: gl.shared_memory_descriptor,
    TILES: gl.constexpr,
    CACHE: gl.constexpr,
) -> gl.tuple:
    """Returns the descriptors, each of which takes about a microsecond to make."""
    descriptors = describe_parts(cache, buffers, work, CACHE)
    mbarrier.expect(barrier, TILES * tile_bytes(buffers[0].shape[1], CACHE))
    for tile in gl.static_range(TILES):
        copy_tile(descriptors, tile_at(buffers, tile), work, tile, barrier)
    return descriptors


@gluon.jit
def produce_by_tma(
    k: Cache, v: Cache, buffers: gl.tuple, handover: Handover, work: WorkTile, K: gl.constexpr, V: gl.constexpr
) -> None:
    """For one warp."""
    k_buffers, v_buffers = buffers
    K_BYTES: gl.constexpr = tile_bytes(k_buffers[0].shape[1], K)
    V_BYTES: gl.constexpr = tile_bytes(v_buffers[0].shape[1], V)
    ring, can_weigh = handover.weights, handover.can_weigh.index(0)
    if work.tiles == 0:  # a descriptor must have rows
        mbarrier.arrive(can_weigh)
        mbarrier.arrive(handover.can_sum.index(0))
    else:
        keys = start_copying(k, k_buffers, work, can_weigh, STAGES, K)
        values = start_copying(v, v_buffers, work, handover.can_sum.index(0), STAGES - 1, V)
        previous_stage, stage = STAGES - 1, 0
        for tile in range(work.tiles):
            await_tile(ring, tile)
            free = ring.free.index(place_in(ring, tile)[0])
            mbarrier.expect(free, K_BYTES + V_BYTES)
            copy_tile(values, tile_at(v_buffers, previous_stage), work, tile + STAGES - 1, free)
            copy_tile(keys, tile_at(k_buffers, stage), work, tile + STAGES, free)
            previous_stage, stage = stage, next_stage(k_buffers, stage)
        await_vacancy(ring, work.tiles + 1)  # the last copies must land before the program ends


@gluon.jit
def produce_by_cp_async(
    k: Cache,
    v: Cache,
    buffers: gl.tuple,
    handover: Handover,
    lengths: Lengths,
    work: WorkTile,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """For pages, and for rows of scales too short for TMA. Its instructions slow the other warpgroups by about 2%."""
    k_buffers, v_buffers = buffers
    KEYS: gl.constexpr = k_buffers[0].shape[1]
    for first_tile in range(STAGES):
        runs = locate_runs(lengths, work, first_tile, KEYS, SPEC)
        fetch_tile(tile_at(k_buffers, first_tile), k, work, runs, True, K, SPEC)
        if first_tile < STAGES - 1:
            fetch_tile(tile_at(v_buffers, first_tile), v, work, runs, True, V, SPEC)
    async_copy.wait_group(0)
    mbarrier.arrive(handover.can_weigh.index(0))
    mbarrier.arrive(handover.can_sum.index(0))
    previous_stage, stage = STAGES - 1, 0
    for tile in range(work.tiles):
        await_tile(handover.weights, tile)
        runs = locate_runs(lengths, work, tile + STAGES - 1, KEYS, SPEC)
        fetch_tile(tile_at(v_buffers, previous_stage), v, work, runs, False, V, SPEC)
        runs = locate_runs(lengths, work, tile + STAGES, KEYS, SPEC)
        fetch_tile(tile_at(k_buffers, stage), k, work, runs, False, K, SPEC)
        async_copy.wait_group(0)
        release_tile(handover.weights, tile)
        previous_stage, stage = stage, next_stage(k_buffers, stage)


@gluon.jit
def produce(
    k: Cache,
    v: Cache,
    buffers: gl.tuple,
    handover: Handover,
    lengths: Lengths,
    work: WorkTile,
    BY_TMA: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    if BY_TMA:
        produce_by_tma(k, v, buffers, handover, work, K, V)
    else:
        produce_by_cp_async(k, v, buffers, handover, lengths, work, K, V, SPEC)
