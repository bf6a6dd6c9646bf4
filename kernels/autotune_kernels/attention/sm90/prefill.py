"""Prefill for Hopper: a warp each loads Q, K and V by TMA, and two to four warpgroups run the `mainloop`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.attention.common.addressing import admit_next_kernel, await_earlier_kernels
from autotune_kernels.attention.common.arguments import Lengths, Outputs, ScoreTerms, Sequence, Sizes, Strided
from autotune_kernels.attention.common.epilogue import normalize, store_partial, store_rows
from autotune_kernels.attention.schedule.persistent import (
    RunTile,
    claim_work,
    first_key_of,
    first_token_of,
    head_of,
    locate_work,
    make_tickets,
    next_work,
    work_count,
)
from autotune_kernels.attention.schedule.split_kv import place_of
from autotune_kernels.attention.sm90.consumers import consumer, start_turns
from autotune_kernels.attention.sm90.mainloop import (
    Rows,
    add_last_values,
    attend_first_tile,
    attend_tile,
    declare_vote,
    store_layout,
)
from autotune_kernels.attention.sm90.rings import GROUP_ROWS, make_ring, product_layout
from autotune_kernels.attention.sm90.tma_producer import produce
from autotune_kernels.runtime.numerics import LOG2_E

LOADERS = gl.constexpr(3)


@gluon.constexpr_function
def roles(consumers: int, runs: int) -> gl.tuple:
    """Of the partitions. Consumers come first."""
    groups = [consumer(index, consumers, runs, True) for index in range(consumers)]
    return gl.tuple([gl.constexpr(role) for role in (*groups, "q", "k", "v", "claims")])


@gluon.constexpr_function
def for_workers(consumers: int, of_a_consumer: int, of_the_others: int) -> list[int]:
    """Workers are all partitions but the first."""
    return [of_a_consumer] * (consumers - 1) + [of_the_others] * 4


@gluon.jit
def store_results(
    outputs: Outputs,
    total: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    work: RunTile,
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
        places = place_of(sequence, sizes, tokens, head, SPEC)
        channels = FIRST_CHANNEL + gl.arange(0, WIDTH, gl.SliceLayout(0, total.type.layout))
        store_partial(outputs, total, row_max, row_sum, places, tokens < end, channels, DIM)
    else:
        channels = gl.arange(0, WIDTH, gl.SliceLayout(0, total.type.layout))
        values = normalize(outputs, total, row_max, row_sum, sequence.q_batch, tokens, head, tokens < end, channels)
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
    k_ring, tickets = rings[1], rings[3]
    BLOCK_N: gl.constexpr = k_ring.buffers.shape[3]
    ROW_GROUPS: gl.constexpr = BLOCK_M // GROUP_ROWS
    FIRST_CHANNEL: gl.constexpr = GROUP.first_channel
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, product_layout(BLOCK_N))
    start_turns(GROUP)
    turn, lap = 0, 0
    q_turn = turn + GROUP.run
    index = next_work(tickets, lap, SPEC)
    while index < work_count(sizes):
        work, sequence = locate_work(index, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
        if work.first_token < sequence.q_len:
            run = work.first_run + GROUP.run
            tokens = first_token_of(run, SPEC) + gl.arange(0, GROUP_ROWS, ROW_LAYOUT)
            heads = gl.full_like(tokens, 0) + head_of(work, run, SPEC)
            rows = Rows(sequence, sizes, tokens, heads, gl.full([GROUP_ROWS], scale, gl.float32, ROW_LAYOUT))
            first_key = first_key_of(work, 0, BLOCK_N)
            state, queries = attend_first_tile(turn, q_turn, first_key, rings, rows, terms, Q_HELD, SPEC)
            for tile in range(1, work.edge_tiles):
                first_key = first_key_of(work, tile, BLOCK_N)
                state = attend_tile(state, queries, first_key, rings, rows, terms, True, GROUP, SPEC)
            for tile in range(gl.maximum(work.edge_tiles, 1), work.tiles):
                first_key = first_key_of(work, tile, BLOCK_N)
                state = attend_tile(state, queries, first_key, rings, rows, terms, False, GROUP, SPEC)
            totals, row_sum = add_last_values(state, q_turn, rings, Q_HELD, FIRST_CHANNEL)
            for part in gl.static_range(len(totals)):
                store_results(
                    outputs, totals[part], state.row_max, row_sum, work, sequence, sizes, run,
                    FIRST_CHANNEL + part * totals[0].shape[1], V_DIM, SPEC,
                )  # fmt: skip
            turn = state.turn + 1
            q_turn += ROW_GROUPS
        lap += 1
        index = next_work(tickets, lap, SPEC)


@gluon.jit
def play(
    ROLE: gl.constexpr,
    rings: gl.tuple,
    q: Strided,
    k: Strided,
    v: Strided,
    claimed: gl.tensor,
    outputs: Outputs,
    lengths: Lengths,
    terms: ScoreTerms,
    sizes: Sizes,
    scale: gl.tensor,
    BLOCK_M: gl.constexpr,
    Q_HELD: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    q_ring, k_ring, v_ring, tickets = rings
    BLOCK_N: gl.constexpr = k_ring.buffers.shape[3]
    if ROLE == "q":
        produce(q, q_ring, tickets, lengths, sizes, True, K.dim, BLOCK_M, BLOCK_N, SPEC)
    elif ROLE == "k":
        produce(k, k_ring, tickets, lengths, sizes, False, K.dim, BLOCK_M, BLOCK_N, SPEC)
    elif ROLE == "v":
        produce(v, v_ring, tickets, lengths, sizes, False, V.dim, BLOCK_M, BLOCK_N, SPEC)
    elif ROLE == "claims":
        claim_work(claimed, tickets, lengths, sizes, BLOCK_M, SPEC)
    else:
        consume(rings, outputs, lengths, terms, sizes, scale, ROLE, BLOCK_M, V.dim, Q_HELD, SPEC)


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
    GROUPS: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    PRODUCER_REGISTERS: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Packs of query heads are numbered through the whole batch. A launch takes its sections from `first_head` on.

    `claimed` counts the work tiles that have been taken, for each split. It is None unless programs claim them.
    """
    ROW_GROUPS: gl.constexpr = BLOCK_M // GROUP_ROWS
    dtype: gl.constexpr = q.data.dtype.element_ty
    rings = (
        make_ring(dtype, Q_STAGES * ROW_GROUPS, GROUP_ROWS, K.width, GROUPS // ROW_GROUPS, 1, K.tail_width),
        make_ring(dtype, STAGES, BLOCK_N, K.width, GROUPS, 1, K.tail_width),
        make_ring(dtype, STAGES, BLOCK_N, V.width, GROUPS, 1, V.tail_width),
        make_tickets(GROUPS + LOADERS if SPEC.claims_tiles else 0),
    )
    sizes = Sizes(
        q_len, seqlen, appended, window_left, window_right, table_stride, kv_heads, first_head, sections, row_tiles,
        section_heads,
    )  # fmt: skip
    scale = softmax_scale * LOG2_E
    declare_vote()
    await_earlier_kernels(SPEC.dependent_launch)
    admit_next_kernel(SPEC.dependent_launch)
    # Constants turn into run-time values in a tuple that is given a name or added to, so one function takes every role.
    gl.warp_specialize(
        [
            (play, (ROLE, rings, q, k, v, claimed, outputs, lengths, terms, sizes, scale, BLOCK_M, Q_HELD, K, V, SPEC))
            for ROLE in roles(GROUPS, ROW_GROUPS).value
        ],
        for_workers(GROUPS, 4, 1),
        for_workers(GROUPS, CONSUMER_REGISTERS, PRODUCER_REGISTERS),
    )
