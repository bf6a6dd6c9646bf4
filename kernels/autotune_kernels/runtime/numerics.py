"""Arithmetic that must mean the same on a GPU and in Triton's interpreter."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)
# Adding this leaves a small number's nearest integer in the low bits, which is cheaper than a conversion.
ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 to the nearest value of `dtype`. For int8, x must lie within ±127."""
    if dtype == tl.int8:
        x = (x + ROUNDING_BIAS).to(tl.int32, bitcast=True)
    elif INTERPRETED and dtype == tl.bfloat16:  # the interpreter would truncate
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """a @ b + addend, in fp32. The addend may be None."""
    if a.dtype == tl.int8:
        product = tl.dot(a, b, out_dtype=tl.int32).to(tl.float32)
        if addend is not None:
            product += addend
    elif INTERPRETED:  # its bf16 dot multiplies the bit patterns
        product = tl.dot(a.to(tl.float32), b.to(tl.float32), addend)
    else:
        product = tl.dot(a, b, addend)
    return product


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The cap keeps the exponential finite; tanh(20) is 1 in fp32.
    return 1 - 2 / (tl.exp2(tl.minimum(x, 20) * (2 * LOG2_E)) + 1)


@triton.jit
def rows_to_fp16(tiles: tl.tuple) -> tuple[tl.tuple, tl.tensor]:
    """Brings bf16 rows, in one tile or several, into fp16's range. Returns them over a power of two each, and those."""
    largest = tl.max(tl.abs(tiles[0].to(tl.float32)), 1)
    for index in tl.static_range(1, len(tiles)):
        largest = tl.maximum(largest, tl.max(tl.abs(tiles[index].to(tl.float32)), 1))
    powers = (tl.maximum(largest, 1e-30).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return [(tile.to(tl.float32) * (1 / powers)[:, None]).to(tl.float16) for tile in tiles], powers
