"""The warpgroup of `sm90_swap_ab_attention` that turns keys into weights.

Its tiles are [keys, rows], so a row's largest score is spread over 32 threads of four warps, and is slow to find. So
the matmul subtracts an earlier maximum, and a new one is found only when some weight has passed 256. That shows
during the next tile's matmul, so the tile is then multiplied again.
"""

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from autotune_kernels.attention.common.arguments import Cache, CacheSpec, ScoreTerms, Strided, WorkTile
from autotune_kernels.attention.common.gluon_tiles import mask_scores
from autotune_kernels.attention.common.kv_loading import tensor_scale
from autotune_kernels.attention.decode.kv_copy import dequantize, next_stage, read_tile, some_channels, tile_at
from autotune_kernels.attention.sm90.rings import await_vacancy, place_in, product_layout
from autotune_kernels.attention.sm90.swap_ab.handover import ONE_EACH, STAGES, Handover, side_by_side
from autotune_kernels.attention.sm90.swap_ab.queries import FP16_LIMIT, RUN, Queries, store_offsets, usual_scale_of
from autotune_kernels.runtime.numerics import LOWEST

LARGEST_WEIGHT, ANY_WEIGHT = gl.constexpr(0x5C00), gl.constexpr(0xFFFF)
"""256 and no limit, as the bits of an fp16."""
LARGEST_OFFSET = gl.constexpr(1024.0)
"""Of base-2 scores. Added to more, a later and smaller score would lose too many bits."""

# Gluon has no vote. This one leaves its result in a named register, where a second statement finds it as a scalar.
# Triton numbers its own barriers from 0, so 15 is free, and 128 threads are this warpgroup.
DECLARE_VOTE = gl.constexpr(".reg .pred vote; mov.b32 $0, 0;")
CAST_VOTE = gl.constexpr("setp.ne.s32 vote, $1, 0; barrier.red.or.pred vote, 15, 128, vote; mov.b32 $0, 0;")
READ_VOTE = gl.constexpr("vote.sync.any.pred vote, vote, -1; selp.b32 $0, 1, 0, vote;")


@dataclass(frozen=True)
class Cadence:
    """Counts halves of runs, each of which is one group of matmuls."""

    in_flight: int
    first_handover: int
    """After this half, the first warpgroup that sums gets the last tile's weights."""
    second_handover: int


@gluon.jit
def in_any_thread(condition: gl.tensor) -> gl.tensor:
    """Of one condition for each thread. It is a barrier too."""
    gl.inline_asm_elementwise(CAST_VOTE, "=r,r", [condition.to(gl.int32)], gl.int32, is_pure=False, pack=1)
    return gl.inline_asm_elementwise(READ_VOTE, "=r", [], gl.int32, is_pure=False, pack=1) != 0


