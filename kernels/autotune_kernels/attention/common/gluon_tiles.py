"""A work tile's rows and scores in Gluon, where every tensor needs a layout."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.attention.common.addressing import (
    locate_rows,
    row_offsets,
    tile_pointers,
)
from autotune_kernels.attention.common.arguments import ScoreTerms, Strided, Sums, WorkTile
from autotune_kernels.attention.common.masking import apply_score_terms, hide_unseen, visible_keys


@gluon.jit
def arange(LANES: gl.constexpr) -> gl.tensor:
    """One in each thread. Every warp has all of 32 or fewer."""
    return gl.arange(0, LANES, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def rows_of(
    work: WorkTile, first: gl.tensor, ROWS: gl.constexpr, LAYOUT: gl.constexpr, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The tokens and heads of the work tile's rows from `first` on, for a [rows, columns] tile in LAYOUT."""
    numbers = work.first_row + first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    tokens, heads = locate_rows(numbers, work.kv_head, SPEC)
    return tokens, heads


@gluon.jit
def load_queries(
    q: Strided,
    work: WorkTile,
    first: gl.tensor,
    ROWS: gl.constexpr,
    DIM: gl.constexpr,
    SPEC: gl.constexpr,
    FIRST_CHANNEL: gl.constexpr = 0,
) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [gl.num_warps(), 1], [1, 0])
    sequence = work.sequence
    tokens, heads = rows_of(work, first, ROWS, LAYOUT, SPEC)
    rows = row_offsets(q, sequence.q_batch, sequence.q_start + tokens, heads)
    pointers = tile_pointers(q, rows, FIRST_CHANNEL + gl.arange(0, DIM, gl.SliceLayout(0, LAYOUT)))
    return gl.load(pointers, (tokens < sequence.q_len)[:, None], 0)


@gluon.jit
def mask_scores(scores: gl.tensor, terms: ScoreTerms, work: WorkTile, tile: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """Applies the score terms and the mask to [rows, keys] scores. Where there are terms, they come scaled."""
    LAYOUT: gl.constexpr = scores.type.layout
    BLOCK_N: gl.constexpr = scores.shape[1]
    tokens, heads = rows_of(work, 0, scores.shape[0], LAYOUT, SPEC)
    first_key, columns = work.begin + tile * BLOCK_N, gl.arange(0, BLOCK_N, gl.SliceLayout(0, LAYOUT))
    scores = apply_score_terms(scores, terms, work.sequence, tokens, heads, first_key + columns)
    row_begin, row_end = visible_keys(work.sequence, tokens, work.sizes.window_left, work.sizes.window_right, SPEC)
    return hide_unseen(scores, columns, row_begin - first_key, row_end - first_key, SPEC)


@gluon.jit
def sums_of(total: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor) -> Sums:
    LAYOUT: gl.constexpr = total.type.layout
    ROWS: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    rows, channels = gl.arange(0, total.shape[0], ROWS), gl.arange(0, total.shape[1], gl.SliceLayout(0, LAYOUT))
    return Sums(total, gl.convert_layout(row_max, ROWS), gl.convert_layout(row_sum, ROWS), rows, channels)
