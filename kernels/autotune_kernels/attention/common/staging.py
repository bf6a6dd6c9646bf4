"""Dequantizes the keys and values that a prefill will read, once, into scratch."""

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import (
    admit_next_kernel,
    await_earlier_kernels,
    divide,
    locate_pages,
    locate_sequence,
    locate_tokens,
)
from autotune_kernels.attention.common.arguments import Cache, Lengths, Sequence, Strided
from autotune_kernels.attention.common.epilogue import store_rows
from autotune_kernels.attention.common.kv_loading import load_kv, tensor_scale
from autotune_kernels.attention.common.masking import visible_keys
from autotune_kernels.quant.dequantize import merge_planes
from autotune_kernels.runtime.numerics import round_to


@triton.jit
def staged_sequence(sequence: Sequence, slot: tl.tensor, window_left: tl.tensor, SPEC: tl.constexpr) -> Sequence:
    """The sequence as it lies in scratch: each head in a slot of its own, from the first key that any query sees."""
    begin, _ = visible_keys(sequence, 0, window_left, 0, SPEC)
    return Sequence(
        sequence.batch, sequence.q_batch, sequence.q_start, sequence.q_len, slot, -begin, sequence.k_len,
        sequence.diagonal, sequence.first_sum,
    )  # fmt: skip


@triton.jit
def stage_tile(
    cache: Cache,
    scratch: Strided,
    batch: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    present: tl.tensor,
    slot: tl.tensor,
    scratch_tokens: tl.tensor,
    BLOCK_N: tl.constexpr,
    CACHE: tl.constexpr,
) -> None:
    planes = load_kv(cache, batch, token, head, present, BLOCK_N, 0, CACHE.width, CACHE)
    values = merge_planes(planes).to(tl.float32) * tensor_scale(cache, CACHE)
    values = round_to(values, scratch.data.dtype.element_ty)
    store_rows(scratch, values, slot, scratch_tokens, 0, present, tl.arange(0, CACHE.width), CACHE.dim)


@triton.jit(
    do_not_specialize=["q_len", "seqlen", "appended", "window_left", "table_stride", "kv_heads", "first_head", "tiles"]
)
def stage_kv(
    k: Cache,
    v: Cache,
    k_scratch: Strided,
    v_scratch: Strided,
    lengths: Lengths,
    q_len: tl.tensor,
    seqlen: tl.tensor,
    appended: tl.tensor,
    window_left: tl.tensor,
    table_stride: tl.tensor,
    kv_heads: tl.tensor,
    first_head: tl.tensor,
    tiles: tl.tensor,
    BLOCK_N: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Heads are numbered through the whole batch. A launch stages those from `first_head` on, in `tiles` tiles each."""
    await_earlier_kernels(SPEC.dependent_launch)
    admit_next_kernel(SPEC.dependent_launch)
    slot, tile = divide(tl.program_id(0), tiles)
    batch, head = divide(first_head + slot, kv_heads)
    sequence = locate_sequence(lengths, batch, q_len, seqlen, appended, SPEC)
    begin, _ = visible_keys(sequence, 0, window_left, 0, SPEC)

    columns = tl.arange(0, BLOCK_N)
    steps = tile * BLOCK_N + columns
    present = begin + steps < sequence.k_len
    first_key = begin + tile * BLOCK_N
    rows = locate_pages(lengths.block_table, table_stride, sequence, first_key, columns, present, SPEC)
    token = locate_tokens(lengths.block_table, sequence, first_key, columns, SPEC)
    stage_tile(k, k_scratch, rows, token, head, present, slot, steps, BLOCK_N, K)
    stage_tile(v, v_scratch, rows, token, head, present, slot, steps, BLOCK_N, V)
