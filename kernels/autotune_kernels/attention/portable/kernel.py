"""Flash attention in plain Triton, for prefill and decode on every architecture.

A work tile is BLOCK_M rows of one KV head, a row being one token of one query head in that head's group, so a group
reads its K and V once.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import (
    locate_pages,
    locate_rows,
    locate_tokens,
    row_offsets,
    split_entries,
)
from autotune_kernels.attention.common.arguments import (
    Cache,
    Lengths,
    ScoreTerms,
    Strided,
    Sums,
    WorkTile,
)
from autotune_kernels.attention.common.kv_loading import load_columns, load_kv, tensor_scale
from autotune_kernels.attention.common.masking import apply_score_terms, hide_unseen, visible_keys
from autotune_kernels.attention.common.softmax import softmax_step
from autotune_kernels.quant.dequantize import merge_planes, split_planes
from autotune_kernels.runtime.numerics import INTERPRETED, LOG2_E, LOWEST, matmul, round_to, rows_to_fp16

INT8_WEIGHT = tl.constexpr(127.0)


class Rows(NamedTuple):
    """A program's rows. Each member has one entry for each."""

    q: Any
    scale: Any
    tokens: Any
    heads: Any
    begin: Any
    end: Any


class Keys(NamedTuple):
    """Whose keys a program reads."""

    sequence: Any
    kv_head: Any
    table_stride: Any
    block_table: Any


class State(NamedTuple):
    """The softmax so far: each row's weighted sum of values, largest score and sum of weights."""

    total: Any
    row_max: Any
    row_sum: Any


