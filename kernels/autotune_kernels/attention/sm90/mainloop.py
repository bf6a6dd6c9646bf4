"""The loop of a consumer warpgroup on Hopper, which takes 64 query rows through tiles of 16-bit keys and values.

It starts this tile's Q·K and the previous tile's P·V together, and does its softmax while P·V still runs.
Where a row's sums are too many for one warpgroup's registers, two take the same 64 rows and half of V's channels each.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from autotune_kernels.attention.common.arguments import ScoreTerms
from autotune_kernels.attention.common.masking import apply_score_terms, hide_unseen, visible_keys
from autotune_kernels.attention.common.softmax import softmax_step
from autotune_kernels.attention.sm90.rings import GROUP_ROWS, Ring, await_tile, product_layout, release_tile
from autotune_kernels.runtime.numerics import LOWEST

# Never sleeps, as a sum of weights is not negative. But ptxas must now finish the softmax before it waits for P·V.
FINISH_FIRST = gl.constexpr("{ .reg .pred p; setp.lt.f32 p, $1, 0.0; @p nanosleep.u32 0; mov.b32 $0, $1; }")

GROUP_CHANNELS = gl.constexpr(256)


class Rows(NamedTuple):
    """A warpgroup's. The last three have an entry for each row."""

    sequence: Any
    sizes: Any
    tokens: Any
    heads: Any
    scale: Any


class State(NamedTuple):
    total: Any
    weights: Any
    """Those of the tile whose V has yet to be multiplied."""
    shrink: Any
    row_max: Any
    row_sum: Any
    turn: Any
    """How many tiles this warpgroup has finished, in all its work tiles."""


