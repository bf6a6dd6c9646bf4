"""Turns quantized codes into fp16, two at a time and with no conversion instruction.

Codes are read as 16-bit words, the one size that tensor cores can fetch from shared memory either way round. The j-th
codes of all the words make *plane* j. A code put into the mantissa of a suitable fp16 constant is that constant plus
the code, so a plane costs one bitwise instruction and one subtraction for each pair of values.
"""

import triton
import triton.language as tl

from autotune_kernels.quant.formats import IQ4_NL_VALUES
from autotune_kernels.runtime.numerics import INTERPRETED

FP16_1024 = tl.constexpr(0x6400)  # its lowest mantissa bit is worth 1
FP16_HALVING = tl.constexpr(0x0400)  # taken off its bits, it halves a number
E4M3_RESCALE = tl.constexpr(256.0)
"""e4m3's bits, moved into fp16, stand for the value over this."""

_IQ4_NL_BYTES = bytes(value + 128 for value in IQ4_NL_VALUES)
_IQ4_NL_QUARTERS = [int.from_bytes(_IQ4_NL_BYTES[start : start + 4], "little") for start in range(0, 16, 4)]
IQ4_NL_LOW = tl.constexpr(int.from_bytes(_IQ4_NL_BYTES[:8], "little"))
IQ4_NL_HIGH = tl.constexpr(int.from_bytes(_IQ4_NL_BYTES[8:], "little"))
# prmt picks 4 bytes out of 8 by the 4 nibbles of a word. Look in both halves of the table, then pick by the top bits.
IQ4_NL_PTX = tl.constexpr(
    """{{ .reg .b32 index, half, low, high, first, second;
    and.b32 index, $2, 0x77777777; shr.u32 half, $2, 1; lop3.b32 half, half, 0x44444444, 0x32103210, 0xea;
    prmt.b32 low, {0}, {1}, index; prmt.b32 high, {2}, {3}, index; prmt.b32 first, low, high, half;
    shr.u32 index, index, 16; shr.u32 half, half, 16;
    prmt.b32 low, {0}, {1}, index; prmt.b32 high, {2}, {3}, index; prmt.b32 second, low, high, half;
    prmt.b32 $0, first, second, 0x5410; prmt.b32 $1, first, second, 0x7632; }}""".format(*_IQ4_NL_QUARTERS)
)


@triton.jit
def bit_field(words: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr, FLIP: tl.constexpr) -> tl.tensor:
    """((words >> SHIFT) & MASK) ^ FLIP. A negative SHIFT goes left. MASK must drop the bits that are shifted in."""
    LEFT: tl.constexpr = max(-SHIFT, 0)
    RIGHT: tl.constexpr = max(SHIFT, 0)
    if INTERPRETED:
        field = ((((words.to(tl.int32) << LEFT) >> RIGHT) & MASK) ^ FLIP).to(tl.int16)
    else:
        MASKS: tl.constexpr = MASK * 0x10001
        FLIPS: tl.constexpr = FLIP * 0x10001
        field = tl.inline_asm_elementwise(
            f"shl.b32 $0, $1, {LEFT}; shr.u32 $0, $0, {RIGHT}; lop3.b32 $0, $0, {MASKS}, {FLIPS}, 0x6a;",
            "=r,r",
            [words],
            dtype=tl.int16,
            is_pure=True,
            pack=2,
        )
    return field


@triton.jit
def byte_in_mantissa(words: tl.tensor, BYTE: tl.constexpr, CONSTANT: tl.constexpr) -> tl.tensor:
    """The bits of an fp16 CONSTANT, with the low or the high byte of each word as its own low byte."""
    if INTERPRETED:
        bits = bit_field(words, 8 * BYTE, 0xFF, CONSTANT)
    else:
        PICKS: tl.constexpr = 0x1614 + 0x0101 * BYTE
        bits = tl.inline_asm_elementwise(
            f"prmt.b32 $0, {CONSTANT}, $1, {PICKS};", "=r,r", [words], dtype=tl.int16, is_pure=True, pack=2
        )
    return as_fp16(bits)


