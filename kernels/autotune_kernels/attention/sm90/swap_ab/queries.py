"""The queries of `sm90_swap_ab_attention`, which stay in shared memory, and the offsets of their scores."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from autotune_kernels.attention.common.arguments import Strided, WorkTile
from autotune_kernels.attention.common.gluon_tiles import load_queries
from autotune_kernels.attention.sm90.swap_ab.handover import ONE_EACH, make_vectors

RUN = gl.constexpr(64)
"""Channels of K that are read together. They are dequantized and multiplied half at a time."""
FP16_LIMIT = gl.constexpr(2.0**15)
ROWS_AT_ONCE = gl.constexpr(64)
TERMS_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 16], [32, 1], [4, 1], [1, 0]))


class Queries(NamedTuple):
    tile: Any
    """fp16 [rows, channels], with each run of channels in the order of K's planes."""
    scale: Any
    """What takes each row's products to base-2 scores."""
    offset: Any
    """What the matmul adds to each row's products."""
    offset_terms: Any
    """fp16 [rows, 16], for the matmul to sum: the offset's terms, then zeros."""


@gluon.jit
def make_queries(BLOCK_M: gl.constexpr, DIM: gl.constexpr) -> Queries:
    return Queries(
        gl.allocate_shared_memory(gl.float16, [BLOCK_M, DIM], gl.NVMMASharedLayout(128, 16)),
        make_vectors([BLOCK_M]),
        make_vectors([BLOCK_M]),
        gl.allocate_shared_memory(gl.float16, [BLOCK_M, 16], gl.NVMMASharedLayout(32, 16)),
    )


@gluon.jit
def store_offsets(queries: Queries, offset: gl.tensor) -> None:
    """Three fp16 terms hold all of an fp32's bits."""
    ROWS: gl.constexpr = offset.shape[0]
    queries.offset.store(offset)
    rest = gl.convert_layout(offset, gl.SliceLayout(1, TERMS_LAYOUT), True)[:, None]
    columns = gl.arange(0, 16, gl.SliceLayout(0, TERMS_LAYOUT))[None, :]
    terms = gl.zeros([ROWS, 16], gl.float16, TERMS_LAYOUT)
    for column in gl.static_range(3):
        term = rest.to(gl.float16)
        terms = gl.where(columns == column, term, terms)
        rest -= term.to(gl.float32)
    queries.offset_terms.store(terms)
    fence_async_shared()
    tl.debug_barrier()  # or Triton puts one before the matmul, at every tile


@gluon.jit
def usual_scale_of(q: Strided, scale: gl.tensor) -> gl.tensor:
    """bf16 queries gain three bits as fp16, so they take the scale in at once. That spares multiplying each score."""
    return 1.0 if q.data.dtype.element_ty == gl.bfloat16 else scale


@gluon.jit
def share_queries(
    queries: Queries,
    q: Strided,
    work: WorkTile,
    scale: gl.tensor,
    FIRST_ROW: gl.constexpr,
    ROWS: gl.constexpr,
    K: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    DIM: gl.constexpr = K.dim
    PLANES: gl.constexpr = K.planes
    for first in gl.static_range(FIRST_ROW, FIRST_ROW + ROWS, ROWS_AT_ONCE):
        rows = load_queries(q, work, first, ROWS_AT_ONCE, DIM, SPEC)
        if rows.dtype == gl.bfloat16:
            peak = gl.max(gl.abs(rows.to(gl.float32)), 1) * gl.abs(scale)
            row_scale = gl.where(peak < FP16_LIMIT, 1.0, peak)
            rows = (rows.to(gl.float32) * (scale / row_scale)[:, None]).to(gl.float16)
        else:
            row_scale = gl.full([ROWS_AT_ONCE], scale, gl.float32, ONE_EACH)
        queries.offset_terms.slice(first, ROWS_AT_ONCE).store(gl.zeros([ROWS_AT_ONCE, 16], gl.float16, TERMS_LAYOUT))
        by_plane = rows.reshape(ROWS_AT_ONCE, DIM // RUN, RUN // PLANES, PLANES).permute(0, 1, 3, 2)
        queries.tile.slice(first, ROWS_AT_ONCE).store(by_plane.reshape(ROWS_AT_ONCE, DIM))
        queries.scale.slice(first, ROWS_AT_ONCE).store(row_scale)
    fence_async_shared()