@triton.jit
def load_queries(q: Strided, rows: tl.tensor, wanted: tl.tensor, K: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """The queries in pieces that match K's planes, and the factor that their scores then need."""
    tiles: tl.tuple = (load_columns(q, rows, wanted, 0, K.width, K.dim),)
    if K.tail_width > 0:
        tiles += (load_columns(q, rows, wanted, K.width, K.tail_width, K.dim),)
    factor = tl.full(wanted.shape, 1.0, tl.float32)
    if K.planes > 1 and tiles[0].dtype == tl.bfloat16:
        tiles, factor = rows_to_fp16(tiles)
    pieces = ()
    for index in tl.static_range(len(tiles)):
        pieces += split_planes(tiles[index], K.planes)
    return pieces, factor


@triton.jit
def pages_of(keys: Keys, first_key: tl.tensor, end: tl.tensor, BLOCK_N: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """Read a turn ahead, so that Triton spends no stages on them, and before the copies that would hold them up."""
    columns = tl.arange(0, BLOCK_N)
    present = columns < end - first_key
    return locate_pages(keys.block_table, keys.table_stride, keys.sequence, first_key, columns, present, SPEC)


@triton.jit
def attend_tile(
    state: State,
    rows: Rows,
    k: Cache,
    v: Cache,
    terms: ScoreTerms,
    keys: Keys,
    pages: tl.tensor,
    first_key: tl.tensor,
    end: tl.tensor,
    BLOCK_N: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
) -> State:
    """Takes one tile of keys into the state. `end` is None for a tile of which every row sees every key."""
    total, row_max, row_sum = state
    sequence, kv_head = keys.sequence, keys.kv_head
    columns = tl.arange(0, BLOCK_N)
    present = None if end is None else columns < end - first_key
    pages, token = split_entries(pages, locate_tokens(keys.block_table, sequence, first_key, columns, SPEC), SPEC)

    pieces = load_kv(k, pages, token, kv_head, present, BLOCK_N, 0, K.width, K)
    if K.tail_width > 0:
        pieces += load_kv(k, pages, token, kv_head, present, BLOCK_N, K.width, K.tail_width, K)
    scores = matmul(rows.q[0], pieces[0].T, None)
    for piece in tl.static_range(1, len(pieces)):
        scores = matmul(rows.q[piece], pieces[piece].T, scores)
    scale = rows.scale
    if terms.scale_first:
        scores = apply_score_terms(
            scores * scale[:, None], terms, sequence, rows.tokens, rows.heads, first_key + columns
        )
        scale = tl.full(scale.shape, 1.0, tl.float32)
    if end is not None:
        scores = hide_unseen(scores, columns, rows.begin - first_key, rows.end - first_key, SPEC)

    weights, shrink, row_max, row_sum = softmax_step(scores, scale, row_max, row_sum)
    planes = load_kv(v, pages, token, kv_head, present, BLOCK_N, 0, V.width, V)
    if SPEC.integer_values:
        weights *= INT8_WEIGHT
    elif planes[0].dtype == tl.int8:
        planes = (round_to(planes[0].to(tl.float32), tl.bfloat16) if INTERPRETED else planes[0].to(tl.bfloat16),)
    weights = round_to(weights, planes[0].dtype)
    new_total: tl.tuple = ()
    for plane in tl.static_range(len(planes)):
        new_total += (matmul(weights, planes[plane], total[plane] * shrink[:, None]),)
    return State(new_total, row_max, row_sum)


@triton.jit
def attend_portable(
    q: Strided,
    k: Cache,
    v: Cache,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: tl.tensor,
    work: WorkTile,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNMASKED_LOOP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
) -> Sums:
    sequence, sizes, begin, end = work.sequence, work.sizes, work.begin, work.end
    clear_begin, clear_end = begin + work.clear_begin * BLOCK_N, begin + work.clear_end * BLOCK_N
    keys = Keys(sequence, work.kv_head, sizes.table_stride, None if SPEC.staged else lengths.block_table)

    tokens, heads = locate_rows(work.first_row + tl.arange(0, BLOCK_M), work.kv_head, SPEC)
    wanted = tokens < sequence.q_len
    q_rows = q.data + row_offsets(q, sequence.q_batch, sequence.q_start + tokens, heads)
    queries, scale = load_queries(q, q_rows, wanted, K)
    scale *= softmax_scale * LOG2_E * tensor_scale(k, K)
    row_begin, row_end = visible_keys(sequence, tokens, sizes.window_left, sizes.window_right, SPEC)
    rows = Rows(queries, scale, tokens, heads, row_begin, row_end)

    V_WIDTH: tl.constexpr = V.width
    state = State(
        split_planes(tl.zeros([BLOCK_M, V_WIDTH], tl.float32), V.planes),
        tl.full([BLOCK_M], LOWEST, tl.float32),
        tl.zeros([BLOCK_M], tl.float32) + sequence.first_sum,
    )
    # The loops count from 0: inside a `while`, Triton 3.7 and later vectorize no load after a computed start.
    skipped = 0
    if UNMASKED_LOOP:
        pages = pages_of(keys, clear_begin, clear_end, BLOCK_N, SPEC)
        for offset in range(0, clear_end - clear_begin, BLOCK_N):
            first_key = clear_begin + offset
            next_pages = pages_of(keys, first_key + BLOCK_N, clear_end, BLOCK_N, SPEC)
            state = attend_tile(state, rows, k, v, terms, keys, pages, first_key, None, BLOCK_N, K, V, SPEC)
            pages = next_pages
        skipped = clear_end - clear_begin
    pages = pages_of(keys, tl.where(begin < clear_begin, begin, begin + skipped), end, BLOCK_N, SPEC)
    for offset in range(0, end - skipped - begin, BLOCK_N):
        step = begin + offset
        next_key = tl.where(step + BLOCK_N < clear_begin, step, step + skipped) + BLOCK_N
        next_pages = pages_of(keys, next_key, end, BLOCK_N, SPEC)
        first_key = tl.where(step < clear_begin, step, step + skipped)
        state = attend_tile(state, rows, k, v, terms, keys, pages, first_key, end, BLOCK_N, K, V, SPEC)
        pages = next_pages

    total, row_max, row_sum = state
    total = merge_planes(total) * tensor_scale(v, V)
    if SPEC.integer_values:
        total *= 1 / INT8_WEIGHT
    return Sums(total, row_max, row_sum, tl.arange(0, BLOCK_M), tl.arange(0, V_WIDTH))
