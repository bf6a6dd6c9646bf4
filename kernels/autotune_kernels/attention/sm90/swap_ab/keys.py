"""Turns K's codes into the left operands of `sm90_swap_ab_attention`.

q8_0 takes a short cut: one fma both removes the zero point and scales. Its addend is rounded, so all of a block's
values slip by the same amount. That is known exactly, and the matmul which adds the offsets takes it out again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.attention.common.arguments import CacheSpec
from autotune_kernels.attention.decode.kv_copy import SCALES, dequantize
from autotune_kernels.attention.sm90.rings import product_layout
from autotune_kernels.attention.sm90.swap_ab.handover import side_by_side
from autotune_kernels.quant.dequantize import FP16_64, as_fp16, byte_in_mantissa

RUN = gl.constexpr(64)
"""Channels of K that are read together. They are dequantized and multiplied half at a time."""
SLIP_TERMS = gl.constexpr(8)
"""Of the 16 terms that the offsets' matmul sums, the first are for the blocks' slips."""
ZERO_POINT = gl.constexpr(64 + 128 / 16)
"""In the mantissa of 64, a code counts a sixteenth. In that of 1024, the addend could pass fp16's range."""


@gluon.constexpr_function
def slips(cache: CacheSpec) -> bool:
    return cache.format == "q8_0"


@gluon.constexpr_function
def operand_scale(cache: CacheSpec) -> float:
    """What the operands are still to be multiplied by."""
    return 16.0 if cache.format == "q8_0" else 1.0


@gluon.jit
def half_of_run(held: gl.tuple, HALF: gl.constexpr, LAYOUT: gl.constexpr, K: gl.constexpr) -> gl.tensor:
    if slips(K):
        scales = as_fp16(held[1])
        half = gl.fma(byte_in_mantissa(held[0], HALF, FP16_64), scales, scales * -ZERO_POINT)
    else:
        planes = dequantize(held, K)
        half = planes[HALF] if K.planes == 2 else side_by_side(planes[2 * HALF], planes[2 * HALF + 1], RUN // 4)
    return gl.convert_layout(half, LAYOUT, True)


@gluon.jit
def offset_factors(keys: gl.tuple, LAYOUT: gl.constexpr, K: gl.constexpr) -> gl.tensor:
    """[keys, 16]: each block's slips added up, then ones. `Queries.offset_terms` is the other operand."""
    KEYS: gl.constexpr = keys[0].shape[0]
    ones = gl.full([KEYS, SLIP_TERMS], 1.0, gl.float16, product_layout(SLIP_TERMS))
    block_slips = ones
    if slips(K):
        # Fewer blocks than terms are repeated, and their repeats meet zeros.
        repeats = ones.reshape(KEYS, SLIP_TERMS * SCALES // K.dim, K.dim // SCALES)
        scales, _ = gl.broadcast(as_fp16(keys[1].load(gl.SliceLayout(1, repeats.type.layout)))[:, None, :], repeats)
        scales = gl.convert_layout(scales.reshape(ones.shape), ones.type.layout, True)
        block_slips = gl.fma(scales, ones * ZERO_POINT, scales * -ZERO_POINT) * SCALES
    return gl.convert_layout(side_by_side(block_slips, ones, SLIP_TERMS), LAYOUT, True)
