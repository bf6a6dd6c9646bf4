"""Finds where each query's listed keys lie. Those that it sees go first, so that the others cost nothing."""

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import (
    admit_next_kernel,
    await_earlier_kernels,
    divide,
    locate_pages,
    locate_sequence,
    locate_tokens,
    row_offsets,
)
from autotune_kernels.attention.common.arguments import Lengths, Strided
from autotune_kernels.attention.common.masking import visible_keys

AT_ONCE = tl.constexpr(2048)


@triton.jit(
    do_not_specialize=["q_len", "capacity", "appended", "window_left", "window_right", "table_stride", "page_count"]
)
def list_keys(
    indices: Strided,
    entries: tl.tensor,
    counts: tl.tensor,
    lengths: Lengths,
    top_k: tl.tensor,
    q_len: tl.tensor,
    capacity: tl.tensor,
    appended: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    table_stride: tl.tensor,
    page_count: tl.tensor,
    SLOT_BITS: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """A program takes one query. An entry is a page, or a row of the batch, and then SLOT_BITS of the slot in it."""
    batch, token = divide(tl.program_id(0), q_len)
    listed = indices.data + row_offsets(indices, batch, token, 0)
    entries += tl.program_id(0).to(tl.int64) * top_k
    await_earlier_kernels(SPEC.dependent_launch)
    admit_next_kernel(SPEC.dependent_launch)
    sequence = locate_sequence(lengths, batch, q_len, capacity, appended, SPEC)
    begin, end = visible_keys(sequence, token, window_left, window_right, SPEC)
    count = 0
    for first in tl.range(0, top_k, AT_ONCE, num_stages=1):
        steps = first + tl.arange(0, AT_ONCE)
        slots = tl.load(listed + steps, steps < top_k, -1)
        seen = (slots >= sequence.k_start + begin) & (slots < sequence.k_start + end)
        keys = tl.where(seen, slots - sequence.k_start, 0).to(tl.int32)
        pages = locate_pages(lengths.block_table, table_stride, sequence, 0, keys, seen, SPEC)
        tokens = locate_tokens(lengths.block_table, sequence, 0, keys, SPEC)
        if lengths.block_table is None:
            tokens += keys
        seen &= (pages >= 0) & (pages < page_count)
        seen_so_far = count + tl.cumsum(seen.to(tl.int32), 0)
        places = tl.where(seen, seen_so_far - 1, top_k - 1 - steps + seen_so_far)
        tl.store(entries + places, tl.where(seen, pages << SLOT_BITS | tokens, 0), steps < top_k)
        count = tl.max(seen_so_far, 0)
    # A sequence that overruns its cache overruns its list too, and so gets NaN.
    tl.store(counts + tl.program_id(0), tl.where(sequence.first_sum == 0, count, top_k + 1))
