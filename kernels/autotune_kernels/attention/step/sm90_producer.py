"""The warpgroup that claims a Hopper program's pieces, and fills its rings with 16-bit tiles from pages of any size.

Quantized tiles land in a buffer of their own, and are dequantized from there, so no memory holds a 16-bit cache.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from autotune_kernels.attention.common.addressing import row_offsets
from autotune_kernels.attention.common.arguments import Cache, Lengths, Strided, WorkTile
from autotune_kernels.attention.common.partials import Shares
from autotune_kernels.attention.decode.kv_copy import (
    Runs,
    dequantize,
    fetch_part,
    fetch_tile,
    make_buffers,
    read_tile,
    tile_at,
)
from autotune_kernels.attention.decode.page_lookahead import read_entries, take_runs
from autotune_kernels.attention.decode.work_tile import rows_of
from autotune_kernels.attention.schedule.workers import LANES
from autotune_kernels.attention.sm90.rings import (
    GROUP_ROWS,
    Ring,
    await_vacancy,
    barriers,
    buffer_at,
    place_in,
    release_tile,
)
from autotune_kernels.attention.step.claims import claim_next, count_pieces, first_cursor, locate_claim
from autotune_kernels.attention.step.work import Piece, StepSizes, one_in_each_lane, sequence_at, work_of
from autotune_kernels.quant.dequantize import merge_planes
from autotune_kernels.runtime.async_copies import cp_async

PRODUCER_THREADS = gl.constexpr(128)
IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
NO_PIECE = gl.constexpr(-1)
PIECE_WORDS = gl.constexpr(len(Piece._fields))


@gluon.jit
def make_tickets(READERS: gl.constexpr) -> Ring:
    """Holds a single piece, so that a program claims no further ahead than its next."""
    buffers = gl.allocate_shared_memory(gl.int32, [1, LANES], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Ring(buffers, barriers(1, 1), barriers(1, READERS))


@gluon.jit
def post_ticket(tickets: Ring, lap: gl.tensor, words: gl.tensor) -> None:
    index = await_vacancy(tickets, lap)
    tickets.buffers.index(index).store(words)
    tl.debug_barrier()
    mbarrier.arrive(tickets.full.index(index))


@gluon.jit
def take_ticket(tickets: Ring, lap: gl.tensor) -> Piece:
    """Its `batch` is NO_PIECE after the last."""
    index, phase = place_in(tickets, lap)
    mbarrier.wait(tickets.full.index(index), phase)
    words, lanes = tickets.buffers.index(index).load(IN_EACH_WARP), gl.arange(0, LANES, IN_EACH_WARP)
    numbers: gl.tuple = ()
    for lane in gl.static_range(PIECE_WORDS):
        numbers += (gl.sum(gl.where(lanes == lane, words, 0), 0),)
    tl.debug_barrier()
    release_tile(tickets, lap)
    return Piece(*numbers)


@gluon.jit
def by_plane(tile: gl.tensor, PLANES: gl.constexpr) -> gl.tensor:
    """Reorders channels as dequantizing leaves them: eight of one plane, then eight of the next."""
    ROWS: gl.constexpr = tile.shape[0]
    DIM: gl.constexpr = tile.shape[1]
    return tile.reshape(ROWS, DIM // (8 * PLANES), 8, PLANES).permute(0, 1, 3, 2).reshape(ROWS, DIM)


@gluon.constexpr_function
def codes_layout(words: int, planes: int) -> gl.BlockedLayout:
    """A thread has whole blocks. Neighbouring lanes have neighbouring keys, which the swizzles put in other banks."""
    return gl.BlockedLayout([1, 32 // planes], [16, 2], [2, 2] if words * planes >= 128 else [4, 1], [0, 1])


@gluon.jit
def fetch_queries(
    ring: Ring, lap: gl.tensor, q: Strided, work: WorkTile, BLOCK_M: gl.constexpr, SPEC: gl.constexpr
) -> None:
    ROW_GROUPS: gl.constexpr = BLOCK_M // GROUP_ROWS
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    channels = gl.arange(0, ring.buffers.shape[4], gl.SliceLayout(0, LAYOUT))
    for group in range(ROW_GROUPS):
        tokens, heads = rows_of(work, group * GROUP_ROWS, GROUP_ROWS, LAYOUT, SPEC)
        rows = q.data.to(gl.pointer_type(ring.buffers.dtype)) + row_offsets(q, 0, work.sequence.q_start + tokens, heads)
        index = await_vacancy(ring, lap * ROW_GROUPS + group)
        pointers = gl.multiple_of(rows[:, None], [16, 16]) + channels[None, :]
        cp_async(buffer_at(ring, index), pointers, (tokens < work.sequence.q_len)[:, None])
        async_copy.mbarrier_arrive(ring.full.index(index), increment_count=False)


@gluon.jit
def copy_tile(ring: Ring, turn: gl.tensor, cache: Cache, work: WorkTile, runs: Runs, SPEC: gl.constexpr) -> None:
    index = await_vacancy(ring, turn)
    fetch_part(buffer_at(ring, index), cache.rows, work, runs, 0, True, SPEC)
    async_copy.mbarrier_arrive(ring.full.index(index), increment_count=False)


@gluon.jit
def dequantize_tile(
    ring: Ring,
    turn: gl.tensor,
    parts: gl.tuple,
    cache: Cache,
    work: WorkTile,
    refill: Runs,
    CACHE: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """K's and V's copies alternate, so the older one is this tile's."""
    index = await_vacancy(ring, turn)
    async_copy.wait_group(1)
    planes = dequantize(read_tile(parts, codes_layout(parts[0].shape[1], CACHE.planes)), CACHE)
    buffer_at(ring, index).store(by_plane(merge_planes(planes), CACHE.planes))
    fence_async_shared()
    tl.debug_barrier()
    mbarrier.arrive(ring.full.index(index))
    fetch_tile(parts, cache, work, refill, True, CACHE, SPEC)


