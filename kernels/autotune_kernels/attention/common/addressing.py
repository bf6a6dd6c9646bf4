"""Where things are: a program's tile, a sequence's tokens, and the pointers to them."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from autotune_kernels.attention.common.arguments import Lengths, Sequence, Strided

ANY_LENGTH = tl.constexpr(2**31 - 1)


@triton.jit
def await_earlier_kernels(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """Nothing may be read before this. From sm90 on, a kernel may start while the one before it still runs."""
    if DEPENDENT_LAUNCH:
        gdc_wait()


@triton.jit
def admit_next_kernel(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """Once every program has come here or ended, the next kernel's programs take what room there is, and wait."""
    if DEPENDENT_LAUNCH:
        gdc_launch_dependents()


@triton.jit
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder of numbers that are not negative, which takes fewer instructions."""
    quotient = (dividend.to(tl.uint32) // divisor.to(tl.uint32)).to(tl.int32)
    return quotient, dividend - quotient * divisor


@triton.jit
def starts_at_last_rows(section: tl.tensor, sections: tl.tensor) -> tl.tensor:
    """Under a causal mask the last rows take longest.

    They go first in the final section, and before it the order alternates, so neighbouring work tiles are alike.
    """
    return (sections - section) & 1 == 1


@triton.jit
def locate_tile(
    index: tl.tensor, row_tiles: tl.tensor, sections: tl.tensor, section_heads: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The head and row tile of a work tile. Heads go a section at a time, so that their K and V stay in L2."""
    section, within = divide(index, row_tiles * section_heads)
    rank, head = divide(within, section_heads)
    return section * section_heads + head, tl.where(starts_at_last_rows(section, sections), row_tiles - 1 - rank, rank)


