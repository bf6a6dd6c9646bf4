"""The split-KV schedule: grid axis 0 is the tiles of rows, and axis 1 divides each one's keys by their real length."""

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import (
    admit_next_kernel,
    await_earlier_kernels,
    divide,
    locate_rows,
    locate_sequence,
    locate_tile,
)
from autotune_kernels.attention.common.arguments import (
    Cache,
    Lengths,
    Outputs,
    ScoreTerms,
    Sequence,
    Sizes,
    Strided,
    Sums,
    WorkTile,
)
from autotune_kernels.attention.common.combine import Pieces, Rows, combine
from autotune_kernels.attention.common.epilogue import store_finished, store_partial
from autotune_kernels.attention.common.masking import key_tiles
from autotune_kernels.attention.common.staging import staged_sequence

ROWS_CHANNELS, ROW_CHANNELS = tl.constexpr(64), tl.constexpr(32)
"""Of a combining program. They are few, so that a small call has many programs."""


@triton.jit
def locate_work(
    lengths: Lengths, sizes: Sizes, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
) -> WorkTile:
    """KV heads are numbered through the whole batch. A launch takes its sections of them from `first_head` on."""
    slot, row_tile = locate_tile(tl.program_id(0), sizes.row_tiles, sizes.sections, sizes.section_heads)
    batch, kv_head = divide(sizes.first_head + slot, sizes.kv_heads)
    await_earlier_kernels(SPEC.dependent_launch)
    # `combine_splits` may come in now. Another kernel's programs would crowd the SMs that have room.
    if SPEC.may_split and tl.num_programs(1) > 1:
        admit_next_kernel(SPEC.dependent_launch)
    sequence = locate_sequence(lengths, batch, sizes.q_len, sizes.seqlen, sizes.appended, SPEC)
    if SPEC.staged:
        sequence = staged_sequence(sequence, slot, sizes.window_left, SPEC)
    first_row = row_tile * BLOCK_M
    tokens = first_row // SPEC.group_size, (first_row + BLOCK_M - 1) // SPEC.group_size
    first_seen, begin, end, tiles, clear_begin, clear_end = key_tiles(sequence, tokens, None, sizes, BLOCK_N, SPEC)
    return WorkTile(sequence, sizes, kv_head, first_row, first_seen, begin, end, tiles, clear_begin, clear_end)


@triton.jit
def has_rows(work: WorkTile, SPEC: tl.constexpr) -> tl.tensor:
    return work.first_row // SPEC.group_size < work.sequence.q_len


@triton.jit
def place_of(sequence: Sequence, sizes: Sizes, tokens: tl.tensor, heads: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Of this split's partial results. They lie by batch, token, head and split."""
    rows = (sequence.q_batch * sizes.q_len + tokens) * (sizes.kv_heads * SPEC.group_size) + heads
    return rows.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def store_tile(
    outputs: Outputs,
    sums: Sums,
    work: WorkTile,
    FIRST_ROW: tl.constexpr,
    FIRST_CHANNEL: tl.constexpr,
    DIM: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Stores the rows that the sequence has: finished, or as this split's share."""
    total, row_max, row_sum, rows, channels = sums
    sequence = work.sequence
    tokens, heads = locate_rows(work.first_row + FIRST_ROW + rows, work.kv_head, SPEC)
    wanted, tokens, channels = tokens < sequence.q_len, sequence.q_start + tokens, FIRST_CHANNEL + channels
    if SPEC.may_split and tl.num_programs(1) > 1:
        places = place_of(sequence, work.sizes, tokens, heads, SPEC)
        store_partial(outputs, total, row_max, row_sum, places, wanted, channels, DIM)
    else:
        store_finished(outputs, total, row_max, row_sum, sequence.q_batch, tokens, heads, wanted, channels, DIM)


def split_kv_attention(
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Outputs,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: tl.tensor,
    q_len: tl.tensor,
    seqlen: tl.tensor,
    appended: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    table_stride: tl.tensor,
    kv_heads: tl.tensor,
    first_head: tl.tensor,
    sections: tl.tensor,
    row_tiles: tl.tensor,
    section_heads: tl.tensor,
    ATTEND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOOP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    sizes = Sizes(
        q_len, seqlen, appended, window_left, window_right, table_stride, kv_heads, first_head, sections, row_tiles,
        section_heads,
    )  # fmt: skip
    work = locate_work(lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
    if not has_rows(work, SPEC):
        return
    sums = ATTEND(q, k, v, lengths, terms, softmax_scale, work, BLOCK_M, BLOCK_N, LOOP, K, V, SPEC)
    admit_next_kernel(SPEC.dependent_launch)
    store_tile(outputs, sums, work, 0, 0, V.dim, SPEC)


@triton.jit(do_not_specialize=["row_count", "batch_tokens", "head_count", "splits"])
def combine_splits(
    outputs: Outputs,
    row_count: tl.tensor,
    batch_tokens: tl.tensor,
    head_count: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    pieces = Pieces(outputs.partials, outputs.partial_stats, splits, 0, splits, 1, 0)
    rows = Rows(0, row_count, head_count, batch_tokens, 0, 0, 0)
    combine(
        outputs, pieces, rows, tl.program_id(0), tl.num_programs(0), ROWS_CHANNELS, ROW_CHANNELS, DIM, DEPENDENT_LAUNCH
    )
