"""Lets the last of a sequence's pieces to end merge them all, so that a stream-K decode is one launch.

Pieces count themselves in scratch that nothing has zeroed, since zeroing would be a launch too, and counters that
outlive a call would be shared by streams and CUDA graphs. So a count starts at MARK, any value out of its range means
that it has not begun, and the last piece wipes it. Random bytes fall in that range with a chance of pieces in 2^64.
"""

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import locate_rows
from autotune_kernels.attention.common.arguments import Outputs, Sequence
from autotune_kernels.attention.common.epilogue import store_finished
from autotune_kernels.attention.common.partials import Shares, filled_like, weigh_pieces
from autotune_kernels.attention.schedule.workers import BatchSizes
from autotune_kernels.runtime.numerics import LOWEST

MARK = tl.constexpr(0x7FF5_FFA3_7F9B_0000)
"""No tensor of floats of 16 bits or more holds this, since it has a NaN that no arithmetic makes."""
PIECES_AT_ONCE = tl.constexpr(4)


@triton.jit
def counter_of(shares: Shares, batch: tl.tensor) -> tl.tensor:
    return shares.arrivals + batch * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def is_last_to_arrive(counter: tl.tensor, counted_earlier: tl.tensor, pieces: tl.tensor) -> tl.tensor:
    """Publishes this program's stores. `counted_earlier` was in the counter at any time since the kernel's wait."""
    has_begun = (counted_earlier >= MARK) & (counted_earlier < pieces.to(tl.int64) + MARK)
    # This fails, harmlessly, if another piece has begun the count, which is never 0 before this one has arrived.
    tl.atomic_cas(counter, tl.where(has_begun, 0, counted_earlier), counted_earlier * 0 + MARK, "relaxed")
    tl.debug_barrier()  # so that one thread's release covers all the warps' stores
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") - MARK == pieces - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def fix_up_tile(
    shares: Shares,
    outputs: Outputs,
    sequence: Sequence,
    sizes: BatchSizes,
    first_piece: tl.tensor,
    pieces: tl.tensor,
    kv_head: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    DIM: tl.constexpr,
    SPEC: tl.constexpr,
) -> None:
    """`rows` are those of one work tile, as `locate_rows` numbers them."""
    tokens, heads = locate_rows(rows, kv_head, SPEC)
    wanted, head_count = tokens < sequence.q_len, sizes.kv_heads * SPEC.group_size
    row_max, row_sum = filled_like(rows, LOWEST), filled_like(rows, 0.0)
    total = filled_like(rows[:, None] + channels[None, :], 0.0)
    for first in tl.range(0, pieces, PIECES_AT_ONCE, num_stages=1):
        for step in tl.static_range(PIECES_AT_ONCE):  # their loads overlap
            places = (((first_piece + first + step) * sizes.q_len + tokens) * head_count + heads)[:, None]
            present = wanted[:, None] & (first + step < pieces)
            lse = tl.load(shares.lse + places, present, float("inf"))
            values = tl.load(shares.partials + places * DIM + channels[None, :], present & (channels < DIM)[None, :], 0)
            weights, shrink, row_max, row_sum = weigh_pieces(lse, rows, row_max, row_sum)
            total = total * shrink[:, None] + values * weights
    tokens += sequence.q_start
    store_finished(outputs, total, row_max, row_sum, sequence.q_batch, tokens, heads, wanted, channels, DIM)
