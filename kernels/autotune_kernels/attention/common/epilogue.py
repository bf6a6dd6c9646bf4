"""Writes results: a finished tile of rows, or one piece's share of it."""

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import row_offsets, tile_pointers
from autotune_kernels.attention.common.arguments import Outputs, Strided
from autotune_kernels.attention.common.softmax import softmax_finish
from autotune_kernels.quant.rotation_device import hadamard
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
    channels: tl.tensor,
) -> tl.tensor:
    """[rows, channels] weighted sums as output values. Stores the log-sum-exp of the rows `wanted` on the way."""
    factor, lse = softmax_finish(row_max, row_sum, outputs.sinks, heads)
    if outputs.lse is not None:
        tl.store(outputs.lse.data + row_offsets(outputs.lse, batch, tokens, heads), lse, wanted)
    if outputs.factor is not None:
        factor *= outputs.factor
    values = total * factor[:, None]
    if outputs.rotates:
        values = hadamard(values, channels)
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
    values = normalize(outputs, total, row_max, row_sum, batch, tokens, heads, wanted, channels)
    store_rows(outputs.out, values, batch, tokens, heads, wanted, channels, DIM)


@triton.jit
def store_partial(
    outputs: Outputs,
    total: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    places: tl.tensor,
    wanted: tl.tensor,
    channels: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    pointers = outputs.partials + places[:, None] * DIM + channels[None, :]
    tl.store(pointers, total, wanted[:, None] & (channels < DIM)[None, :])
    tl.store(outputs.partial_stats + 2 * places, row_max, wanted)
    tl.store(outputs.partial_stats + 2 * places + 1, row_sum, wanted)