@triton.jit
def signed_byte(words: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """The low or the high byte of each word, with its sign extended."""
    if INTERPRETED:
        extended = (words << (8 - 8 * BYTE)) >> 8
    else:
        PICKS: tl.constexpr = 0xA280 + 0x1111 * BYTE
        extended = tl.inline_asm_elementwise(
            f"prmt.b32 $0, $1, 0, {PICKS};", "=r,r", [words], dtype=tl.int16, is_pure=True, pack=2
        )
    return extended


@triton.jit
def as_fp16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float16, bitcast=True)


@triton.jit
def iq4_nl_bytes(words: tl.tensor, PAIR: tl.constexpr) -> tl.tensor:
    """Words of two table entries plus 128: those of codes 0 and 1, or for PAIR 1 of codes 2 and 3."""
    if INTERPRETED:
        entries = tl.zeros(words.shape, tl.uint64)
        for byte in tl.static_range(2):
            code = (words.to(tl.uint64) >> (8 * PAIR + 4 * byte)) & 15
            table = tl.where(code < 8, tl.full([], IQ4_NL_LOW, tl.uint64), tl.full([], IQ4_NL_HIGH, tl.uint64))
            entries |= ((table >> (code % 8 * 8)) & 255) << (8 * byte)
        pair = entries.to(tl.int16)
    else:
        pair = tl.inline_asm_elementwise(
            IQ4_NL_PTX, "=r,=r,r", [words], dtype=(tl.int16, tl.int16), is_pure=True, pack=2
        )[PAIR]
    return pair


@triton.jit
def code_plane(words: tl.tensor, fifth_bits: tl.tensor, PLANE: tl.constexpr, CACHE: tl.constexpr) -> tl.tensor:
    """The numbers that one plane's codes stand for before any scale, exactly, over 2 to the `headroom`.

    Bit j of `fifth_bits` is plane j's.
    """
    UNIT: tl.constexpr = 0.5**CACHE.headroom
    BASE: tl.constexpr = FP16_1024 - CACHE.headroom * FP16_HALVING
    ZERO_POINT: tl.constexpr = 8 * (CACHE.format == "q4_0") + 16 * (CACHE.format == "q5_0")
    if CACHE.format == "q8_0":
        plane = byte_in_mantissa(words, PLANE, BASE) - (1024 + 128) * UNIT
    elif CACHE.format == "iq4_nl":
        plane = byte_in_mantissa(iq4_nl_bytes(words, PLANE // 2), PLANE % 2, BASE) - (1024 + 128) * UNIT
    elif CACHE.format == "fp8_e5m2":
        plane = as_fp16(bit_field(words, 8 * PLANE - 8, 0xFF00, 0))
    elif CACHE.format == "fp8_e4m3":
        plane = as_fp16(bit_field(signed_byte(words, PLANE), -7, 0xBF80, 0))
    else:
        ODD: tl.constexpr = PLANE % 2  # such a nibble stays where it is, in the mantissa of 64
        bits = bit_field(words, PLANE // 2 * 8, 0xF << 4 * ODD, BASE - 4 * ODD * FP16_HALVING)
        if fifth_bits is not None:
            bits |= bit_field(fifth_bits, PLANE - 4 - 4 * ODD, 0x10 << 4 * ODD, 0)
        plane = as_fp16(bits) - ((64 if ODD else 1024) + ZERO_POINT) * UNIT
    return plane


@triton.jit
def split_planes(tile: tl.tensor, PLANES: tl.constexpr) -> tl.tuple:
    """[rows, channels] as planes: plane j has channels j, j + PLANES, and so on."""
    if PLANES == 1:
        planes: tl.tuple = (tile,)
    elif PLANES == 2:
        even, odd = tile.reshape(tile.shape[0], tile.shape[1] // 2, 2).split()
        planes = (even, odd)
    else:
        even, odd = tile.reshape(tile.shape[0], tile.shape[1] // 4, 2, 2).split()
        first, third = even.split()
        second, fourth = odd.split()
        planes = (first, second, third, fourth)
    return planes


@triton.jit
def merge_planes(planes: tl.tuple) -> tl.tensor:
    if len(planes) == 1:
        tile = planes[0]
    elif len(planes) == 2:
        tile = tl.interleave(planes[0], planes[1])
    else:
        tile = tl.interleave(tl.interleave(planes[0], planes[2]), tl.interleave(planes[1], planes[3]))
    return tile
