"""The loop of a consumer warpgroup on Hopper, which takes 64 query rows through tiles of 16-bit keys and values.

It starts this tile's Q·K and the previous tile's P·V together. Where warpgroups take turns at the tensor cores, it then
does its softmax during the others' turns, and otherwise while its own P·V still runs.

Finding a maximum is a third of a softmax. So a tile is weighed by the maximum so far, and a warp finds a new one, and
weighs the tile again, only if its weights grow too large for fp16.

Where a row's sums are too many for one warpgroup's registers, two take the same 64 rows and half of V's channels each.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from autotune_kernels.attention.common.arguments import ScoreTerms
from autotune_kernels.attention.common.masking import apply_score_terms, hide_unseen, visible_keys
from autotune_kernels.attention.sm90.consumers import GROUP_CHANNELS, await_tensor_cores, pass_tensor_cores
from autotune_kernels.attention.sm90.rings import GROUP_ROWS, Ring, await_runs, product_layout, release_tile, runs_of
from autotune_kernels.runtime.numerics import LOWEST

CAST_VOTE = gl.constexpr("max.f32 $0, $2, $3; setp.gt.f32 too_large, $0, 8192.0; mov.b32 $1, 0;")
READ_VOTE = gl.constexpr("vote.sync.any.pred too_large, too_large, -1; selp.b32 $0, 1, 0, too_large;")
# Two rows in each thread, as in a matmul's result.
SUMS_LAYOUT = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)


class Rows(NamedTuple):
    """A warpgroup's. The last three have an entry for each row."""

    sequence: Any
    sizes: Any
    tokens: Any
    heads: Any
    scale: Any


class State(NamedTuple):
    totals: Any
    """For each run of V's channels."""
    weights: Any
    """Those of the tile whose V has yet to be multiplied."""
    row_max: Any
    """At most the largest score so far."""
    row_sum: Any
    turn: Any
    """How many tiles this warpgroup has finished, in all its work tiles."""


