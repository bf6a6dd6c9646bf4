"""The warpgroups that take a Hopper program's pieces through the `mainloop`."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from autotune_kernels.attention.common.addressing import locate_rows
from autotune_kernels.attention.common.arguments import Cache, Lengths, Outputs, ScoreTerms, Sums, WorkTile
from autotune_kernels.attention.common.epilogue import normalize, store_partial, store_rows
from autotune_kernels.attention.common.gluon_tiles import rows_of, sums_of
from autotune_kernels.attention.common.kv_loading import tensor_scale
from autotune_kernels.attention.schedule.pieces import WHOLE, BatchSizes, sequence_at, work_of
from autotune_kernels.attention.sm90.mainloop import (
    Rows,
    add_last_values,
    attend_first_tile,
    attend_tile,
    store_layout,
)
from autotune_kernels.attention.sm90.paged.producer import NO_PIECE, take_ticket
from autotune_kernels.attention.sm90.paged.staging import by_plane
from autotune_kernels.attention.sm90.rings import GROUP_ROWS, await_tile, product_layout
from autotune_kernels.runtime.numerics import rows_to_fp16


@gluon.constexpr_function
def rows_layout(dim: int, together: int) -> gl.DistributedLinearLayout:
    """The rows that a thread has of a matmul's result, with so many of their channels side by side."""
    steps = [[0, 1 << bit] for bit in range(dim.bit_length() - 1)]
    own = together.bit_length() - 1
    lanes = [*(*steps[own:], [0, 0])[:2], [1, 0], [2, 0], [4, 0]]
    registers = [*steps[:own], [8, 0], *steps[own + 2 :]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [GROUP_ROWS.value, dim])


@gluon.jit
def match_keys(
    tile: gl.shared_memory_descriptor,
    all_read: gl.shared_memory_descriptor,
    lap: gl.tensor,
    scale: gl.tensor,
    DTYPE: gl.constexpr,
    IS_SHARED: gl.constexpr,
    K: gl.constexpr,
) -> gl.tensor:
    """Turns Q into fp16, in the order of dequantized keys. Returns the rows' new scale."""
    rows = tile.load(rows_layout(K.dim, 8 * K.planes)).to(DTYPE, bitcast=True)
    if DTYPE == gl.bfloat16:
        halves, powers = rows_to_fp16((rows,))
        rows = halves[0]
        scale *= gl.convert_layout(powers, scale.type.layout)
    tl.debug_barrier()
    if IS_SHARED:  # two warpgroups then write the same bytes
        mbarrier.arrive(all_read.index(0))
        mbarrier.wait(all_read.index(0), lap & 1)
    tile.store(by_plane(rows, K.planes))
    fence_async_shared()
    tl.debug_barrier()
    return scale


