"""What a program of a swap-AB or warp-split kernel works on: a tile of a KV head's rows, and its share of the keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.attention.common.addressing import (
    divide,
    locate_rows,
    locate_sequence,
    locate_tile,
    row_offsets,
    tile_pointers,
)
from autotune_kernels.attention.common.arguments import Lengths, Outputs, ScoreTerms, Sizes, Strided, Sums, WorkTile
from autotune_kernels.attention.common.epilogue import store_results
from autotune_kernels.attention.common.masking import apply_score_terms, hide_unseen, key_tiles, visible_keys


@gluon.jit
def locate_work(
    lengths: Lengths, sizes: Sizes, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, SPEC: gl.constexpr
) -> WorkTile:
    slot, row_tile = locate_tile(gl.program_id(0), sizes.row_tiles, sizes.sections, sizes.section_heads)
    batch, kv_head = divide(sizes.first_head + slot, sizes.kv_heads)
    sequence = locate_sequence(lengths, batch, sizes.q_len, sizes.seqlen, sizes.appended, SPEC)
    first_row = row_tile * BLOCK_M
    first_token = first_row // SPEC.group_size
    last_token = gl.minimum((first_row + BLOCK_M - 1) // SPEC.group_size, sequence.q_len - 1)
    left, right = sizes.window_left, sizes.window_right
    begin, end, clear_begin, clear_end = key_tiles(sequence, first_token, last_token, left, right, BLOCK_N, SPEC)
    clear_begin, clear_end = (clear_begin - begin) // BLOCK_N, (clear_end - begin) // BLOCK_N
    first_seen = visible_keys(sequence, first_token, left, right, SPEC)[0]
    if SPEC.page_run > 1 and SPEC.left_bounded:
        # All splits move back alike, and the last one keeps its end.
        lead = gl.where(begin < end, (sequence.k_start + begin) % SPEC.page_run, 0)
        is_last = end == visible_keys(sequence, last_token, left, right, SPEC)[1]
        begin, end = begin - lead, gl.where(is_last, end, end - lead)
        clear_begin += (lead > 0).to(gl.int32)  # a tile now reaches into the one before it
    tiles = gl.cdiv(gl.maximum(end - begin, 0), BLOCK_N)
    clear_end = gl.minimum(clear_end, tiles)
    return WorkTile(sequence, sizes, kv_head, first_row, first_seen, begin, end, tiles, clear_begin, clear_end)


@gluon.jit
def has_rows(work: WorkTile, SPEC: gl.constexpr) -> gl.tensor:
    return work.first_row // SPEC.group_size < work.sequence.q_len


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
    q: Strided, work: WorkTile, first: gl.tensor, ROWS: gl.constexpr, DIM: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [8, 4], [gl.num_warps(), 1], [1, 0])
    sequence = work.sequence
    tokens, heads = rows_of(work, first, ROWS, LAYOUT, SPEC)
    rows = row_offsets(q, sequence.q_batch, sequence.q_start + tokens, heads)
    pointers = tile_pointers(q, rows, gl.arange(0, DIM, gl.SliceLayout(0, LAYOUT)))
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


@gluon.jit
def store_tile(
    outputs: Outputs,
    sums: Sums,
    work: WorkTile,
    FIRST_ROW: gl.constexpr,
    FIRST_CHANNEL: gl.constexpr,
    DIM: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    total, row_max, row_sum, rows, channels = sums
    tokens, heads = locate_rows(work.first_row + FIRST_ROW + rows, work.kv_head, SPEC)
    channels += FIRST_CHANNEL
    q_len, kv_heads = work.sizes.q_len, work.sizes.kv_heads
    store_results(outputs, total, row_max, row_sum, work.sequence, tokens, heads, channels, q_len, kv_heads, DIM, SPEC)
