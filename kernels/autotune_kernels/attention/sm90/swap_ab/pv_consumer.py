"""The warpgroups of `sm90_swap_ab_attention` that sum weighted values, each for its own 128 channels."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from autotune_kernels.attention.common.arguments import Cache, Outputs, WorkTile
from autotune_kernels.attention.common.gluon_tiles import sums_of
from autotune_kernels.attention.common.kv_loading import tensor_scale
from autotune_kernels.attention.decode.kv_copy import (
    SCALES,
    dequantize,
    next_stage,
    parts_of,
    read_tile,
    some_channels,
    tile_at,
)
from autotune_kernels.attention.schedule.split_kv import store_tile
from autotune_kernels.attention.sm90.rings import Ring, await_tile, place_in, product_layout, release_tile
from autotune_kernels.attention.sm90.swap_ab.handover import GROUP_CHANNELS, ONE_EACH, Handover, side_by_side

STEP = gl.constexpr(16)
"""Keys that are dequantized together. The sums leave registers for no more."""
STORED_ROWS = gl.constexpr(16)
STORE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
# Of [64 keys, 4 blocks]. In shared memory the four keys that `step_layout` gives a thread are neighbours.
BY_WARP = gl.constexpr(gl.BlockedLayout([2, 1], [32, 1], [1, 4], [0, 1]))
BY_THREAD = gl.constexpr(gl.SharedLinearLayout([[1, 0], [8, 0], [2, 0], [4, 0], [16, 0], [32, 0], [0, 1], [0, 2]]))


@gluon.constexpr_function
def step_layout(planes: int) -> gl.DistributedLinearLayout:
    """[keys, words] of codes as the left operand has them when transposed, with one block for each warp."""
    block = 32 // planes
    registers = [[1, 0], [0, 8], [8, 0]] if block > 8 else [[1, 0], [8, 0]]
    lanes = [[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, block], [0, 2 * block]], [], [STEP.value, 4 * block])


@gluon.jit
def cut_columns(tile: gl.tensor, PIECES: gl.constexpr) -> gl.tuple:
    if PIECES == 1:
        pieces: gl.tuple = (tile,)
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        pieces = cut_columns(left, PIECES // 2) + cut_columns(right, PIECES // 2)
    return pieces


@gluon.jit
def regroup_scales(parts: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """Copies a tile's scales and minimums so that a thread reads a step's at once, not one by one between matmuls."""
    PARTS: gl.constexpr = parts_of(V)
    regrouped: gl.tuple = ()
    for part in gl.static_range(len(PARTS)):
        if PARTS[part] == SCALES:
            regrouped += (gl.allocate_shared_memory(gl.int16, parts[part].shape, BY_THREAD, parts[part].load(BY_WARP)),)
        else:
            regrouped += (parts[part],)
    return regrouped


@gluon.jit
def read_step(values: gl.tuple, FIRST_KEY: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return read_tile([part.slice(FIRST_KEY, STEP) for part in values], step_layout(V.planes))


@gluon.jit
def as_operands(held: gl.tuple, LAYOUT: gl.constexpr, V: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The even and the odd channels, each [64, keys]. `in_channel_order` undoes their order."""
    planes = dequantize(held, V)
    if V.planes == 4:
        planes = (side_by_side(planes[0], planes[2], 8), side_by_side(planes[1], planes[3], 8))
    return gl.convert_layout(planes[0].T, LAYOUT, True), gl.convert_layout(planes[1].T, LAYOUT, True)


