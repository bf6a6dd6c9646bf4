"""A step's kernel in plain Triton, for either kind of sequence on every architecture."""

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import admit_next_kernel, await_earlier_kernels
from autotune_kernels.attention.common.arguments import Cache, Lengths, Outputs, ScoreTerms, Strided
from autotune_kernels.attention.common.partials import Shares
from autotune_kernels.attention.portable.kernel import attend_portably
from autotune_kernels.attention.schedule.workers import LANES
from autotune_kernels.attention.step.claims import claim_next, count_pieces, first_cursor, locate_claim
from autotune_kernels.attention.step.stream_k import attend_to_stretch
from autotune_kernels.attention.step.work import StepSizes, sequence_at, store_sums, work_of
from autotune_kernels.runtime.numerics import INTERPRETED


@triton.jit(do_not_specialize=[*StepSizes._fields, "follows_long"])
def portable_step_attention(
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Outputs,
    shares: Shares,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: tl.tensor,
    capacity: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    table_stride: tl.tensor,
    kv_heads: tl.tensor,
    batch_size: tl.tensor,
    short_rows: tl.tensor,
    start_tiles: tl.tensor,
    follows_long: tl.tensor,
    schedule: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    SPEC: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """With a `schedule` it takes the long sequences, and with None the short ones."""
    sizes = StepSizes(capacity, window_left, window_right, table_stride, kv_heads, batch_size, short_rows, start_tiles)
    lanes = tl.arange(0, LANES)
    if schedule is None:
        attend_to_stretch(
            attend_portably, lanes, q, k, v, outputs, shares, lengths, terms, softmax_scale, sizes, follows_long,
            BLOCK_M, BLOCK_N, False, K, V, SPEC, DEPENDENT_LAUNCH,
        )  # fmt: skip
    else:
        await_earlier_kernels(DEPENDENT_LAUNCH)
        admit_next_kernel(DEPENDENT_LAUNCH)
        index, pieces, cursor = tl.program_id(0), count_pieces(schedule), first_cursor()
        while index < pieces if INTERPRETED else tl.condition(index < pieces, disable_licm=True):
            piece, cursor = locate_claim(index, cursor, lanes, schedule, shares, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
            work = work_of(piece, sequence_at(piece.batch, lengths, sizes, SPEC), sizes, BLOCK_M, BLOCK_N, SPEC)
            sums = attend_portably(q, k, v, lengths, terms, softmax_scale, work, BLOCK_M, BLOCK_N, False, K, V, SPEC)
            store_sums(outputs, shares, sums, work, piece.place, V.dim, SPEC)
            index = claim_next(schedule)
