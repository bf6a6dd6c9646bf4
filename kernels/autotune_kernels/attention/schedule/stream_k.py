"""Runs an attention kernel on each piece of a worker, as `workers` finds them.

To that kernel a piece is a sliding window. Those of a divided sequence go to `fixup` or `combine_partials`.
"""

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import (
    admit_next_kernel,
    await_earlier_kernels,
    locate_sequence,
    locate_tile,
)
from autotune_kernels.attention.common.arguments import (
    Cache,
    Lengths,
    Outputs,
    PieceOutputs,
    ScoreTerms,
    Sequence,
    Strided,
)
from autotune_kernels.attention.common.fixup import counter_of, fix_up_tile, is_last_to_arrive
from autotune_kernels.attention.common.partials import Shares
from autotune_kernels.attention.portable.kernel import portable_attention
from autotune_kernels.attention.schedule.whole_sequences import Tradeoff
from autotune_kernels.attention.schedule.workers import (
    LANES,
    NO_WORKER,
    START_TILES,
    BatchSizes,
    first_tile_key,
    locate_worker,
    seen_tiles,
    store_places,
    workers_of,
)
from autotune_kernels.runtime.numerics import INTERPRETED


@triton.jit
def publish_stores(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """Lands this program's stores in the L2 cache, where the next kernel may read them as soon as it is admitted."""
    if DEPENDENT_LAUNCH:
        tl.inline_asm_elementwise("fence.acq_rel.gpu; bar.sync 0; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def window_of(
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    sequence: Sequence,
    sizes: BatchSizes,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The keys before and after a query's position. One side is negative where the piece lies wholly on the other.

    The tiles may reach beyond the sequence's own.
    """
    before = sequence.diagonal - first_tile_key(sequence, sizes, BLOCK_N, SPEC)
    is_last = end_tile >= seen_tiles(sequence, sizes, BLOCK_N, SPEC)
    left = tl.where(first_tile <= 0, sizes.window_left, before - first_tile * BLOCK_N)
    right = tl.where(is_last, sizes.window_right, end_tile * BLOCK_N - 1 - before)
    return left, tl.minimum(right, sizes.window_right)


@triton.jit
def attend_to_worker(
    ATTEND: tl.constexpr,
    lanes: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Outputs,
    shares: Shares,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: tl.tensor,
    tradeoff: Tradeoff,
    sizes: BatchSizes,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LOOP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """SPEC is bounded on both sides, and neither splits nor waits. LOOP is the one constant in which ATTENDs differ.

    `lanes`, `rows` and `channels` are ranges, which a Gluon kernel has to give layouts.
    """
    MAY_MERGE: tl.constexpr = shares.arrivals is not None
    merges = sizes.publishing_worker == NO_WORKER if MAY_MERGE else False
    kv_head, row_tile = locate_tile(tl.program_id(0), sizes.row_tiles, 1, sizes.kv_heads)
    first_token, heads = row_tile * BLOCK_M // SPEC.group_size, sizes.kv_heads * SPEC.group_size
    await_earlier_kernels(DEPENDENT_LAUNCH)
    batch, first_tile, worker_tiles, end_batch, worker_number = locate_worker(
        lanes, lengths, sizes, tradeoff, BLOCK_N, SPEC
    )
    if tl.program_id(0) == 0 and tl.program_id(1) == sizes.publishing_worker:
        store_places(shares.places, worker_tiles, lanes, lengths, sizes, BLOCK_N, SPEC)
        publish_stores(DEPENDENT_LAUNCH)
    if not merges:  # only `combine_partials` may come in so early
        admit_next_kernel(DEPENDENT_LAUNCH)
    has_piece = (batch < end_batch) & (first_tile + worker_tiles > 0)
    # Code hoisted out of this loop would delay the first loads, and hold registers.
    while has_piece if INTERPRETED else tl.condition(has_piece, disable_licm=True):
        sequence = locate_sequence(lengths, batch, sizes.q_len, sizes.seqlen, sizes.appended, SPEC)
        tiles = seen_tiles(sequence, sizes, BLOCK_N, SPEC)
        left, right = window_of(first_tile, first_tile + worker_tiles, sequence, sizes, BLOCK_N, SPEC)
        first_row = ((batch + worker_number) * sizes.q_len - sequence.q_start).to(tl.int64) * heads
        is_whole = (first_tile <= 0) & (first_tile + worker_tiles >= tiles)
        next_first_tile = first_tile - tiles - START_TILES
        has_piece = (batch + 1 < end_batch) & (next_first_tile + worker_tiles > 0)
        if first_token < sequence.q_len:
            if MAY_MERGE:  # read now, so that its latency is hidden
                counted_earlier = tl.load(counter_of(shares, batch), merges & ~is_whole, 0, volatile=True)
            # Built in place: in a variable, a tuple's constants would become tensors.
            ATTEND(
                q, k, v,
                PieceOutputs(
                    outputs,
                    Outputs(
                        Strided(shares.partials + first_row * V.dim, 0, heads * V.dim, V.dim, 1, 1, False, False),
                        Strided(shares.lse + first_row, 0, heads, 1, 0, 1, False, False),
                        None, None, None, None,
                    ),
                    is_whole,
                    merges & ~has_piece if MAY_MERGE and DEPENDENT_LAUNCH else None,
                    None,
                ),
                lengths, terms, softmax_scale, sizes.q_len, sizes.seqlen, sizes.appended, left, right,
                sizes.table_stride, sizes.kv_heads, batch * sizes.kv_heads, 1, sizes.row_tiles, sizes.kv_heads,
                BLOCK_M, BLOCK_N, LOOP, K, V, SPEC,
            )  # fmt: skip
            if MAY_MERGE:
                if merges & ~is_whole:
                    first_worker, pieces = workers_of(worker_number * worker_tiles - first_tile, tiles, worker_tiles)
                    if is_last_to_arrive(counter_of(shares, batch), counted_earlier, pieces):
                        fix_up_tile(
                            shares, outputs, sequence, sizes, batch + first_worker, pieces, kv_head,
                            row_tile * BLOCK_M + rows, channels, V.dim, SPEC,
                        )  # fmt: skip
        batch, first_tile = batch + 1, next_first_tile


@triton.jit(do_not_specialize=BatchSizes._fields)
def stream_k_portable_attention(
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Outputs,
    shares: Shares,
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
    row_tiles: tl.tensor,
    batch_size: tl.tensor,
    workers: tl.tensor,
    laps: tl.tensor,
    last_pieces: tl.tensor,
    publishing_worker: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    UNMASKED_LOOP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    sizes = BatchSizes(
        q_len, seqlen, appended, window_left, window_right, table_stride, kv_heads, row_tiles, batch_size, workers,
        laps, last_pieces, publishing_worker,
    )  # fmt: skip
    lanes, rows, channels = tl.arange(0, LANES), tl.arange(0, BLOCK_M), tl.arange(0, V.width)
    attend_to_worker(
        portable_attention, lanes, rows, channels, q, k, v, outputs, shares, lengths, terms, softmax_scale, None, sizes,
        BLOCK_M, BLOCK_N, UNMASKED_LOOP, K, V, SPEC, DEPENDENT_LAUNCH,
    )  # fmt: skip