@gluon.jit
def produce(
    rings: gl.tuple,
    q: Strided,
    k: Cache,
    v: Cache,
    schedule: gl.tensor,
    shares: Shares,
    lengths: Lengths,
    sizes: StepSizes,
    BLOCK_M: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    q_ring, k_ring, v_ring, tickets, _ = rings
    BLOCK_N: gl.constexpr = k_ring.buffers.shape[3]
    lanes = gl.arange(0, LANES, IN_EACH_WARP)
    if K.planes > 1:
        k_parts, v_parts = tile_at(make_buffers(1, BLOCK_N, K), 0), tile_at(make_buffers(1, BLOCK_N, V), 0)
    index, cursor, turn, lap = gl.program_id(0), first_cursor(), 0, 0
    while tl.condition(index < count_pieces(schedule), disable_licm=True):
        piece, cursor = locate_claim(index, cursor, lanes, schedule, shares, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
        work = work_of(piece, sequence_at(piece.batch, lengths, sizes, SPEC), sizes, BLOCK_M, BLOCK_N, SPEC)
        # Rows that see nothing still take one tile, all masked, so that the pipeline has no special case.
        tiles = gl.maximum(work.tiles, 1)
        entries = read_entries(lengths, work, 0, BLOCK_N, SPEC)
        post_ticket(tickets, lap, one_in_each_lane(lanes, piece))
        runs, entries = take_runs(entries, lengths, work, 0, BLOCK_N, SPEC)
        if K.planes == 1:
            copy_tile(k_ring, turn, k, work, runs, SPEC)
        else:
            fetch_tile(k_parts, k, work, runs, True, K, SPEC)
            async_copy.commit_group()
        fetch_queries(q_ring, lap, q, work, BLOCK_M, SPEC)
        # K runs a tile ahead of V, as in the consumers, which free its buffers first.
        if K.planes == 1:
            for tile in range(1, tiles):
                next_runs, entries = take_runs(entries, lengths, work, tile, BLOCK_N, SPEC)
                copy_tile(k_ring, turn + tile, k, work, next_runs, SPEC)
                copy_tile(v_ring, turn + tile - 1, v, work, runs, SPEC)
                runs = next_runs
            copy_tile(v_ring, turn + tiles - 1, v, work, runs, SPEC)
        else:
            for tile in range(tiles + 1):
                next_runs, entries = take_runs(entries, lengths, work, tile + 1, BLOCK_N, SPEC)
                if tile < tiles:
                    dequantize_tile(k_ring, turn + tile, k_parts, k, work, next_runs, K, SPEC)
                else:
                    async_copy.commit_group()
                if tile > 0:
                    dequantize_tile(v_ring, turn + tile - 1, v_parts, v, work, runs, V, SPEC)
                else:
                    fetch_tile(v_parts, v, work, runs, True, V, SPEC)
                runs = next_runs
            async_copy.wait_group(0)  # the last refills write zeros, which must not land on the next piece's tiles
        index, turn, lap = claim_next(schedule), turn + tiles, lap + 1
    post_ticket(tickets, lap, gl.full_like(lanes, NO_PIECE))