@gluon.jit
def in_channel_order(total: gl.tensor, PLANES: gl.constexpr) -> gl.tensor:
    """Undoes `by_plane`."""
    DIM: gl.constexpr = total.shape[1]
    ordered = total.reshape(GROUP_ROWS, DIM // (8 * PLANES), PLANES, 8).permute(0, 1, 3, 2).reshape(GROUP_ROWS, DIM)
    return gl.convert_layout(ordered, rows_layout(DIM, 2 * PLANES), True)


@gluon.jit
def store_result(
    outputs: Outputs,
    sums: Sums,
    work: WorkTile,
    place: gl.tensor,
    FIRST_ROW: gl.constexpr,
    FIRST_CHANNEL: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    total, row_max, row_sum, rows, channels = sums
    q_start, q_len = work.sequence.q_start, work.sequence.q_len
    tokens, heads = locate_rows(work.first_row + FIRST_ROW + rows, work.kv_head, SPEC)
    if place == WHOLE:
        values = normalize(outputs, total, row_max, row_sum, 0, q_start + tokens, heads, tokens < q_len, channels)
        # Planes leave a thread enough channels side by side to store them as they lie.
        LAYOUT: gl.constexpr = store_layout(total.shape[1]) if V.planes == 1 else total.type.layout
        out_tokens, out_heads = rows_of(work, FIRST_ROW, GROUP_ROWS, LAYOUT, SPEC)
        out_channels = FIRST_CHANNEL + gl.arange(0, total.shape[1], gl.SliceLayout(0, LAYOUT))
        stored = gl.convert_layout(values, LAYOUT)
        store_rows(outputs.out, stored, 0, q_start + out_tokens, out_heads, out_tokens < q_len, out_channels, V.dim)
    else:
        places = place + FIRST_ROW + rows
        store_partial(outputs, total, row_max, row_sum, places, tokens < q_len, FIRST_CHANNEL + channels, V.dim)


@gluon.jit
def consume(
    rings: gl.tuple,
    v: Cache,
    outputs: Outputs,
    lengths: Lengths,
    terms: ScoreTerms,
    sizes: BatchSizes,
    softmax_scale: gl.tensor,
    GROUP: gl.constexpr,
    BLOCK_M: gl.constexpr,
    Q_HELD: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    q_ring, k_ring, _, tickets, all_read = rings
    BLOCK_N: gl.constexpr = k_ring.buffers.shape[3]
    ROW_GROUPS: gl.constexpr = BLOCK_M // GROUP_ROWS
    FIRST_ROW: gl.constexpr = GROUP.run * GROUP_ROWS
    FIRST_CHANNEL: gl.constexpr = GROUP.first_channel
    SCORES: gl.constexpr = product_layout(BLOCK_N)
    turn, lap = 0, 0
    piece = take_ticket(tickets, lap)
    while tl.condition(piece.batch != NO_PIECE, disable_licm=True):
        work = work_of(piece, sequence_at(piece.batch, lengths, sizes, SPEC), sizes, BLOCK_M, BLOCK_N, SPEC)
        q_turn = lap * ROW_GROUPS + GROUP.run
        tokens, heads = rows_of(work, FIRST_ROW, GROUP_ROWS, SCORES, SPEC)
        scale = gl.full([GROUP_ROWS], softmax_scale, gl.float32, gl.SliceLayout(1, SCORES))
        if K.planes > 1:
            DTYPE: gl.constexpr = outputs.out.data.dtype.element_ty
            scale = match_keys(await_tile(q_ring, q_turn), all_read, lap, scale, DTYPE, ROW_GROUPS == 1, K)
        rows = Rows(work.sequence, sizes, tokens, heads, scale)
        state, queries = attend_first_tile(turn, q_turn, work.begin, rings, rows, terms, Q_HELD, SPEC)
        clear_begin, clear_end = gl.maximum(work.clear_begin, 1), gl.maximum(work.clear_end, 1)
        if SPEC.left_bounded:
            for tile in range(1, clear_begin):
                first_key = work.begin + tile * BLOCK_N
                state = attend_tile(state, queries, first_key, rings, rows, terms, True, GROUP, SPEC)
        for tile in range(clear_begin, clear_end):
            first_key = work.begin + tile * BLOCK_N
            state = attend_tile(state, queries, first_key, rings, rows, terms, False, GROUP, SPEC)
        for tile in range(clear_end, work.tiles):
            first_key = work.begin + tile * BLOCK_N
            state = attend_tile(state, queries, first_key, rings, rows, terms, True, GROUP, SPEC)
        totals, row_sum = add_last_values(state, q_turn, rings, Q_HELD, FIRST_CHANNEL)
        total = totals[0]
        if V.planes > 1:
            total = in_channel_order(total, V.planes) * tensor_scale(v, V)
        sums = sums_of(total, state.row_max, row_sum)
        store_result(outputs, sums, work, piece.place, FIRST_ROW, FIRST_CHANNEL, V, SPEC)
        turn, lap = state.turn + 1, lap + 1
        piece = take_ticket(tickets, lap)