@gluon.jit
def larger_halves(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("max.u16x2 $0, $1, $2;", "=r,r,r", [first, second], gl.uint32, True, pack=1)


@gluon.jit
def largest_in_each_thread(weights: gl.tensor) -> gl.tensor:
    """The bits of the largest fp16 weight. As integers, one instruction compares three pairs."""
    ROWS: gl.constexpr = weights.shape[1]
    low, high = gl.split(weights.reshape(weights.shape[0], ROWS // 2, 2))
    pairs = gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], gl.uint32, is_pure=True, pack=1)
    by_thread = pairs.reshape(4, 2, 8, ROWS // 8, 4).permute(0, 2, 4, 1, 3).reshape(128, ROWS // 4)
    both = gl.reduce(by_thread, 1, larger_halves)
    return gl.maximum(both >> 16, both & 0xFFFF)


@gluon.constexpr_function
def cadence_of(keys: CacheSpec) -> Cadence:
    """The fastest on an H200. With two handovers, the sums fill the gaps between these matmuls too."""
    if keys.dim == 128:
        return Cadence(2, 1, 3)
    return Cadence(3, 1, 6) if keys.format == "q8_0" else Cadence(2, 4, 7)


@gluon.jit
def half_of_run(held: gl.tuple, HALF: gl.constexpr, LAYOUT: gl.constexpr, K: gl.constexpr) -> gl.tensor:
    planes = dequantize(held, K)
    half = planes[HALF] if K.planes == 2 else side_by_side(planes[2 * HALF], planes[2 * HALF + 1], RUN // 4)
    return gl.convert_layout(half, LAYOUT, True)


@gluon.jit
def take_turn(
    scores: gl.tensor,
    keys: gl.tuple,
    tile: gl.tensor,
    is_retry: gl.tensor,
    limit: gl.tensor,
    queries: Queries,
    handover: Handover,
    K: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Hands over the weights for the previous tile's scores, and returns this tile's K·Qᵀ plus the offsets.

    Also returns whether a weight passed the limit. A retry hands nothing over, and writes to its own tile's buffer.
    """
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, scores.type.layout, 2)
    HALVES: gl.constexpr = 2 * K.dim // RUN
    CADENCE: gl.constexpr = cadence_of(K)
    ring = handover.weights
    written, _ = place_in(ring, tile + 1 + is_retry.to(gl.int32))
    run = read_tile(some_channels(keys, 0, RUN, K), OPERAND)
    ones = gl.full([scores.shape[0], 16], 1.0, gl.float16, OPERAND)
    weights = gl.exp2(scores).to(gl.float16)
    ring.buffers.index(written).reshape(scores.shape).store(weights)
    is_too_large = largest_in_each_thread(weights) > limit

    pending = warpgroup_mma(
        ones, queries.offset_terms.permute((1, 0)), gl.zeros_like(scores), use_acc=False, is_async=True
    )
    # While one half of a run is multiplied, the next is dequantized.
    operands: gl.tuple = ()
    for half in gl.static_range(HALVES):
        if half >= CADENCE.in_flight:
            warpgroup_mma_wait(CADENCE.in_flight - 1, deps=[operands[half - CADENCE.in_flight]])
        operands += (half_of_run(run, half % 2, OPERAND, K),)
        if half % 2 == 1 and half + 1 < HALVES:
            run = read_tile(some_channels(keys, (half + 1) * RUN // 2, RUN, K), OPERAND)
        channels = queries.tile.slice(half * RUN // 2, RUN // 2, dim=1)
        pending = warpgroup_mma(operands[half], channels.permute((1, 0)), pending, is_async=True)
        if half == 0:
            fence_async_shared()
        if half == CADENCE.first_handover:
            overflowed = in_any_thread(is_too_large)
            previous, _phase = place_in(ring, tile + 1)
            hands_over = (tile > 0) & (not overflowed) & (not is_retry)
            mbarrier.arrive(handover.head_start.index(previous), pred=hands_over)
        if half == CADENCE.second_handover:
            await_vacancy(ring, tile)
            mbarrier.arrive(ring.full.index(previous), pred=hands_over)
    handover.has_shrunk.index(place_in(ring, tile)[0]).store(gl.zeros([1], gl.int32, ONE_EACH))
    return warpgroup_mma_wait(0, deps=[pending]), overflowed


@gluon.jit
def find_maxima(
    products: gl.tensor,
    tile: gl.tensor,
    usual_scale: gl.tensor,
    queries: Queries,
    handover: Handover,
    terms: ScoreTerms,
    work: WorkTile,
    SPEC: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """A whole step of the softmax. Returns scores less their rows' maxima, and whether the offsets match those."""
    PRODUCT: gl.constexpr = products.type.layout
    ROWS: gl.constexpr = gl.SliceLayout(0, PRODUCT)
    scores = (products - queries.offset.load(ROWS)[None, :]) * queries.scale.load(ROWS)[None, :]
    scores = gl.convert_layout(mask_scores(scores.T, terms, work, tile, SPEC).T, PRODUCT, True)
    old_max = handover.row_max.load(ONE_EACH)
    new_max = gl.maximum(old_max, gl.convert_layout(gl.max(scores, 0), ONE_EACH))
    slot, _ = place_in(handover.weights, tile)
    handover.has_shrunk.index(slot).store(gl.full([1], 1, gl.int32, ONE_EACH))
    handover.shrink.index(slot).store(gl.exp2(old_max - new_max))
    handover.row_max.store(new_max)

    # A row that has seen no key yet is out of range too.
    offset = -new_max / usual_scale
    is_in_range = (gl.abs(offset) < FP16_LIMIT) & (gl.abs(new_max) < LARGEST_OFFSET)
    is_usual = is_in_range & (queries.scale.load(ONE_EACH) == usual_scale) & (not terms.scale_first)
    store_offsets(queries, gl.where(is_usual, offset, 0.0))
    are_usual = not in_any_thread(~is_usual)
    return scores - handover.row_max.load(ROWS)[None, :], are_usual


@gluon.jit
def consume_keys(
    q: Strided,
    k: Cache,
    queries: Queries,
    buffers: gl.tuple,
    handover: Handover,
    terms: ScoreTerms,
    work: WorkTile,
    scale: gl.tensor,
    K: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Takes one turn more than there are tiles: the first hands nothing over, and the last one's keys are zeros."""
    BLOCK_N: gl.constexpr = buffers[0].shape[1]
    BLOCK_M: gl.constexpr = handover.row_max.shape[0]
    gl.inline_asm_elementwise(DECLARE_VOTE, "=r", [], gl.int32, is_pure=False, pack=1)
    usual_scale = usual_scale_of(q, scale * tensor_scale(k, K))
    queries.offset.store(gl.zeros([BLOCK_M], gl.float32, ONE_EACH))
    handover.row_max.store(gl.full([BLOCK_M], LOWEST, gl.float32, ONE_EACH))
    mbarrier.wait(handover.can_weigh.index(0), 0)
    tl.debug_barrier()

    scores = gl.full([BLOCK_N, BLOCK_M], float("-inf"), gl.float32, product_layout(BLOCK_M))
    tile, stage, steady_end, overflowed = 0, 0, 0, False
    while tile <= work.tiles:
        # These scores have just had their maxima taken, or are not needed.
        scale_left, is_steady, limit = 1.0, True, ANY_WEIGHT
        while is_steady:
            keys = tile_at(buffers, stage)
            scores, overflowed = take_turn(scores * scale_left, keys, tile, overflowed, limit, queries, handover, K)
            is_steady = (not overflowed) & (tile < steady_end)
            tile, stage, scale_left, limit = tile + 1, next_stage(buffers, stage), usual_scale, LARGEST_WEIGHT
        if overflowed:
            # Its keys are still there, since it was not handed over. Of three stages, two back is one on.
            gl.static_assert(STAGES == 3)
            tile, stage, steady_end = tile - 2, next_stage(buffers, stage), 0
        elif tile <= work.tiles:
            scores, are_usual = find_maxima(scores, tile - 1, usual_scale, queries, handover, terms, work, SPEC)
            steady_end = gl.where(are_usual & (tile >= work.clear_begin), work.clear_end, 0)
    mbarrier.arrive(handover.finished.index(0))