@triton.jit
def locate_rows(numbers: tl.tensor, kv_head: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The token and head of each row, where a KV head's rows are its group's heads, for one token after another."""
    return numbers // SPEC.group_size, kv_head * SPEC.group_size + numbers % SPEC.group_size


@triton.jit
def locate_sequence(
    lengths: Lengths, batch: tl.tensor, q_len: tl.tensor, seqlen: tl.tensor, appended: tl.tensor, SPEC: tl.constexpr
) -> Sequence:
    q_batch, q_start = batch, 0
    if lengths.cu_seqlens_q is not None:
        q_batch, q_start = 0, tl.load(lengths.cu_seqlens_q + batch)
        queries = tl.load(lengths.cu_seqlens_q + batch + 1) - q_start
        q_len = tl.where(queries > q_len, 0, queries)  # `overruns` takes those

    k_batch, k_start, k_len = batch, 0, seqlen
    if lengths.cu_seqlens_k is not None:
        first_token = tl.load(lengths.cu_seqlens_k + batch)
        k_len = tl.load(lengths.cu_seqlens_k + batch + 1) - first_token
        if lengths.block_table is None:
            k_batch, k_start = 0, first_token
            if lengths.seqused_k is not None:
                seqlen = tl.minimum(seqlen, k_len)
    if lengths.seqused_k is not None:
        k_len = tl.load(lengths.seqused_k + batch) + appended
    first_sum = 0.0
    if lengths.seqused_k is not None or lengths.cu_seqlens_k is not None:
        first_sum = tl.where(k_len > seqlen, float("nan"), 0.0)
    k_len = tl.minimum(k_len, seqlen)
    if lengths.cache_batch_idx is not None:
        k_batch = tl.load(lengths.cache_batch_idx + batch)
    if lengths.cache_leftpad is not None:
        padding = tl.load(lengths.cache_leftpad + batch)
        k_start += padding
        k_len -= padding
    k_len = tl.maximum(k_len, 0)

    diagonal = 0 if SPEC.top_left else k_len - q_len
    return Sequence(batch, q_batch, q_start, q_len, k_batch, k_start, k_len, diagonal, first_sum)


@triton.jit
def aligned(stride: tl.tensor, tensor: Strided) -> tl.tensor:
    """The stride itself, written so that the compiler knows what divides it."""
    return stride // tensor.alignment * tensor.alignment


@triton.jit
def row_offsets(tensor: Strided, batch: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """64-bit offsets of rows. Each index is a number or a vector."""
    return (
        tl.cast(batch, tl.int64) * aligned(tensor.batch_stride, tensor)
        + tl.cast(head, tl.int64) * aligned(tensor.head_stride, tensor)
        + tl.cast(token, tl.int64) * aligned(tensor.token_stride, tensor)
    )


@triton.jit
def channel_offsets(tensor: Strided, channels: tl.tensor) -> tl.tensor:
    if tensor.wide:
        channels = channels.to(tl.int64)
    if tensor.interleaved:
        offsets = channels // 32 * aligned(tensor.channel_stride, tensor) + channels % 32
    else:
        offsets = channels * tensor.channel_stride
    return offsets


@triton.jit
def tile_pointers(tensor: Strided, rows: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return tensor.data + rows[:, None] + channel_offsets(tensor, channels)[None, :]


@triton.jit
def slots_from(sequence: Sequence, first_key: tl.tensor, steps: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Where each key lies, but for whole pages. A thread's keys are often pages apart, and then share this."""
    return tl.cast(sequence.k_start + first_key, tl.uint32) % SPEC.page_size + steps.to(tl.uint32) % SPEC.page_size


@triton.jit
def locate_pages(
    block_table: tl.tensor,
    table_stride: tl.tensor,
    sequence: Sequence,
    first_key: tl.tensor,
    steps: tl.tensor,
    present: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The page of each key `steps` after `first_key`. With no block table, the sequence's batch."""
    pages = sequence.k_batch
    if block_table is not None:
        first_page = tl.cast(sequence.k_start + first_key, tl.uint32) // SPEC.page_size
        entries = block_table + tl.cast(sequence.k_batch, tl.int64) * table_stride
        entries += first_page + slots_from(sequence, first_key, steps, SPEC) // SPEC.page_size
        pages = tl.load(entries + steps.to(tl.uint32) // SPEC.page_size, present)
    return pages


@triton.jit
def locate_tokens(
    block_table: tl.tensor, sequence: Sequence, first_key: tl.tensor, steps: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """The slots of those keys in their pages. With no block table, the token of `first_key`."""
    tokens = tl.cast(sequence.k_start + first_key, tl.int32)
    if block_table is not None:
        tokens = (slots_from(sequence, first_key, steps, SPEC) % SPEC.page_size).to(tl.int32)
    return tokens


@triton.jit
def split_entries(pages: tl.tensor, tokens: tl.tensor, SPEC: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The pages and slots that those two found, or in a sparse call those that its entries hold."""
    if SPEC.slot_bits > 0:
        pages, tokens = pages >> SPEC.slot_bits, pages & 2**SPEC.slot_bits - 1
    return pages, tokens


@triton.jit
def unsigned_offsets(indices: tl.tensor, stride: tl.tensor, tensor: Strided) -> tl.tensor:
    """Where the compiler sees that neither factor is negative, a 64-bit product takes one instruction, not four."""
    return indices.to(tl.uint32).to(tl.int64) * aligned(tl.maximum(stride, 0), tensor)


@triton.jit
def key_rows(
    tensor: Strided, data: tl.tensor, batch: tl.tensor, token: tl.tensor, head: tl.tensor, steps: tl.tensor
) -> tl.tensor:
    """Pointers to the rows that `locate_pages` and `locate_tokens` found."""
    if len(token.shape) == 0:
        rows = data + row_offsets(tensor, batch, token, head)
        if tensor.wide:
            steps = steps.to(tl.int64)
        rows += steps * aligned(tensor.token_stride, tensor)
    else:
        rows = data + row_offsets(tensor, 0, 0, head) + unsigned_offsets(token, tensor.token_stride, tensor)
        rows += unsigned_offsets(batch, tensor.batch_stride, tensor)
    return rows
