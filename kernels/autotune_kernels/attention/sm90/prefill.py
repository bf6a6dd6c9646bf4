"""Prefill for Hopper, in Gluon: a warp each loads Q, K and V, and two or three warpgroups each take 64 query rows.

A warpgroup starts this tile's Q·K and the previous tile's P·V together, and does its softmax while P·V still runs.
Where a row's sums are too many for one warpgroup's registers, two take the same 64 rows and half of V's channels each.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from autotune_kernels.attention.common.addressing import admit_next_kernel, await_earlier_kernels
from autotune_kernels.attention.common.arguments import Lengths, Outputs, ScoreTerms, Sequence, Sizes, Strided
from autotune_kernels.attention.common.epilogue import normalize, store_partial, store_rows
from autotune_kernels.attention.common.masking import apply_score_terms, hide_unseen, visible_keys
from autotune_kernels.attention.common.softmax import softmax_step
from autotune_kernels.attention.schedule.persistent import (
    WorkTile,
    claim_work,
    first_key_of,
    first_token_of,
    head_of,
    locate_work,
    make_tickets,
    next_work,
    work_count,
)
from autotune_kernels.attention.sm90.rings import GROUP_ROWS, Ring, await_tile, make_ring, product_layout, release_tile
from autotune_kernels.attention.sm90.tma_producer import produce
from autotune_kernels.runtime.numerics import LOG2_E, LOWEST

# Never sleeps, as a sum of weights is not negative. But ptxas must now finish the softmax before it waits for P·V.
FINISH_FIRST = gl.constexpr("{ .reg .pred p; setp.lt.f32 p, $1, 0.0; @p nanosleep.u32 0; mov.b32 $0, $1; }")

LOADERS = gl.constexpr(3)
GROUP_CHANNELS = gl.constexpr(256)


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
    tile: gl.tensor,
    context: gl.tuple,
    terms: ScoreTerms,
    ON_EDGE: gl.constexpr,
    SPEC: gl.constexpr,
) -> gl.tuple:
    work, sequence, sizes, run, tokens, scale = context
    BLOCK_N: gl.constexpr = scores.shape[1]
    columns = gl.arange(0, BLOCK_N, gl.SliceLayout(0, scores.type.layout))
    first_key = first_key_of(work, tile, BLOCK_N)
    if terms.scale_first:
        heads = gl.full_like(tokens, 0) + head_of(work, run, SPEC)
        scores = apply_score_terms(scores * scale, terms, sequence, tokens, heads, first_key + columns)
        scale = 1.0
    if ON_EDGE:
        row_begin, row_end = visible_keys(sequence, tokens, sizes.window_left, sizes.window_right, SPEC)
        scores = hide_unseen(scores, columns, row_begin - first_key, row_end - first_key, SPEC)
    return softmax_step(scores, gl.full_like(row_max, 1.0) * scale, row_max, row_sum)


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
    tile: gl.tensor,
    rings: gl.tuple,
    context: gl.tuple,
    terms: ScoreTerms,
    ON_EDGE: gl.constexpr,
    FIRST_CHANNEL: gl.constexpr,
    SPEC: gl.constexpr,
) -> State:
    total, weights, shrink, row_max, row_sum, turn = state
    _, k_ring, v_ring, _ = rings
    weights = as_operand(weights, total, v_ring.buffers.dtype)
    keys = await_tile(k_ring, turn + 1)
    values = await_values(v_ring, turn, FIRST_CHANNEL)
    pending_scores = start_scores(queries, keys)
    pending_total = warpgroup_mma(weights, values, rescale(total, shrink), is_async=True)
    scores = warpgroup_mma_wait(1, deps=[pending_scores])
    release_tile(k_ring, turn + 1)

    new_weights, shrink, row_max, row_sum = weigh(scores, row_max, row_sum, tile, context, terms, ON_EDGE, SPEC)
    gl.inline_asm_elementwise(FINISH_FIRST, "=r,r", [row_sum], gl.float32, is_pure=False, pack=1)
    total, weights = warpgroup_mma_wait(0, deps=[pending_total, weights])
    release_tile(v_ring, turn)
    return State(total, pack_pairs(new_weights, weights.dtype), shrink, row_max, row_sum, turn + 1)


@gluon.jit
def store_results(
    outputs: Outputs,
    total: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    work: WorkTile,
    sequence: Sequence,
    sizes: Sizes,
    run: gl.tensor,
    FIRST_CHANNEL: gl.constexpr,
    DIM: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = total.shape[1]
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    row_max, row_sum = gl.convert_layout(row_max, ROW_LAYOUT), gl.convert_layout(row_sum, ROW_LAYOUT)
    first, end = sequence.q_start + first_token_of(run, SPEC), sequence.q_start + sequence.q_len
    tokens, head = first + gl.arange(0, GROUP_ROWS, ROW_LAYOUT), head_of(work, run, SPEC)
    if SPEC.may_split and gl.num_programs(1) > 1:
        rows = (sequence.q_batch * sizes.q_len + tokens) * (sizes.kv_heads * SPEC.group_size) + head
        channels = FIRST_CHANNEL + gl.arange(0, WIDTH, gl.SliceLayout(0, total.type.layout))
        store_partial(outputs, total, row_max, row_sum, rows, tokens < end, channels, DIM)
    else:
        values = normalize(outputs, total, row_max, row_sum, sequence.q_batch, tokens, head, tokens < end)
        LAYOUT: gl.constexpr = store_layout(WIDTH)
        store_tokens = first + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))
        store_channels = FIRST_CHANNEL + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
        stored = gl.convert_layout(values, LAYOUT)
        store_rows(outputs.out, stored, sequence.q_batch, store_tokens, head, store_tokens < end, store_channels, DIM)


@gluon.jit
def consume(
    rings: gl.tuple,
    outputs: Outputs,
    lengths: Lengths,
    terms: ScoreTerms,
    sizes: Sizes,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    BLOCK_M: gl.constexpr,
    V_DIM: gl.constexpr,
    Q_HELD: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    q_ring, k_ring, v_ring, tickets = rings
    BLOCK_N: gl.constexpr = k_ring.buffers.shape[3]
    ROW_GROUPS: gl.constexpr = BLOCK_M // GROUP_ROWS
    FIRST_CHANNEL: gl.constexpr = GROUP // ROW_GROUPS * GROUP_CHANNELS
    V_WIDTH: gl.constexpr = min(v_ring.buffers.shape[4], GROUP_CHANNELS)
    ALL_HELD: gl.constexpr = q_ring.buffers.shape[4] == Q_HELD
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, product_layout(BLOCK_N))
    turn, lap = 0, 0
    q_turn = turn + GROUP % ROW_GROUPS
    index = next_work(tickets, lap, SPEC)
    while index < work_count(sizes):
        work, sequence = locate_work(index, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
        if work.first_token < sequence.q_len:
            run = work.first_run + GROUP % ROW_GROUPS
            tokens = first_token_of(run, SPEC) + gl.arange(0, GROUP_ROWS, ROW_LAYOUT)
            context = (work, sequence, sizes, run, tokens, scale)
            queries = hold_queries(await_tile(q_ring, q_turn), BLOCK_N, Q_HELD)
            scores = warpgroup_mma_wait(0, deps=[start_scores(queries, await_tile(k_ring, turn))])
            release_tile(k_ring, turn)
            if ALL_HELD:
                release_tile(q_ring, q_turn)
            row_max = gl.full([GROUP_ROWS], LOWEST, gl.float32, ROW_LAYOUT)
            weights, shrink, row_max, row_sum = weigh(scores, row_max, row_max * 0, 0, context, terms, True, SPEC)
            total = gl.zeros([GROUP_ROWS, V_WIDTH], gl.float32, product_layout(V_WIDTH))
            state = State(total, pack_pairs(weights, v_ring.buffers.dtype), shrink, row_max, row_sum, turn)

            for tile in range(1, work.edge_tiles):
                state = attend_tile(state, queries, tile, rings, context, terms, True, FIRST_CHANNEL, SPEC)
            for tile in range(gl.maximum(work.edge_tiles, 1), work.tiles):
                state = attend_tile(state, queries, tile, rings, context, terms, False, FIRST_CHANNEL, SPEC)
            if not ALL_HELD:
                release_tile(q_ring, q_turn)

            last_weights = as_operand(state.weights, total, v_ring.buffers.dtype)
            values = await_values(v_ring, state.turn, FIRST_CHANNEL)
            total = warpgroup_mma(last_weights, values, rescale(state.total, state.shrink))
            release_tile(v_ring, state.turn)
            store_results(
                outputs, total, state.row_max, state.row_sum, work, sequence, sizes, run, FIRST_CHANNEL, V_DIM, SPEC
            )
            turn = state.turn + 1
            q_turn += ROW_GROUPS
        lap += 1
        index = next_work(tickets, lap, SPEC)


@gluon.jit(do_not_specialize=Sizes._fields)
def sm90_attention(
    q: Strided,
    k: Strided,
    v: Strided,
    claimed: gl.tensor,
    outputs: Outputs,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: gl.tensor,
    q_len: gl.tensor,
    seqlen: gl.tensor,
    appended: gl.tensor,
    window_left: gl.tensor,
    window_right: gl.tensor,
    table_stride: gl.tensor,
    kv_heads: gl.tensor,
    first_head: gl.tensor,
    sections: gl.tensor,
    row_tiles: gl.tensor,
    section_heads: gl.tensor,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
    Q_STAGES: gl.constexpr,
    Q_HELD: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Packs of query heads are numbered through the whole batch. A launch takes its sections from `first_head` on.

    `claimed` counts the work tiles that have been taken, for each split. It is None unless programs claim them.
    """
    ROW_GROUPS: gl.constexpr = BLOCK_M // GROUP_ROWS
    GROUPS: gl.constexpr = max(ROW_GROUPS, 2)
    K_DIM: gl.constexpr = K.dim
    V_DIM: gl.constexpr = V.dim
    dtype: gl.constexpr = q.data.dtype.element_ty
    rings = (
        make_ring(dtype, Q_STAGES * ROW_GROUPS, GROUP_ROWS, K.width, GROUPS // ROW_GROUPS),
        make_ring(dtype, STAGES, BLOCK_N, K.width, GROUPS),
        make_ring(dtype, STAGES, BLOCK_N, V.width, GROUPS),
        make_tickets(GROUPS + LOADERS),
    )
    sizes = Sizes(
        q_len, seqlen, appended, window_left, window_right, table_stride, kv_heads, first_head, sections, row_tiles,
        section_heads,
    )  # fmt: skip
    scale = softmax_scale * LOG2_E
    await_earlier_kernels(SPEC.dependent_launch)
    admit_next_kernel(SPEC.dependent_launch)
    # Constants turn into run-time values in a tuple that is given a name, so the partitions are written out.
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (consume, (rings, outputs, lengths, terms, sizes, scale, 0, BLOCK_M, V_DIM, Q_HELD, SPEC)),
                (consume, (rings, outputs, lengths, terms, sizes, scale, 1, BLOCK_M, V_DIM, Q_HELD, SPEC)),
                (produce, (q, rings[0], rings[3], lengths, sizes, True, K_DIM, BLOCK_M, BLOCK_N, SPEC)),
                (produce, (k, rings[1], rings[3], lengths, sizes, False, K_DIM, BLOCK_M, BLOCK_N, SPEC)),
                (produce, (v, rings[2], rings[3], lengths, sizes, False, V_DIM, BLOCK_M, BLOCK_N, SPEC)),
                (claim_work, (claimed, rings[3], lengths, sizes, BLOCK_M, SPEC)),
            ],
            [4, 1, 1, 1, 1],
            [240, 24, 24, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (rings, outputs, lengths, terms, sizes, scale, 0, BLOCK_M, V_DIM, Q_HELD, SPEC)),
                (consume, (rings, outputs, lengths, terms, sizes, scale, 1, BLOCK_M, V_DIM, Q_HELD, SPEC)),
                (consume, (rings, outputs, lengths, terms, sizes, scale, 2, BLOCK_M, V_DIM, Q_HELD, SPEC)),
                (produce, (q, rings[0], rings[3], lengths, sizes, True, K_DIM, BLOCK_M, BLOCK_N, SPEC)),
                (produce, (k, rings[1], rings[3], lengths, sizes, False, K_DIM, BLOCK_M, BLOCK_N, SPEC)),
                (produce, (v, rings[2], rings[3], lengths, sizes, False, V_DIM, BLOCK_M, BLOCK_N, SPEC)),
                (claim_work, (claimed, rings[3], lengths, sizes, BLOCK_M, SPEC)),
            ],
            [4, 4, 1, 1, 1, 1],
            [160, 160, 32, 32, 32, 32],
        )
