"""The warpgroup that claims a Hopper program's pieces, and fills its rings with 16-bit tiles from pages of any size.

Quantized tiles land in a buffer of their own, and are dequantized from there, unless `staging` has done that once.
Each thread reports its own copies to a ring's barrier.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from autotune_kernels.attention.common.addressing import row_offsets
from autotune_kernels.attention.common.arguments import Cache, Lengths, Strided, WorkTile
from autotune_kernels.attention.common.gluon_tiles import rows_of
from autotune_kernels.attention.common.masking import start_of_run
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
from autotune_kernels.attention.schedule.claims import Splitting, claim_next, first_cursor, locate_claim
from autotune_kernels.attention.schedule.pieces import (
    LANES,
    BatchSizes,
    Piece,
    first_key_seen,
    one_in_each_lane,
    sequence_at,
    work_of,
)
from autotune_kernels.attention.sm90.paged.staging import NOT_STAGED, Staging, by_plane, locate_staged
from autotune_kernels.attention.sm90.rings import (
    GROUP_ROWS,
    Ring,
    await_vacancy,
    barriers,
    buffer_at,
    place_in,
    release_tile,
)
from autotune_kernels.quant.dequantize import merge_planes
from autotune_kernels.runtime.async_copies import cp_async

PRODUCER_THREADS = gl.constexpr(128)
IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
VALUES_AT_ONCE = gl.constexpr(8192)
"""Dequantized. More would take registers from the consumers."""
ROWS_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
NO_PIECE = gl.constexpr(-1)
PIECE_WORDS = gl.constexpr(len(Piece._fields))


@gluon.jit
def make_tickets(READERS: gl.constexpr) -> Ring:
    """Holds a single piece, so that a program claims no further ahead than its next."""
    buffers = gl.allocate_shared_memory(gl.int32, [1, LANES], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Ring(buffers, barriers(1, 1), barriers(1, READERS), ())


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


@gluon.constexpr_function
def codes_layout(dim: int, planes: int) -> gl.BlockedLayout:
    """A thread has whole blocks. Neighbouring lanes have neighbouring keys, which the swizzles put in other banks."""
    across = min(dim // 64, 4)
    return gl.BlockedLayout([1, 32 // planes], [16, 2], [4 // across, across], [0, 1])


@gluon.jit
def fetch_queries(
    ring: Ring, lap: gl.tensor, q: Strided, work: WorkTile, BLOCK_M: gl.constexpr, SPEC: gl.constexpr
) -> None:
    ROW_GROUPS: gl.constexpr = BLOCK_M // GROUP_ROWS
    channels = gl.arange(0, ring.buffers.shape[4], gl.SliceLayout(0, ROWS_LAYOUT))
    for group in range(ROW_GROUPS):
        tokens, heads = rows_of(work, group * GROUP_ROWS, GROUP_ROWS, ROWS_LAYOUT, SPEC)
        rows = q.data.to(gl.pointer_type(ring.buffers.dtype)) + row_offsets(q, 0, work.sequence.q_start + tokens, heads)
        index = await_vacancy(ring, lap * ROW_GROUPS + group)
        pointers = gl.multiple_of(rows[:, None], [16, 16]) + channels[None, :]
        cp_async(buffer_at(ring, index), pointers, (tokens < work.sequence.q_len)[:, None])
        async_copy.mbarrier_arrive(ring.full.index(index), increment_count=False)


@gluon.jit
def copy_tile(ring: Ring, turn: gl.tensor, tensor: Strided, work: WorkTile, runs: Runs, SPEC: gl.constexpr) -> None:
    """Each of this warpgroup's instructions delays the consumers, so whole tiles go without a mask."""
    index = await_vacancy(ring, turn)
    buffer = buffer_at(ring, index)
    is_whole = runs.first_key + ring.buffers.shape[3] <= work.end
    if SPEC.left_bounded:
        is_whole &= runs.first_key >= work.first_seen
    if is_whole:
        fetch_part(buffer, tensor, work, runs, 0, False, SPEC, MASKED=False)
    else:
        fetch_part(buffer, tensor, work, runs, 0, True, SPEC)
    async_copy.mbarrier_arrive(ring.full.index(index), increment_count=False)


