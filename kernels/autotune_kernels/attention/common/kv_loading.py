"""Loads a tile of K or V in any format."""

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import channel_offsets, key_rows
from autotune_kernels.attention.common.arguments import Cache, Strided
from autotune_kernels.quant.dequantize import E4M3_RESCALE, code_plane
from autotune_kernels.runtime.numerics import INTERPRETED


@triton.jit
def load_columns(
    tensor: Strided, rows: tl.tensor, present: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, END: tl.constexpr
) -> tl.tensor:
    """WIDTH columns from FIRST on, of the rows pointed to. Zero from column END on, and in rows not `present`."""
    columns = FIRST + tl.arange(0, WIDTH)
    pointers = rows[:, None] + channel_offsets(tensor, columns)[None, :]
    if present is None:
        tile = tl.load(pointers, (columns < END)[None, :], 0) if FIRST + WIDTH > END else tl.load(pointers)
    elif FIRST + WIDTH > END:
        tile = tl.load(pointers, present[:, None] & (columns < END)[None, :], 0)
    else:
        tile = tl.load(pointers, present[:, None], 0)
    return tile


@triton.jit
def repeat_columns(tile: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    repeated = tl.broadcast_to(tile[:, :, None], tile.shape[0], tile.shape[1], TIMES)
    return repeated.reshape(tile.shape[0], tile.shape[1] * TIMES)


@triton.jit
def scaled_plane(
    words: tl.tensor,
    fifth_bits: tl.tensor,
    scales: tl.tensor,
    minimums: tl.tensor,
    PLANE: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tensor:
    plane = code_plane(words, fifth_bits, PLANE, CACHE)
    if minimums is not None:
        if CACHE.headroom > 0:
            minimums *= 0.5**CACHE.headroom
        if INTERPRETED:  # its fma would round twice
            plane = (plane.to(tl.float32) * scales + minimums).to(tl.float16)
        else:
            plane = tl.fma(plane, scales, minimums)
    elif scales is not None:
        plane *= scales
    return plane


@triton.jit
def load_kv(
    cache: Cache,
    batch: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    present: tl.tensor,
    BLOCK_N: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tuple:
    """The planes of [BLOCK_N, WIDTH] values from channel FIRST on, at the keys that `key_rows` takes.

    Quantized values come as fp16, still to be multiplied by `tensor_scale`. Planes stay apart through the matmuls:
    joined, they would take a round trip through shared memory.
    """
    PLANES: tl.constexpr = CACHE.planes
    steps = tl.arange(0, BLOCK_N)
    if PLANES == 1:
        rows = key_rows(cache.rows, cache.rows.data, batch, token, head, steps)
        planes: tl.tuple = (load_columns(cache.rows, rows, present, FIRST, WIDTH, CACHE.dim),)
    else:
        WORDS: tl.constexpr = WIDTH // PLANES
        ROW_WORDS: tl.constexpr = CACHE.dim // PLANES
        rows = key_rows(cache.rows, cache.rows.data.to(tl.pointer_type(tl.int16)), batch, token, head, steps)
        words = load_columns(cache.rows, rows, present, FIRST // PLANES, WORDS, ROW_WORDS)

        fifth_bits, scales, minimums = None, None, None
        if CACHE.format == "q5_0" or CACHE.format == "q5_1":
            packed = load_columns(cache.rows, rows + ROW_WORDS, present, FIRST // 16, WIDTH // 16, CACHE.dim // 16)
            fifth_bits = repeat_columns(packed, 4) >> (tl.arange(0, WORDS) % 4 * 4).to(tl.int16)[None, :]
        if cache.block_scales is not None:
            BLOCKS: tl.constexpr = CACHE.dim // 32
            rows = key_rows(cache.block_scales, cache.block_scales.data, batch, token, head, steps)
            scales = load_columns(cache.block_scales, rows, present, FIRST // 32, WIDTH // 32, BLOCKS)
            scales = repeat_columns(scales, 32 // PLANES)
            if CACHE.format == "q4_1" or CACHE.format == "q5_1":
                minimums = load_columns(cache.block_scales, rows + BLOCKS, present, FIRST // 32, WIDTH // 32, BLOCKS)
                minimums = repeat_columns(minimums, 32 // PLANES)

        planes = ()
        for plane in tl.static_range(PLANES):
            planes += (scaled_plane(words, fifth_bits, scales, minimums, plane, CACHE),)
    return planes


@triton.jit
def tensor_scale(cache: Cache, CACHE: tl.constexpr) -> tl.tensor:
    scale = 2.0**CACHE.headroom
    if cache.tensor_scale is not None:
        scale = tl.load(cache.tensor_scale) * (E4M3_RESCALE if CACHE.format == "fp8_e4m3" else 1.0)
    return scale