@gluon.constexpr_function
def store_layout(columns: int) -> gl.BlockedLayout:
    lanes = min(columns // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def declare_vote() -> None:
    """Once in a kernel, before its warps part."""
    gl.inline_asm_elementwise(".reg .pred too_large; mov.b32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def any_is_too_large(sums: gl.tensor) -> gl.tensor:
    """In this warp. Gluon has no vote: one statement leaves it in a named register, where another finds a scalar."""
    gl.inline_asm_elementwise(CAST_VOTE, "=r,=r,r,r", [sums], gl.float32, is_pure=False, pack=2)
    return gl.inline_asm_elementwise(READ_VOTE, "=r", [], gl.int32, is_pure=False, pack=1) != 0


@gluon.jit
def sum_in_each_thread(weights: gl.tensor) -> gl.tensor:
    """[rows, 4]: the four threads of a row add theirs up only after the last tile."""
    COLUMNS: gl.constexpr = weights.shape[1]
    by_thread = weights.reshape(GROUP_ROWS, COLUMNS // 8, 4, 2).permute(0, 2, 1, 3).reshape(GROUP_ROWS, 4, COLUMNS // 4)
    return gl.convert_layout(gl.sum(by_thread, 2), SUMS_LAYOUT, True)


@gluon.jit
def finish_scores(
    scores: gl.tensor, first_key: gl.tensor, rows: Rows, terms: ScoreTerms, ON_EDGE: gl.constexpr, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Applies the score terms and the mask. Also returns the scale that is left to apply."""
    sequence, sizes, tokens, heads, scale = rows
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    if terms.scale_first:
        scores = apply_score_terms(scores * scale[:, None], terms, sequence, tokens, heads, first_key + columns)
        scale = gl.full_like(scale, 1.0)
    if ON_EDGE:
        row_begin, row_end = visible_keys(sequence, tokens, sizes.window_left, sizes.window_right, SPEC)
        scores = hide_unseen(scores, columns, row_begin - first_key, row_end - first_key, SPEC)
    return scores, scale


@gluon.jit
def weigh(scores: gl.tensor, scale: gl.tensor, row_max: gl.tensor) -> gl.tensor:
    return gl.exp2(scores * scale[:, None] - row_max[:, None])


@gluon.jit
def shrunk(sums: gl.tensor, shrink: gl.tensor) -> gl.tensor:
    return sums * gl.convert_layout(shrink, gl.SliceLayout(1, sums.type.layout), True)[:, None]


@gluon.jit
def rescaled(totals: gl.tuple, row_sum: gl.tensor, exponent: gl.tensor) -> tuple[gl.tuple, gl.tensor]:
    factor = gl.exp2(exponent)
    return [shrunk(total, factor) for total in totals], shrunk(row_sum, factor)


@gluon.jit
def pack_pairs(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """fp32 weights as `dtype`, two to a word. A loop that carried them singly would repack them on every lap."""
    low, high = gl.split(weights.reshape(weights.shape[0], weights.shape[1] // 2, 2))
    CONVERT: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(CONVERT, "=r,r,r", [low, high], gl.uint32, is_pure=True, pack=1)


@gluon.jit
def as_operands(pairs: gl.tensor, totals: gl.tuple, dtype: gl.constexpr) -> gl.tuple:
    """The same registers, for the matmul of each run."""
    twice = gl.join(pairs, pairs).reshape(pairs.shape[0], 2 * pairs.shape[1])
    twice = gl.convert_layout(twice, gl.DotOperandLayout(0, totals[0].type.layout, 2), True)
    halves = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [twice], gl.int16, is_pure=True, pack=2)
    weights = halves.to(dtype, bitcast=True)
    return [gl.convert_layout(weights, gl.DotOperandLayout(0, total.type.layout, 2), True) for total in totals]


@gluon.jit
def hold_queries(tiles: gl.tuple, BLOCK_N: gl.constexpr, HELD: gl.constexpr) -> gl.tuple:
    """Q in runs of channels. The first HELD go to registers, which spares the bandwidth of shared memory."""
    tile = tiles[0]
    WIDTH: gl.constexpr = tile.shape[1]
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, product_layout(BLOCK_N), 2)
    if HELD == 0:
        runs: gl.tuple = (tile,)
    elif HELD >= WIDTH:
        runs = (tile.load(LAYOUT),)
    else:
        runs = (tile.slice(0, HELD, dim=1).load(LAYOUT),)
        for start in gl.static_range(HELD, WIDTH, HELD):
            runs += (tile.slice(start, HELD, dim=1),)
    if len(tiles) > 1:
        runs += (tiles[1].load(LAYOUT) if HELD > WIDTH else tiles[1],)
    return runs


@gluon.jit
def holds_all(q_ring: Ring, HELD: gl.constexpr) -> gl.constexpr:
    return HELD == q_ring.buffers.shape[4] + (0 if len(q_ring.tails) == 0 else q_ring.tails[0].shape[4])


@gluon.jit
def start_scores(queries: gl.tuple, keys: gl.tuple) -> gl.tensor:
    BLOCK_N: gl.constexpr = keys[0].shape[0]
    RUNS: gl.constexpr = len(queries) - len(keys) + 1
    RUN: gl.constexpr = keys[0].shape[1] // RUNS
    scores = gl.zeros([GROUP_ROWS, BLOCK_N], gl.float32, product_layout(BLOCK_N))
    for run in gl.static_range(len(queries)):
        channels = keys[1] if run == RUNS else keys[0] if RUNS == 1 else keys[0].slice(run * RUN, RUN, dim=1)
        scores = warpgroup_mma(queries[run], channels.permute((1, 0)), scores, use_acc=run > 0, is_async=True)
    return scores


@gluon.jit
def start_values(
    weights: gl.tuple, totals: gl.tuple, ring: Ring, turn: gl.tensor, FIRST_CHANNEL: gl.constexpr
) -> gl.tuple:
    """`weights` are as each run's matmul takes them."""
    values = await_runs(ring, turn)
    if values[0].shape[1] > GROUP_CHANNELS:
        values = (values[0].slice(FIRST_CHANNEL, GROUP_CHANNELS, dim=1),)
    pending: gl.tuple = ()
    for run in gl.static_range(len(values)):
        pending += (warpgroup_mma(weights[run], values[run], totals[run], is_async=True),)
    return pending


@gluon.jit
def finish_values(pending: gl.tuple, others: gl.tuple) -> tuple[gl.tuple, gl.tensor]:
    """Waits for all matmuls. The registers of `others` are in use until then; the last of those is returned too."""
    finished = warpgroup_mma_wait(0, deps=pending + others)
    return (finished[0],) if len(pending) == 1 else (finished[0], finished[1]), finished[len(finished) - 1]


@gluon.jit
def attend_tile(
    state: State,
    queries: gl.tuple,
    first_key: gl.tensor,
    rings: gl.tuple,
    rows: Rows,
    terms: ScoreTerms,
    ON_EDGE: gl.constexpr,
    GROUP: gl.constexpr,
    SPEC: gl.constexpr,
) -> State:
    totals, weights, row_max, row_sum, turn = state
    k_ring, v_ring = rings[1], rings[2]
    DTYPE: gl.constexpr = v_ring.buffers.dtype
    weights = as_operands(weights, totals, DTYPE)
    keys = await_runs(k_ring, turn + 1)
    if GROUP.takes_turns:
        await_tensor_cores(GROUP)
    pending_scores = start_scores(queries, keys)
    pending = start_values(weights, totals, v_ring, turn, GROUP.first_channel)
    if GROUP.takes_turns:
        pass_tensor_cores(GROUP)
        totals, scores = finish_values(pending, weights + (pending_scores,))  # noqa: RUF005 (Triton has no unpacking)
    else:
        scores = warpgroup_mma_wait(len(pending), deps=[pending_scores])
    release_tile(k_ring, turn + 1)
    if GROUP.takes_turns:
        release_tile(v_ring, turn)
    scores, scale = finish_scores(scores, first_key, rows, terms, ON_EDGE, SPEC)

    new_weights = weigh(scores, scale, row_max)
    pairs, sums = pack_pairs(new_weights, DTYPE), sum_in_each_thread(new_weights)
    is_too_large, new_max = any_is_too_large(sums), row_max
    if is_too_large:
        new_max = gl.maximum(row_max, gl.max(scores, 1) * scale)
        new_weights = weigh(scores, scale, new_max)
        pairs, sums = pack_pairs(new_weights, DTYPE), sum_in_each_thread(new_weights)
        if GROUP.takes_turns:
            totals, row_sum = rescaled(totals, row_sum, row_max - new_max)
            row_max = new_max
    if not GROUP.takes_turns:
        totals, _ = finish_values(pending, weights)
        release_tile(v_ring, turn)
        # Without this copy, ptxas 12.8 writes the new weights over those that P·V reads, and runs each matmul alone.
        pairs = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [pairs], gl.uint32, is_pure=False, pack=1)
        if is_too_large:
            totals, row_sum = rescaled(totals, row_sum, row_max - new_max)
        row_max = new_max
    return State(totals, pairs, row_max, row_sum + sums, turn + 1)


@gluon.jit
def no_sums(WIDTH: gl.constexpr) -> gl.tensor:
    return gl.zeros([GROUP_ROWS, WIDTH], gl.float32, product_layout(WIDTH))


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
    queries = hold_queries(await_runs(q_ring, q_turn), k_ring.buffers.shape[3], Q_HELD)
    scores = warpgroup_mma_wait(0, deps=[start_scores(queries, await_runs(k_ring, turn))])
    release_tile(k_ring, turn)
    if holds_all(q_ring, Q_HELD):
        release_tile(q_ring, q_turn)
    scores, scale = finish_scores(scores, first_key, rows, terms, True, SPEC)
    row_max = gl.maximum(gl.max(scores, 1) * scale, LOWEST)
    weights = weigh(scores, scale, row_max)
    row_sum = sum_in_each_thread(weights) + rows.sequence.first_sum
    totals = [no_sums(min(buffers.shape[4], GROUP_CHANNELS)) for buffers in runs_of(v_ring)]
    return State(totals, pack_pairs(weights, v_ring.buffers.dtype), row_max, row_sum, turn), queries


@gluon.jit
def add_last_values(
    state: State, q_turn: gl.tensor, rings: gl.tuple, Q_HELD: gl.constexpr, FIRST_CHANNEL: gl.constexpr
) -> tuple[gl.tuple, gl.tensor]:
    q_ring, v_ring = rings[0], rings[2]
    if not holds_all(q_ring, Q_HELD):
        release_tile(q_ring, q_turn)
    weights = as_operands(state.weights, state.totals, v_ring.buffers.dtype)
    totals, _ = finish_values(start_values(weights, state.totals, v_ring, state.turn, FIRST_CHANNEL), weights)
    release_tile(v_ring, state.turn)
    return totals, gl.convert_layout(gl.sum(state.row_sum, 1), state.row_max.type.layout, True)
