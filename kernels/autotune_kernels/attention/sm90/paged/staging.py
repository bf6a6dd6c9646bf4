"""Dequantizes or gathers the keys and values that many tiles of rows will read, once, into scratch of a fixed size.

KV heads take their room in the order of the batch. One that finds none is read from its pages by each program.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import (
    admit_next_kernel,
    await_earlier_kernels,
    divide,
    locate_pages,
    locate_tokens,
)
from autotune_kernels.attention.common.arguments import Cache, Lengths, Sequence
from autotune_kernels.attention.common.kv_loading import load_kv
from autotune_kernels.attention.common.masking import start_of_run
from autotune_kernels.attention.schedule.claims import measure_long
from autotune_kernels.attention.schedule.pieces import BatchSizes, first_key_seen, sequence_at
from autotune_kernels.quant.dequantize import merge_planes

LANES = tl.constexpr(128)
NOT_STAGED = tl.constexpr(-1)


class Staging(NamedTuple):
    """[keys, channels] as a Hopper program's rings hold them, in the order of `by_plane`."""

    k: Any
    v: Any
    fewest_reads: Any
    """Of each key. With fewer, it is not staged."""
    tiles: Any
    """Constant: how many there is room for."""


@triton.jit
def by_plane(tile: tl.tensor, PLANES: tl.constexpr) -> tl.tensor:
    """Reorders channels as dequantizing leaves them: eight of one plane, then eight of the next."""
    ROWS: tl.constexpr = tile.shape[0]
    DIM: tl.constexpr = tile.shape[1]
    return tile.reshape(ROWS, DIM // (8 * PLANES), 8, PLANES).permute(0, 1, 3, 2).reshape(ROWS, DIM)


@triton.jit
def staged_tiles(
    batches: tl.tensor,
    staging: Staging,
    lengths: Lengths,
    sizes: BatchSizes,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The room that each of a sequence's KV heads asks for."""
    exist = batches < sizes.batch_size
    sequence = sequence_at(tl.where(exist, batches, 0), lengths, sizes, SPEC)
    row_tiles, _most, mean = measure_long(sequence, sizes, BLOCK_M, BLOCK_N, SPEC)
    tiles = tl.cdiv(sequence.k_len - start_of_run(sequence, first_key_seen(sequence, sizes, SPEC), SPEC), BLOCK_N)
    return tl.where(
        exist & (row_tiles > 0) & (row_tiles.to(tl.float32) * mean >= tiles * staging.fewest_reads), tiles, 0
    )


@triton.jit
def locate_staged(
    batch: tl.tensor,
    kv_head: tl.tensor,
    lanes: tl.tensor,
    staging: Staging,
    lengths: Lengths,
    sizes: BatchSizes,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The first tile of a head's room, or NOT_STAGED."""
    AT_ONCE: tl.constexpr = lanes.shape[0]
    tiles, before = staged_tiles(batch, staging, lengths, sizes, BLOCK_M, BLOCK_N, SPEC), lanes * 0
    for first in tl.range(0, tl.where(tiles > 0, batch, 0), AT_ONCE, num_stages=1):
        before += tl.where(
            first + lanes < batch, staged_tiles(first + lanes, staging, lengths, sizes, BLOCK_M, BLOCK_N, SPEC), 0
        )
    start = tl.sum(before, 0) * sizes.kv_heads + kv_head * tiles
    return tl.where((tiles > 0) & (start + tiles <= staging.tiles), start, NOT_STAGED)


@triton.jit
def stage_tile(
    index: tl.tensor,
    tile: tl.tensor,
    kv_head: tl.tensor,
    sequence: Sequence,
    k: Cache,
    v: Cache,
    staging: Staging,
    lengths: Lengths,
    sizes: BatchSizes,
    BLOCK_N: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Keys that no query sees become zeros."""
    first_seen, steps = first_key_seen(sequence, sizes, SPEC), tl.arange(0, BLOCK_N)
    first_key = start_of_run(sequence, first_seen, SPEC) + tile * BLOCK_N
    present = (steps >= first_seen - first_key) & (steps < sequence.k_len - first_key)
    pages = locate_pages(lengths.block_table, sizes.table_stride, sequence, first_key, steps, present, SPEC)
    slots = locate_tokens(lengths.block_table, sequence, first_key, steps, SPEC)
    keys = load_kv(k, pages, slots, kv_head, present, BLOCK_N, 0, K.dim, K)
    values = load_kv(v, pages, slots, kv_head, present, BLOCK_N, 0, V.dim, V)
    rows = (index * BLOCK_N + steps)[:, None]
    tl.store(staging.k + rows * K.dim + tl.arange(0, K.dim)[None, :], by_plane(merge_planes(keys), K.planes))
    tl.store(staging.v + rows * V.dim + tl.arange(0, V.dim)[None, :], by_plane(merge_planes(values), V.planes))


@triton.jit(do_not_specialize=BatchSizes._fields)
def stage_pages(
    k: Cache,
    v: Cache,
    staging: Staging,
    lengths: Lengths,
    capacity: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    table_stride: tl.tensor,
    kv_heads: tl.tensor,
    batch_size: tl.tensor,
    short_rows: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Programs take the scratch's tiles in turn."""
    sizes = BatchSizes(0, capacity, 0, window_left, window_right, table_stride, kv_heads, batch_size, short_rows)
    await_earlier_kernels(SPEC.dependent_launch)
    admit_next_kernel(SPEC.dependent_launch)
    lanes, index, before = tl.arange(0, LANES), tl.program_id(0), 0
    for first in tl.range(0, sizes.batch_size, LANES, num_stages=1):
        tiles = staged_tiles(first + lanes, staging, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
        ends = before + tl.cumsum(tiles, 0) * sizes.kv_heads
        end = tl.max(ends, 0)
        while index < tl.minimum(end, staging.tiles):
            batch = first + tl.sum((ends <= index).to(tl.int32), 0)
            start = tl.max(tl.where(ends <= index, ends, before), 0)
            kv_head, tile = divide(index - start, staged_tiles(batch, staging, lengths, sizes, BLOCK_M, BLOCK_N, SPEC))
            sequence = sequence_at(batch, lengths, sizes, SPEC)
            stage_tile(index, tile, kv_head, sequence, k, v, staging, lengths, sizes, BLOCK_N, K, V, SPEC)
            index += tl.num_programs(0)
        before = end
