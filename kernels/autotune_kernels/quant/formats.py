"""The KV formats, and how each is laid out in memory. Imports neither torch nor Triton.

A quantized cache is two tensors with the leading dimensions of the values that it stands for.

`codes` is uint8. A row holds each channel's code in channel order: a byte each, or for 4 and 5 bits a nibble each, with
the even channel in the low one. In a 5-bit format the fifth bits follow, channel c's in bit c % 8 of byte c // 8.
Codes are ggml's own in another order, but for q8_0's, which have 128 added: unsigned, a byte becomes a float in one
instruction less.

`scales` is fp16. A row holds each block's `d`, then each block's `m` where the format has one. In the fp8 formats it is
instead one fp32 number for the whole cache.
"""

from dataclasses import dataclass

from autotune_kernels.errors import InvalidInputError

BLOCK_SIZE = 32
Q8_ZERO_CODE = 128
UNQUANTIZED = "none"
IQ4_NL_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class KVFormat:
    name: str
    code_bits: int
    scales_per_block: int

    @property
    def has_blocks(self) -> bool:
        return self.scales_per_block > 0

    @property
    def planes(self) -> int:
        """Codes in a 16-bit word, fifth bits aside."""
        return 4 if self.code_bits == 5 else 16 // self.code_bits

    @property
    def scale_bits(self) -> int:
        """A block's values are at most 2 to this power times its fp16 scale or minimum."""
        if not self.has_blocks:
            return 0
        return 7 if self.name == "iq4_nl" else self.code_bits - (self.scales_per_block == 1)

    def code_bytes(self, head_dim: int) -> int:
        return head_dim * self.code_bits // 8

    def scale_count(self, head_dim: int) -> int:
        return head_dim // BLOCK_SIZE * self.scales_per_block

    def row_bytes(self, head_dim: int) -> int:
        return self.code_bytes(head_dim) + 2 * self.scale_count(head_dim)

    @property
    def has_columns(self) -> bool:
        """Whether some of a row's channels are a row too. Fifth bits and minimums lie after all the others."""
        return self.code_bits != 5 and self.scales_per_block < 2

    def require_columns(self) -> None:
        if not self.has_columns:
            others = ", ".join(name for name, other in KV_FORMATS.items() if other.has_columns and name != UNQUANTIZED)
            raise InvalidInputError(f"a row of KV format {self.name} cannot be cut, as MLA's V is: use one of {others}")

    @property
    def head_dim_multiple(self) -> int:
        """Kernels read fp8 codes two at a time."""
        return BLOCK_SIZE if self.has_blocks else self.planes

    def require_head_dim(self, head_dim: int) -> None:
        if head_dim % (multiple := self.head_dim_multiple):
            raise InvalidInputError(
                f"KV format {self.name} cannot hold head_dim {head_dim}: it needs a multiple of {multiple}"
            )


KV_FORMATS = {
    kv_format.name: kv_format
    for kv_format in (
        KVFormat(UNQUANTIZED, 16, 0),
        KVFormat("q8_0", 8, 1),
        KVFormat("q4_0", 4, 1),
        KVFormat("q4_1", 4, 2),
        KVFormat("q5_0", 5, 1),
        KVFormat("q5_1", 5, 2),
        KVFormat("iq4_nl", 4, 1),
        KVFormat("fp8_e4m3", 8, 0),
        KVFormat("fp8_e5m2", 8, 0),
    )
}


def kv_format_named(name: object) -> KVFormat:
    if not isinstance(name, str) or name not in KV_FORMATS:
        raise InvalidInputError(f"unknown KV format {name!r}: use one of {', '.join(KV_FORMATS)}")
    return KV_FORMATS[name]
