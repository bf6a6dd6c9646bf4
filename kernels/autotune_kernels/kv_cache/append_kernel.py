"""Writes new keys and values into their caches, rotating and quantizing them on the way.

The unit of work is a block: 32 channels of one head of one token. A program takes a run of blocks of K, of V, or of the
queries that rotate with K.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.quant.quantize import (
    BLOCK_SIZE,
    encode_affine,
    encode_fp8,
    encode_q8,
    encode_symmetric,
    encode_table,
    pack_bits,
)
from autotune_kernels.quant.rotation_device import hadamard
from autotune_kernels.runtime.numerics import round_to


class Rows(NamedTuple):
    """A [batch or page, token, head, column] tensor."""

    data: Any
    batch_stride: Any
    token_stride: Any
    head_stride: Any
    column_stride: Any


class Transfer(NamedTuple):
    source: Any
    destination: Any
    """The values or their codes."""
    block_scales: Any
    tensor_scale: Any


class Angles(NamedTuple):
    """The rotary tables, each [positions, rotary_dim / 2]."""

    cos: Any
    cos_stride: Any
    sin: Any
    sin_stride: Any


@dataclass(frozen=True)
class TransferSpec:
    format: str
    code_bits: int
    scales_per_block: int
    heads: int
    dim: int
    blocks: int
    """In a head. The last may be partial where the format has no block scales."""
    rotary_dim: int
    rotary_interleaved: bool
    hadamard: bool


@triton.jit(
    do_not_specialize=[
        "batch",
        "new_tokens",
        "q_len",
        "cache_batch",
        "cache_tokens",
        "table_stride",
        "table_width",
        "angle_count",
    ],
    do_not_specialize_on_alignment=["cache_seqlens", "cache_batch_idx", "block_table", "slot_mapping"],
)
def append_kernel(
    k: Transfer,
    v: Transfer,
    q: Transfer,
    angles: Angles,
    cache_seqlens: tl.tensor,
    cache_batch_idx: tl.tensor,
    block_table: tl.tensor,
    slot_mapping: tl.tensor,
    batch: int,
    new_tokens: int,
    q_len: int,
    cache_batch: int,
    cache_tokens: int,
    table_stride: int,
    table_width: int,
    angle_count: int,
    k_spec: tl.constexpr,
    v_spec: tl.constexpr,
    q_spec: tl.constexpr,
    q_advances: tl.constexpr,
    tile_blocks: tl.constexpr,
) -> None:
    lookups = (cache_seqlens, cache_batch_idx, block_table, slot_mapping, table_stride, table_width)
    sizes = (batch, new_tokens, cache_batch, cache_tokens)
    # The programs take K's tiles, then V's, then the queries'. Any that are left do nothing.
    tile, tiles = tl.program_id(0).to(tl.int64), _tiles(batch, new_tokens, k_spec, tile_blocks)
    if tile < tiles:
        _append(k, _units(tile, tile_blocks), lookups, sizes, angles, angle_count, k_spec)
    if v_spec is not None:
        tile, tiles = tile - tiles, _tiles(batch, new_tokens, v_spec, tile_blocks)
        if (tile >= 0) & (tile < tiles):
            _append(v, _units(tile, tile_blocks), lookups, sizes, angles, angle_count, v_spec)
    if q_spec is not None:
        tile, tiles = tile - tiles, _tiles(batch, q_len, q_spec, tile_blocks)
        if (tile >= 0) & (tile < tiles):
            sequence, token, head, block = _split(_units(tile, tile_blocks), q_len, q_spec)
            is_live = sequence < batch
            position = token * q_advances
            if cache_seqlens is not None:
                position += tl.load(cache_seqlens + sequence, mask=is_live, other=0)
            x = _load(q.source, sequence, token, head, block, is_live, position, angles, angle_count, q_spec)
            _store(q, x, sequence, token, head, block, is_live, q_spec)


@triton.jit
def _tiles(batch: int, tokens: int, spec: tl.constexpr, tile_blocks: tl.constexpr) -> tl.tensor:
    return tl.cdiv(tl.cast(batch, tl.int64) * tokens * (spec.heads * spec.blocks), tile_blocks)


@triton.jit
def _units(tile: tl.tensor, tile_blocks: tl.constexpr) -> tl.tensor:
    return tile * tile_blocks + tl.arange(0, tile_blocks)


@triton.jit
def _append(
    transfer: Transfer,
    units: tl.tensor,
    lookups: tl.tuple,
    sizes: tl.tuple,
    angles: Angles,
    angle_count: int,
    spec: tl.constexpr,
) -> None:
    cache_seqlens, cache_batch_idx, block_table, slot_mapping, table_stride, table_width = lookups
    batch, new_tokens, cache_batch, cache_tokens = sizes
    sequence, token, head, block = _split(units, new_tokens, spec)
    is_live = sequence < batch
    position = token
    if cache_seqlens is not None:
        position += tl.load(cache_seqlens + sequence, mask=is_live, other=0)
    is_live &= position >= 0

    row, slot = sequence, position  # the cache's first two indices
    if slot_mapping is not None:
        pool_slot = tl.load(slot_mapping + token, mask=is_live, other=-1)
        is_live &= pool_slot >= 0
        row, slot = pool_slot // cache_tokens, pool_slot % cache_tokens
    elif block_table is not None:
        entry, slot = position // cache_tokens, position % cache_tokens
        entries = block_table + sequence.to(tl.int64) * table_stride + entry
        row = tl.load(entries, mask=is_live & (entry < table_width), other=-1)
    elif cache_batch_idx is not None:
        row = tl.load(cache_batch_idx + sequence, mask=is_live, other=-1)
    is_live &= (row >= 0) & (row < cache_batch) & (slot < cache_tokens)

    x = _load(transfer.source, sequence, token, head, block, is_live, position, angles, angle_count, spec)
    _store(transfer, x, row, slot, head, block, is_live, spec)


@triton.jit
def _split(units: tl.tensor, tokens: int, spec: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The sequence, token, head and block of each unit."""
    flat_token = (units // (spec.heads * spec.blocks)).to(tl.int32)
    within = (units % (spec.heads * spec.blocks)).to(tl.int32)
    return flat_token // tokens, flat_token % tokens, within // spec.blocks, within % spec.blocks


@triton.jit
def _pointers(rows: Rows, batch: tl.tensor, token: tl.tensor, head: tl.tensor, columns: tl.tensor) -> tl.tensor:
    starts = batch.to(tl.int64) * rows.batch_stride + token.to(tl.int64) * rows.token_stride
    starts += head.to(tl.int64) * rows.head_stride
    return rows.data + starts[:, None] + columns.to(tl.int64) * rows.column_stride


@triton.jit
def _columns(block: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return block[:, None] * width + tl.arange(0, width)[None, :]


@triton.jit
def _load(
    source: Rows,
    sequence: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    is_live: tl.tensor,
    position: tl.tensor,
    angles: Angles,
    angle_count: int,
    spec: tl.constexpr,
) -> tl.tensor:
    """[blocks, 32], rotated. After a Hadamard rotation it is fp32, so that a cache's values are rounded only once."""
    channels = _columns(block, BLOCK_SIZE)
    x = tl.load(_pointers(source, sequence, token, head, channels), is_live[:, None] & (channels < spec.dim), other=0.0)
    if spec.rotary_dim > 0:
        half: tl.constexpr = spec.rotary_dim // 2
        if spec.rotary_interleaved:
            pair, is_second, partner_channels = channels // 2, channels % 2 == 1, channels ^ 1
        else:
            pair, is_second, partner_channels = channels % half, channels >= half, (channels + half) % spec.rotary_dim
        turns = is_live[:, None] & (channels < spec.rotary_dim)
        angle = tl.minimum(tl.maximum(position, 0), angle_count - 1).to(tl.int64)[:, None]
        cos = tl.load(angles.cos + angle * angles.cos_stride + pair, turns, other=0.0).to(tl.float32)
        sin = tl.load(angles.sin + angle * angles.sin_stride + pair, turns, other=0.0).to(tl.float32)
        partners = tl.load(_pointers(source, sequence, token, head, partner_channels), turns, other=0.0)
        along, across = x.to(tl.float32) * cos, partners.to(tl.float32) * sin
        x = tl.where(turns, round_to(tl.where(is_second, along + across, along - across), x.dtype), x)
    if spec.hadamard:
        x = hadamard(x, tl.arange(0, BLOCK_SIZE))
    return x


@triton.jit
def _store(
    transfer: Transfer,
    x: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    block: tl.tensor,
    is_live: tl.tensor,
    spec: tl.constexpr,
) -> None:
    mask = is_live[:, None]
    if spec.scales_per_block == 0:
        if spec.format == "fp8_e4m3":
            x = encode_fp8(tl.div_rn(x.to(tl.float32), tl.load(transfer.tensor_scale)), 3, 448.0)
        elif spec.format == "fp8_e5m2":
            x = encode_fp8(tl.div_rn(x.to(tl.float32), tl.load(transfer.tensor_scale)), 2, 57344.0)
        elif spec.hadamard:
            x = round_to(x, transfer.destination.data.dtype.element_ty)
        channels = _columns(block, BLOCK_SIZE)
        tl.store(_pointers(transfer.destination, row, slot, head, channels), x, mask & (channels < spec.dim))
    else:
        scale_pointers = _pointers(transfer.block_scales, row, slot, head, block[:, None])
        if spec.format == "q8_0":
            codes, scales = encode_q8(x.to(tl.float32))
        elif spec.format == "iq4_nl":
            codes, scales = encode_table(x.to(tl.float32))
        elif spec.scales_per_block == 1:
            codes, scales = encode_symmetric(x.to(tl.float32), spec.code_bits)
        else:
            codes, scales, lowest = encode_affine(x.to(tl.float32), spec.code_bits)
            tl.store(scale_pointers + spec.blocks * transfer.block_scales.column_stride, lowest[:, None], mask)
        tl.store(scale_pointers, scales[:, None], mask)

        if spec.code_bits == 5:
            columns = spec.dim // 2 + _columns(block, BLOCK_SIZE // 8)
            tl.store(_pointers(transfer.destination, row, slot, head, columns), pack_bits(codes >> 4, 1), mask)
        if spec.code_bits < 8:
            codes = pack_bits(codes & 15, 4)
        tl.store(_pointers(transfer.destination, row, slot, head, _columns(block, codes.shape[1])), codes, mask)