@gluon.constexpr_function
def store_layout(columns: int) -> gl.BlockedLayout:
    lanes = min(columns // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def weigh(
    scores: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    first_key: gl.tensor,
    rows: Rows,
    terms: ScoreTerms,
    ON_EDGE: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    sequence, sizes, tokens, heads, scale = rows
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    if terms.scale_first:
        scores = apply_score_terms(scores * scale[:, None], terms, sequence, tokens, heads, first_key + columns)
        scale = gl.full_like(scale, 1.0)
    if ON_EDGE:
        row_begin, row_end = visible_keys(sequence, tokens, sizes.window_left, sizes.window_right, SPEC)
        scores = hide_unseen(scores, columns, row_begin - first_key, row_end - first_key, SPEC)
    return softmax_step(scores, scale, row_max, row_sum)


@gluon.jit
def pack_pairs(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """fp32 weights as `dtype`, two to a word. A loop that carried them singly would repack them on every lap."""
    low, high = gl.split(weights.reshape(weights.shape[0], weights.shape[1] // 2, 2))
    CONVERT: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CONVERT, "=r,r,r", [low, high], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def as_operand(pairs: gl.tensor, total: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    halves = gl.join(pairs.to(gl.uint16), (pairs >> 16).to(gl.uint16)).reshape(pairs.shape[0], 2 * pairs.shape[1])
    return gl.convert_layout(halves.to(dtype, bitcast=True), gl.DotOperandLayout(0, total.type.layout, 2), True)


@gluon.jit
def hold_queries(tile: gl.shared_memory_descriptor, BLOCK_N: gl.constexpr, HELD: gl.constexpr) -> gl.tuple:
    """Q in runs of channels. The first HELD go to registers, which spares the bandwidth of shared memory."""
    WIDTH: gl.constexpr = tile.shape[1]
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, product_layout(BLOCK_N), 2)
    if HELD == 0:
        runs: gl.tuple = (tile,)
    elif HELD == WIDTH:
        runs = (tile.load(LAYOUT),)
    else:
        runs = (tile.slice(0, HELD, dim=1).load(LAYOUT),)
        for start in gl.static_range(HELD, WIDTH, HELD):
            runs += (tile.slice(start, HELD, dim=1),)
    return runs


@gluon.jit
def start_scores(queries: gl.tuple, keys: gl.shared_memory_descriptor) -> gl.tensor:
    BLOCK_N: gl.constexpr = keys.shape[0]
    RUN: gl.constexpr = keys.shape[1] // len(queries)
    scores = gl.zeros([GROUP_ROWS, BLOCK_N], gl.float32, product_layout(BLOCK_N))
    for run in gl.static_range(len(queries)):
        channels = keys if len(queries) == 1 else keys.slice(run * RUN, RUN, dim=1)
        scores = warpgroup_mma(queries[run], channels.permute((1, 0)), scores, use_acc=run > 0, is_async=True)
    return scores


@gluon.jit
def await_values(ring: Ring, turn: gl.tensor, FIRST_CHANNEL: gl.constexpr) -> gl.shared_memory_descriptor:
    values = await_tile(ring, turn)
    if values.shape[1] > GROUP_CHANNELS:
        values = values.slice(FIRST_CHANNEL, GROUP_CHANNELS, dim=1)
    return values


@gluon.jit
def rescale(total: gl.tensor, shrink: gl.tensor) -> gl.tensor:
    return total * gl.convert_layout(shrink, gl.SliceLayout(1, total.type.layout))[:, None]


@gluon.jit
def attend_tile(
    state: State,
    queries: gl.tuple,
    first_key: gl.tensor,
    rings: gl.tuple,
    rows: Rows,
    terms: ScoreTerms,
    ON_EDGE: gl.constexpr,
    FIRST_CHANNEL: gl.constexpr,
    SPEC: gl.constexpr,
) -> State:
    total, weights, shrink, row_max, row_sum, turn = state
    k_ring, v_ring = rings[1], rings[2]
    weights = as_operand(weights, total, v_ring.buffers.dtype)
    keys = await_tile(k_ring, turn + 1)
    values = await_values(v_ring, turn, FIRST_CHANNEL)
    pending_scores = start_scores(queries, keys)
    pending_total = warpgroup_mma(weights, values, rescale(total, shrink), is_async=True)
    scores = warpgroup_mma_wait(1, deps=[pending_scores])
    release_tile(k_ring, turn + 1)

    new_weights, shrink, row_max, row_sum = weigh(scores, row_max, row_sum, first_key, rows, terms, ON_EDGE, SPEC)
    gl.inline_asm_elementwise(FINISH_FIRST, "=r,r", [row_sum], gl.float32, is_pure=False, pack=1)
    total, weights = warpgroup_mma_wait(0, deps=[pending_total, weights])
    release_tile(v_ring, turn)
    return State(total, pack_pairs(new_weights, weights.dtype), shrink, row_max, row_sum, turn + 1)


@gluon.jit
def attend_first_tile(
    turn: gl.tensor,
    q_turn: gl.tensor,
    first_key: gl.tensor,
    rings: gl.tuple,
    rows: Rows,
    terms: ScoreTerms,
    Q_HELD: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[State, gl.tuple]:
    """`rings` start with Q's, K's and V's. Returns the queries too."""
    q_ring, k_ring, v_ring = rings[0], rings[1], rings[2]
    V_WIDTH: gl.constexpr = min(v_ring.buffers.shape[4], GROUP_CHANNELS)
    queries = hold_queries(await_tile(q_ring, q_turn), k_ring.buffers.shape[3], Q_HELD)
    scores = warpgroup_mma_wait(0, deps=[start_scores(queries, await_tile(k_ring, turn))])
    release_tile(k_ring, turn)
    if q_ring.buffers.shape[4] == Q_HELD:
        release_tile(q_ring, q_turn)
    row_max = gl.full_like(rows.scale, LOWEST)
    weights, shrink, row_max, row_sum = weigh(scores, row_max, row_max * 0, first_key, rows, terms, True, SPEC)
    total = gl.zeros([GROUP_ROWS, V_WIDTH], gl.float32, product_layout(V_WIDTH))
    return State(total, pack_pairs(weights, v_ring.buffers.dtype), shrink, row_max, row_sum, turn), queries


@gluon.jit
def add_last_values(
    state: State, q_turn: gl.tensor, rings: gl.tuple, Q_HELD: gl.constexpr, FIRST_CHANNEL: gl.constexpr
) -> gl.tensor:
    q_ring, v_ring = rings[0], rings[2]
    if q_ring.buffers.shape[4] != Q_HELD:
        release_tile(q_ring, q_turn)
    weights = as_operand(state.weights, state.total, v_ring.buffers.dtype)
    values = await_values(v_ring, state.turn, FIRST_CHANNEL)
    total = warpgroup_mma(weights, values, rescale(state.total, state.shrink))
    release_tile(v_ring, state.turn)
    return total
