"""How the decode mainloops keep the memory busy: a tile's buffer is refilled as soon as it has been read."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from autotune_kernels.attention.common.arguments import Cache, Lengths, Strided, WorkTile
from autotune_kernels.attention.common.gluon_tiles import load_queries
from autotune_kernels.attention.decode.kv_copy import (
    Runs,
    fetch_tile,
    make_buffers,
    planes_of,
    read_tile,
    tile_at,
)
from autotune_kernels.attention.decode.page_lookahead import read_entries, take_runs


@gluon.jit
def pin_earlier_loads() -> None:
    """ptxas moves a load down to its first use, but not past a barrier. All warps must come here."""
    gl.inline_asm_elementwise("bar.sync 0; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def start_streams(
    q: Strided,
    k: Cache,
    v: Cache,
    lengths: Lengths,
    work: WorkTile,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """Starts to fill every stage. Returns the queries, K's buffers, V's, and the block table's entries."""
    # Loads return in order. Behind the first tiles, the queries would make the loop start with an empty pipeline.
    rows = load_queries(q, work, 0, BLOCK_M, K.dim, SPEC)
    pin_earlier_loads()
    k_buffers, v_buffers = make_buffers(STAGES, BLOCK_N, K), make_buffers(STAGES, BLOCK_N, V)
    entries = read_entries(lengths, work, 0, BLOCK_N, SPEC)
    for first_tile in gl.static_range(STAGES):
        runs, entries = take_runs(entries, lengths, work, first_tile, BLOCK_N, SPEC)
        fetch_tile(tile_at(k_buffers, first_tile), k, work, runs, first_tile == 0, K, SPEC)
        fetch_tile(tile_at(v_buffers, first_tile), v, work, runs, first_tile == 0, V, SPEC)
    return rows, k_buffers, v_buffers, entries


@gluon.jit
def take_planes(
    buffers: gl.tuple,
    stage: gl.tensor,
    cache: Cache,
    work: WorkTile,
    refill: Runs,
    LAYOUT: gl.constexpr,
    CACHE: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """Waits for a tile, and refills its buffer as soon as it is in registers. K's and V's copies alternate."""
    STAGES: gl.constexpr = buffers[0].shape[0]
    async_copy.wait_group(2 * STAGES - 1)
    parts = tile_at(buffers, stage)
    held = read_tile(parts, LAYOUT)
    fetch_tile(parts, cache, work, refill, False, CACHE, SPEC)
    return planes_of(held, cache, CACHE)