@gluon.jit
def in_channel_order(even: gl.tensor, odd: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """[rows, channels]."""
    ROWS: gl.constexpr = even.shape[1]
    total = gl.join(even.T, odd.T)
    if V.planes == 4:
        total = total.reshape(ROWS, 4, 2, 8, 2).permute(0, 1, 3, 2, 4)
    return total.reshape(ROWS, GROUP_CHANNELS)


@gluon.jit
def make_ones() -> gl.shared_memory_descriptor:
    """[STEP, 8], as a right operand."""
    values = gl.full([8, STEP], 1.0, gl.float16, STORE_LAYOUT)
    ones = gl.allocate_shared_memory(gl.float16, values.shape, gl.NVMMASharedLayout(32, 16), values)
    fence_async_shared()
    return ones.permute((1, 0))


@gluon.jit
def one_for_each_thread(sums: gl.tensor) -> gl.tensor:
    """Of the two equal columns that it has."""
    return sums.reshape(sums.shape[0], 4, 2).split()[0]


@gluon.jit
def sum_weights(weights: gl.shared_memory_descriptor, ones: gl.shared_memory_descriptor) -> gl.tensor:
    """Of each row. It runs after `add_tile`, beside whose operands these sums would not fit."""
    KEYS: gl.constexpr = weights.shape[0]
    ROWS: gl.constexpr = weights.shape[1]
    sums = gl.zeros([ROWS, 8], gl.float32, product_layout(8))
    for key in gl.static_range(0, KEYS, STEP):
        sums = warpgroup_mma(weights.slice(key, STEP).permute((1, 0)), ones, sums, use_acc=key > 0, is_async=True)
    return one_for_each_thread(warpgroup_mma_wait(0, deps=[sums]))


@gluon.jit
def add_tile(
    even: gl.tensor,
    odd: gl.tensor,
    first_operands: gl.tuple,
    values: gl.tuple,
    weights: gl.shared_memory_descriptor,
    V: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """While the even channels are multiplied, the odd ones are dequantized, and the other way round."""
    BLOCK_N: gl.constexpr = weights.shape[0]
    even_values, odd_values = first_operands
    OPERAND: gl.constexpr = even_values.type.layout
    even = warpgroup_mma(even_values, weights.slice(0, STEP), even, is_async=True)
    for next_key in gl.static_range(STEP, BLOCK_N, STEP):
        held = read_step(values, next_key, V)
        odd = warpgroup_mma(odd_values, weights.slice(next_key - STEP, STEP), odd, is_async=True)
        warpgroup_mma_wait(1 if len(values) <= 2 else 0, deps=[even_values])  # more parts need more registers
        even_values = as_operands(held, OPERAND, V)[0]
        even = warpgroup_mma(even_values, weights.slice(next_key, STEP), even, is_async=True)
        warpgroup_mma_wait(1, deps=[odd_values])
        odd_values = as_operands(held, OPERAND, V)[1]
    odd = warpgroup_mma(odd_values, weights.slice(BLOCK_N - STEP, STEP), odd, is_async=True)
    even, odd = warpgroup_mma_wait(0, deps=[even, odd])
    return even, odd


@gluon.jit
def consume_values(
    v: Cache,
    buffers: gl.tuple,
    handover: Handover,
    outputs: Outputs,
    work: WorkTile,
    GROUP: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """It also sums the weights of its share of the rows, for which the warpgroup that makes them has no registers."""
    BLOCK_M: gl.constexpr = handover.row_max.shape[0]
    OWN_ROWS: gl.constexpr = BLOCK_M * GROUP_CHANNELS // V.dim
    FIRST_ROW: gl.constexpr = GROUP * OWN_ROWS
    FIRST_CHANNEL: gl.constexpr = GROUP * GROUP_CHANNELS
    PRODUCT: gl.constexpr = product_layout(BLOCK_M)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, PRODUCT, 2)
    even = gl.zeros([GROUP_CHANNELS // 2, BLOCK_M], gl.float32, PRODUCT)
    odd = gl.zeros_like(even)
    row_sum = one_for_each_thread(gl.zeros([OWN_ROWS, 8], gl.float32, product_layout(8))) + work.sequence.first_sum
    ones = make_ones()
    ring = Ring(
        handover.weights.buffers, handover.weights.full if GROUP else handover.head_start, handover.weights.free, ()
    )
    mbarrier.wait(handover.can_sum.index(0), 0)

    stage = 0
    for tile in range(work.tiles):
        values = regroup_scales(some_channels(tile_at(buffers, stage), FIRST_CHANNEL, GROUP_CHANNELS, V), V)
        first_operands = as_operands(read_step(values, 0, V), OPERAND, V)
        weights = await_tile(ring, tile)
        slot, _phase = place_in(ring, tile)
        if gl.max(handover.has_shrunk.index(slot).load(ONE_EACH), 0) != 0:
            shrink = handover.shrink.index(slot)
            each_row = shrink.load(gl.SliceLayout(0, PRODUCT))[None, :]
            even, odd = even * each_row, odd * each_row
            row_sum *= shrink.slice(FIRST_ROW, OWN_ROWS).load(gl.SliceLayout(1, row_sum.type.layout))[:, None]
        even, odd = add_tile(even, odd, first_operands, values, weights, V)
        row_sum += sum_weights(weights.slice(FIRST_ROW, OWN_ROWS, dim=1), ones)
        if GROUP == 0:  # its head start does not say that the next values have landed
            await_tile(handover.weights, tile)
        release_tile(ring, tile)
        stage = next_stage(buffers, stage)

    handover.row_sum.slice(FIRST_ROW, OWN_ROWS).store(gl.max(row_sum, 1))
    mbarrier.arrive(handover.finished.index(0))
    mbarrier.wait(handover.finished.index(0), 0)
    # A few rows at a time, or their addresses would not fit beside the sums. Taken first to last, they make ptxas 12.9
    # run out of registers in the loop.
    evens, odds = cut_columns(even, BLOCK_M // STORED_ROWS), cut_columns(odd, BLOCK_M // STORED_ROWS)
    for piece in gl.static_range(len(evens) - 1, -1, -1):
        total = gl.convert_layout(in_channel_order(evens[piece], odds[piece], V), STORE_LAYOUT) * tensor_scale(v, V)
        maxima = handover.row_max.slice(piece * STORED_ROWS, STORED_ROWS).load(gl.SliceLayout(1, STORE_LAYOUT))
        sums = handover.row_sum.slice(piece * STORED_ROWS, STORED_ROWS).load(gl.SliceLayout(1, STORE_LAYOUT))
        store_tile(outputs, sums_of(total, maxima, sums), work, piece * STORED_ROWS, FIRST_CHANNEL, V.dim, SPEC)
