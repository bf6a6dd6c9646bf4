"""Quantizes fp32 tiles of [blocks, 32], operation for operation as `codec.py` does, so that the bytes are equal.

That also needs `enable_fp_fusion=False` at launch, and `div_rn`: Triton's `/` is approximate.
"""

import triton
import triton.language as tl

from autotune_kernels.quant import codec, formats

BLOCK_SIZE = tl.constexpr(formats.BLOCK_SIZE)
Q8_ZERO_CODE = tl.constexpr(formats.Q8_ZERO_CODE)
TABLE = tl.constexpr(formats.IQ4_NL_VALUES)
TABLE_MIDPOINTS = tl.constexpr(codec.IQ4_NL_MIDPOINTS)
MAGNITUDE_BITS = tl.constexpr(0x7FFFFFFF)


@triton.jit
def encode_q8(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scales = tl.div_rn(tl.abs(_signed_peak(x)), 127.0)
    scaled = x * _reciprocal(scales)[:, None]
    whole = scaled.to(tl.int32)
    rounded = whole + (2 * (scaled - whole)).to(tl.int32)  # halves go away from zero
    return rounded + Q8_ZERO_CODE, scales


@triton.jit
def encode_symmetric(x: tl.tensor, bits: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    zero_code: tl.constexpr = 2 ** (bits - 1)
    scales = _signed_peak(x) * (-1.0 / zero_code)
    return _truncate(x * _reciprocal(scales)[:, None] + (zero_code + 0.5), bits), scales


@triton.jit
def encode_affine(x: tl.tensor, bits: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    lowest = tl.min(x, 1)
    scales = tl.div_rn(tl.max(x, 1) - lowest, 2.0**bits - 1)
    scales += 0 * _signed_peak(x)  # min and max pass over a NaN, which must not turn into a number
    return _truncate((x - lowest[:, None]) * _reciprocal(scales)[:, None] + 0.5, bits), scales, lowest


@triton.jit
def encode_table(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first_scales = tl.div_rn(_signed_peak(x), 1.0 * TABLE[0])
    scaled = x * _reciprocal(first_scales)[:, None]
    codes = tl.zeros(x.shape, tl.int32)
    levels = tl.full(x.shape, TABLE[0], tl.float32)
    for code in tl.static_range(1, 16):
        reaches = scaled >= TABLE_MIDPOINTS[code - 1]
        codes = tl.where(reaches, code, codes)
        levels = tl.where(reaches, 1.0 * TABLE[code], levels)
    weighted_levels = x * x * levels
    along, norm = _pairwise_sum(weighted_levels * x), _pairwise_sum(weighted_levels * levels)
    return codes, tl.where(norm > 0, tl.div_rn(along, tl.where(norm > 0, norm, 1.0)), first_scales)


@triton.jit
def encode_fp8(x: tl.tensor, mantissa_bits: tl.constexpr, largest: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even and saturates. In integers, because cards before sm89 have no such conversion."""
    bias: tl.constexpr = 2 ** (6 - mantissa_bits) - 1
    dropped: tl.constexpr = 23 - mantissa_bits
    magnitude = tl.minimum(tl.abs(x), largest)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + (2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped) - ((127 - bias) << mantissa_bits)
    # Added to a number whose last place is the subnormals' spacing, a subnormal is rounded into the low bits.
    subnormal = (magnitude + 2.0 ** (dropped + 1 - bias)).to(tl.int32, bitcast=True) & 0xFF
    codes = tl.where(x != x, 0x7F, tl.where(magnitude < 2.0 ** (1 - bias), subnormal, normal))
    return codes | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)


@triton.jit
def pack_bits(fields: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Packs each row's neighbouring fields into bytes, lowest bits first."""
    per_byte: tl.constexpr = 8 // bits
    grouped = tl.reshape(fields, (fields.shape[0], BLOCK_SIZE // per_byte, per_byte))
    return tl.sum(grouped << (tl.arange(0, per_byte) * bits)[None, None, :], 2)


@triton.jit
def _signed_peak(x: tl.tensor) -> tl.tensor:
    """The first value of largest magnitude. Comparing bits keeps a NaN, and the sign of a zero."""
    bits = x.to(tl.int32, bitcast=True)
    peak = tl.max(bits & MAGNITUDE_BITS, 1)
    place_and_sign = 2 * tl.arange(0, BLOCK_SIZE)[None, :] + (bits < 0).to(tl.int32)
    first = tl.min(tl.where((bits & MAGNITUDE_BITS) == peak[:, None], place_and_sign, 2 * BLOCK_SIZE), 1)
    return (peak | (first << 31)).to(tl.float32, bitcast=True)


@triton.jit
def _reciprocal(scales: tl.tensor) -> tl.tensor:
    return tl.where(scales == 0, 0.0, tl.div_rn(1.0, tl.where(scales == 0, 1.0, scales)))


@triton.jit
def _truncate(x: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    return tl.minimum(x, 2.0**bits - 1).to(tl.int32)


@triton.jit
def _pairwise_sum(x: tl.tensor) -> tl.tensor:
    """Sums each row in a fixed order; that of `tl.sum` depends on the layout."""
    for halvings in tl.static_range(1, 6):
        x = tl.sum(tl.reshape(x, (x.shape[0], BLOCK_SIZE >> halvings, 2)), 2)
    return tl.reshape(x, (x.shape[0],))
