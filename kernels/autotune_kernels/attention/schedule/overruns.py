"""The sequences that are longer than a call's `max_seqlen`, where that sized a grid or a scratch.

The call's kernels leave those out, and this one comes last and does them. A bound is seldom too low, so it is built to
cost little when it finds nothing, and not to be fast.
"""

import triton.language as tl

from autotune_kernels.attention.common.addressing import (
    await_earlier_kernels,
    divide,
)
from autotune_kernels.attention.common.arguments import Cache, Lengths, Outputs, ScoreTerms, Strided
from autotune_kernels.attention.schedule.pieces import (
    WHOLE,
    BatchSizes,
    Piece,
    most_tiles,
    sequence_at,
    store_whole,
    work_of,
)

LANES = tl.constexpr(128)


def overrun_attention(
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Outputs,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: tl.tensor,
    q_len: tl.tensor,
    seqlen: tl.tensor,
    capacity: tl.tensor,
    appended: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    table_stride: tl.tensor,
    kv_heads: tl.tensor,
    batch_size: tl.tensor,
    ATTEND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOOP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """`q_len` and `seqlen` are the most that the other kernels took."""
    sizes = BatchSizes(q_len, capacity, appended, window_left, window_right, table_stride, kv_heads, batch_size, 0)
    await_earlier_kernels(SPEC.dependent_launch)
    for first in tl.range(0, batch_size, LANES, num_stages=1):
        batches = tl.minimum(first + tl.arange(0, LANES), batch_size - 1)
        sequences = sequence_at(batches, lengths, sizes, SPEC)
        padding = 0 if lengths.cache_leftpad is None else sequences.k_start
        overruns = (sequences.q_len > q_len) | (sequences.k_len + padding > seqlen)
        batch = tl.min(tl.where(overruns, batches, batch_size), 0)
        while batch < batch_size:
            sequence = sequence_at(batch, lengths, sizes, SPEC)
            tiles, index = most_tiles(sequence, sizes, BLOCK_M, BLOCK_N, SPEC), tl.program_id(0)
            while index < tl.cdiv(sequence.q_len * SPEC.group_size, BLOCK_M) * kv_heads:
                row_tile, kv_head = divide(index, kv_heads)
                piece = Piece(batch, kv_head, row_tile * BLOCK_M, 0, tiles, WHOLE)
                work = work_of(piece, sequence, sizes, BLOCK_M, BLOCK_N, SPEC)
                sums = ATTEND(q, k, v, lengths, terms, softmax_scale, work, BLOCK_M, BLOCK_N, LOOP, K, V, SPEC)
                store_whole(outputs, sums, work, V.dim, SPEC)
                index += tl.num_programs(0)
            batch = tl.min(tl.where(overruns & (batches > batch), batches, batch_size), 0)