@gluon.jit
def copy_staged_tile(ring: Ring, turn: gl.tensor, staged: gl.tensor, row: gl.tensor, end_row: gl.tensor) -> None:
    """Rows from `end_row` on were never written, and become zeros."""
    KEYS: gl.constexpr = ring.buffers.shape[3]
    DIM: gl.constexpr = ring.buffers.shape[4]
    steps = gl.arange(0, KEYS, gl.SliceLayout(1, ROWS_LAYOUT))[:, None]
    pointers = staged + row * DIM + (steps * DIM + gl.arange(0, DIM, gl.SliceLayout(0, ROWS_LAYOUT))[None, :])
    index = await_vacancy(ring, turn)
    if row + KEYS <= end_row:
        cp_async(buffer_at(ring, index), pointers)
    else:
        cp_async(buffer_at(ring, index), pointers, steps < end_row - row)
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
    BLOCK_N: gl.constexpr = parts[0].shape[0]
    KEYS: gl.constexpr = min(VALUES_AT_ONCE // CACHE.dim, BLOCK_N)
    for first in gl.static_range(0, BLOCK_N, KEYS):
        held = read_tile([part.slice(first, KEYS) for part in parts], codes_layout(CACHE.dim, CACHE.planes))
        buffer_at(ring, index).slice(first, KEYS).store(by_plane(merge_planes(dequantize(held, CACHE)), CACHE.planes))
    fence_async_shared()
    tl.debug_barrier()
    mbarrier.arrive(ring.full.index(index), count=PRODUCER_THREADS)
    fetch_tile(parts, cache, work, refill, True, CACHE, SPEC)


@gluon.jit
def copy_piece(
    rings: gl.tuple,
    turn: gl.tensor,
    lap: gl.tensor,
    q: Strided,
    k: Cache,
    v: Cache,
    lengths: Lengths,
    work: WorkTile,
    tiles: gl.tensor,
    BLOCK_M: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """K runs a tile ahead of V, as in the consumers, which free its buffers first."""
    BLOCK_N: gl.constexpr = rings[1].buffers.shape[3]
    runs, entries = take_runs(read_entries(lengths, work, 0, BLOCK_N, SPEC), lengths, work, 0, BLOCK_N, SPEC)
    copy_tile(rings[1], turn, k.rows, work, runs, SPEC)
    fetch_queries(rings[0], lap, q, work, BLOCK_M, SPEC)
    for tile in range(1, tiles + 1):
        next_runs, entries = take_runs(entries, lengths, work, tile, BLOCK_N, SPEC)
        if tile < tiles:
            copy_tile(rings[1], turn + tile, k.rows, work, next_runs, SPEC)
        copy_tile(rings[2], turn + tile - 1, v.rows, work, runs, SPEC)
        runs = next_runs


@gluon.jit
def copy_staged_piece(
    rings: gl.tuple,
    turn: gl.tensor,
    lap: gl.tensor,
    q: Strided,
    staging: Staging,
    first_tile: gl.tensor,
    work: WorkTile,
    tiles: gl.tensor,
    BLOCK_M: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = rings[1].buffers.shape[3]
    key_zero = first_tile * BLOCK_N - start_of_run(work.sequence, first_key_seen(work.sequence, work.sizes, SPEC), SPEC)
    row, end_row = key_zero + work.begin, key_zero + work.end
    copy_staged_tile(rings[1], turn, staging.k, row, end_row)
    fetch_queries(rings[0], lap, q, work, BLOCK_M, SPEC)
    for tile in range(1, tiles + 1):
        if tile < tiles:
            copy_staged_tile(rings[1], turn + tile, staging.k, row + tile * BLOCK_N, end_row)
        copy_staged_tile(rings[2], turn + tile - 1, staging.v, row + (tile - 1) * BLOCK_N, end_row)


@gluon.jit
def dequantize_piece(
    rings: gl.tuple,
    turn: gl.tensor,
    lap: gl.tensor,
    q: Strided,
    k: Cache,
    v: Cache,
    lengths: Lengths,
    work: WorkTile,
    tiles: gl.tensor,
    BLOCK_M: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Empty groups of copies stand in where K or V has none, so that the two always alternate."""
    BLOCK_N: gl.constexpr = rings[1].buffers.shape[3]
    k_parts, v_parts = tile_at(make_buffers(1, BLOCK_N, K), 0), tile_at(make_buffers(1, BLOCK_N, V), 0)
    runs, entries = take_runs(read_entries(lengths, work, 0, BLOCK_N, SPEC), lengths, work, 0, BLOCK_N, SPEC)
    fetch_tile(k_parts, k, work, runs, True, K, SPEC)
    async_copy.commit_group()
    fetch_queries(rings[0], lap, q, work, BLOCK_M, SPEC)
    for tile in range(tiles + 1):
        next_runs, entries = take_runs(entries, lengths, work, tile + 1, BLOCK_N, SPEC)
        if tile < tiles:
            dequantize_tile(rings[1], turn + tile, k_parts, k, work, next_runs, K, SPEC)
        else:
            async_copy.commit_group()
        if tile > 0:
            dequantize_tile(rings[2], turn + tile - 1, v_parts, v, work, runs, V, SPEC)
        else:
            fetch_tile(v_parts, v, work, runs, True, V, SPEC)
        runs = next_runs
    async_copy.wait_group(0)  # the last refills write zeros, which must not land on whatever takes their place
    tl.debug_barrier()


@gluon.jit
def produce(
    rings: gl.tuple,
    q: Strided,
    k: Cache,
    v: Cache,
    staging: Staging,
    schedule: Splitting,
    counter: gl.tensor,
    headers: gl.tensor,
    lengths: Lengths,
    sizes: BatchSizes,
    BLOCK_M: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = rings[1].buffers.shape[3]
    tickets, lanes = rings[3], gl.arange(0, LANES, IN_EACH_WARP)
    index, cursor, turn, lap = gl.program_id(0), first_cursor(), 0, 0
    while tl.condition(index < schedule.pieces, disable_licm=True):
        piece, cursor = locate_claim(
            index, cursor, lanes, schedule, headers, lengths, sizes, BLOCK_M, BLOCK_N, K.dim + V.dim, SPEC
        )
        work = work_of(piece, sequence_at(piece.batch, lengths, sizes, SPEC), sizes, BLOCK_M, BLOCK_N, SPEC)
        # Rows that see nothing still take one tile, all masked, so that the pipeline has no special case.
        tiles = gl.maximum(work.tiles, 1)
        post_ticket(tickets, lap, one_in_each_lane(lanes, piece))
        room = NOT_STAGED
        if staging is not None:
            room = locate_staged(piece.batch, piece.kv_head, lanes, staging, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
        if staging is not None and room != NOT_STAGED:
            copy_staged_piece(rings, turn, lap, q, staging, room, work, tiles, BLOCK_M, SPEC)
        elif K.planes == 1:
            copy_piece(rings, turn, lap, q, k, v, lengths, work, tiles, BLOCK_M, SPEC)
        else:
            dequantize_piece(rings, turn, lap, q, k, v, lengths, work, tiles, BLOCK_M, K, V, SPEC)
        index, turn, lap = claim_next(counter, index, schedule.pieces), turn + tiles, lap + 1
    post_ticket(tickets, lap, gl.full_like(lanes, NO_PIECE))
