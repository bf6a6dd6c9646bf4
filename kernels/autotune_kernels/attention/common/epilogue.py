"""Writes results: a finished tile of rows, or one split's share of it."""

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import admit_next_kernel, row_offsets, tile_pointers
from autotune_kernels.attention.common.arguments import Outputs, Sequence, Strided
from autotune_kernels.attention.common.softmax import softmax_finish
from autotune_kernels.runtime.numerics import round_to


@triton.jit
def normalize(
    outputs: Outputs,
    total: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    """[rows, channels] weighted sums as output values. Stores the log-sum-exp of the rows `wanted` on the way."""
    factor, lse = softmax_finish(row_max, row_sum, outputs.sinks, heads)
    if outputs.lse is not None:
        tl.store(outputs.lse.data + row_offsets(outputs.lse, batch, tokens, heads), lse, wanted)
    if outputs.factor is not None:
        factor *= outputs.factor
    values = total * factor[:, None]
    DTYPE: tl.constexpr = outputs.out.data.dtype.element_ty
    if DTYPE == tl.int8:
        values = tl.clamp(values, -127.0, 127.0)
    return round_to(values, DTYPE)


@triton.jit
def store_rows(
    tensor: Strided,
    values: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    pointers = tile_pointers(tensor, row_offsets(tensor, batch, tokens, heads), channels)
    tl.store(pointers, values, wanted[:, None] & (channels < DIM)[None, :])


@triton.jit
def store_finished(
    outputs: Outputs,
    total: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    values = normalize(outputs, total, row_max, row_sum, batch, tokens, heads, wanted)
    store_rows(outputs.out, values, batch, tokens, heads, wanted, channels, DIM)


@triton.jit
def store_partial(
    outputs: Outputs,
    total: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Stores this split's share. `rows` number the (batch, token, head) of the whole call."""
    slots = rows.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    pointers = outputs.partials + slots[:, None] * DIM + channels[None, :]
    tl.store(pointers, total, wanted[:, None] & (channels < DIM)[None, :])
    tl.store(outputs.partial_stats + 2 * slots, row_max, wanted)
    tl.store(outputs.partial_stats + 2 * slots + 1, row_sum, wanted)


@triton.jit
def store_results(
    outputs: tl.tuple,
    total: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    sequence: Sequence,
    tokens: tl.tensor,
    heads: tl.tensor,
    channels: tl.tensor,
    q_len: tl.tensor,
    kv_heads: tl.tensor,
    DIM: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """Stores the rows that the sequence has: finished, or as this split's share. `q_len` is the call's.

    `outputs` are `Outputs`, or in a stream-K decode `PieceOutputs`.
    """
    wanted = tokens < sequence.q_len
    batch, tokens = sequence.q_batch, tokens + sequence.q_start
    if SPEC.stream_k:
        if outputs.admits_next is not None:
            if outputs.admits_next:
                admit_next_kernel(True)
        if outputs.is_whole:
            store_finished(outputs.whole, total, row_max, row_sum, batch, tokens, heads, wanted, channels, DIM)
        else:
            store_finished(outputs.part, total, row_max, row_sum, 0, tokens, heads, wanted, channels, DIM)
    elif SPEC.may_split and tl.num_programs(1) > 1:
        call_rows = (batch * q_len + tokens) * (kv_heads * SPEC.group_size) + heads
        store_partial(outputs, total, row_max, row_sum, call_rows, wanted, channels, DIM)
    else:
        store_finished(outputs, total, row_max, row_sum, batch, tokens, heads, wanted, channels, DIM)
