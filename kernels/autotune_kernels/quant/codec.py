"""The KV formats in plain PyTorch: values to codes and scales, and back. `formats.py` gives the layout."""

import itertools

import torch
from torch import Tensor

from autotune_kernels.quant.formats import BLOCK_SIZE, IQ4_NL_VALUES, Q8_ZERO_CODE, KVFormat

FP8_DTYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
IQ4_NL_MIDPOINTS = tuple((low + high) / 2 for low, high in itertools.pairwise(IQ4_NL_VALUES))


def encode_fp8(values: Tensor, kv_format: KVFormat, scale: Tensor) -> Tensor:
    dtype = FP8_DTYPES[kv_format.name]
    largest = torch.finfo(dtype).max
    return (values.float() / scale).clamp(-largest, largest).to(dtype).view(torch.uint8)


def encode_blocks(values: Tensor, kv_format: KVFormat) -> tuple[Tensor, Tensor]:
    """Codes and scales. Each step is one fp32 operation of ggml's, in its order, so that the bytes are ggml's too."""
    blocks = values.float().unflatten(-1, (-1, BLOCK_SIZE))
    top_code = 2**kv_format.code_bits - 1
    if kv_format.name == "q8_0":
        scales = blocks.abs().amax(-1, keepdim=True) / 127
        codes = _round_half_away(blocks * _reciprocal(scales)).to(torch.int8).view(torch.uint8) ^ Q8_ZERO_CODE
    elif kv_format.name == "iq4_nl":
        codes, scales = _fit_table(blocks)
    elif kv_format.scales_per_block == 2:
        lowest, highest = blocks.aminmax(dim=-1, keepdim=True)
        step = (highest - lowest) / top_code
        codes = ((blocks - lowest) * _reciprocal(step) + 0.5).clamp(0, top_code).to(torch.uint8)
        scales = torch.cat([step, lowest], dim=-2)
    else:
        zero_code = (top_code + 1) // 2
        scales = _signed_peak(blocks) / -zero_code
        codes = (blocks * _reciprocal(scales) + (zero_code + 0.5)).clamp(0, top_code).to(torch.uint8)
    return pack_codes(codes.flatten(-2), kv_format), scales.squeeze(-1).half()


def decode(codes: Tensor, scales: Tensor, kv_format: KVFormat) -> Tensor:
    """The fp32 values."""
    if not kv_format.has_blocks:
        return codes.view(FP8_DTYPES[kv_format.name]).float() * scales
    blocks = torch.unflatten(unpack_codes(codes, kv_format), -1, (-1, BLOCK_SIZE))
    scales = scales.float().unsqueeze(-1)
    if kv_format.name == "q8_0":
        values = (blocks ^ Q8_ZERO_CODE).view(torch.int8) * scales
    elif kv_format.name == "iq4_nl":
        values = scales.new_tensor(IQ4_NL_VALUES)[blocks.int()] * scales
    elif kv_format.scales_per_block == 2:
        step, lowest = scales.chunk(2, dim=-2)
        values = blocks * step + lowest
    else:
        values = (blocks.view(torch.int8) - (1 << (kv_format.code_bits - 1))) * scales
    return values.flatten(-2)


def pack_codes(codes: Tensor, kv_format: KVFormat) -> Tensor:
    """From a byte a channel to a stored row."""
    if kv_format.code_bits == 8:
        return codes
    nibbles = pack_bits(codes & 15, 4)
    return nibbles if kv_format.code_bits == 4 else torch.cat([nibbles, pack_bits(codes >> 4, 1)], dim=-1)


def unpack_codes(rows: Tensor, kv_format: KVFormat) -> Tensor:
    if kv_format.code_bits == 8:
        return rows
    nibble_bytes = rows.shape[-1] * 4 // kv_format.code_bits
    nibbles = unpack_bits(rows[..., :nibble_bytes], 4)
    return nibbles if kv_format.code_bits == 4 else nibbles | (unpack_bits(rows[..., nibble_bytes:], 1) << 4)


def pack_bits(fields: Tensor, bits: int) -> Tensor:
    """Packs neighbouring fields into bytes, lowest bits first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)
    return (torch.unflatten(fields, -1, (-1, 8 // bits)) << shifts).sum(-1, dtype=torch.uint8)


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return ((packed.unsqueeze(-1) >> shifts) & ((1 << bits) - 1)).flatten(-2)


def _reciprocal(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0.0, scales.reciprocal())


def _round_half_away(values: Tensor) -> Tensor:
    whole = values.trunc()
    return whole + ((values - whole) * 2).trunc()


def _signed_peak(blocks: Tensor) -> Tensor:
    return blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))


def _fit_table(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """iq4_nl: the nearest table values, then the scale that fits them best, with large values weighing most."""
    first_scales = _signed_peak(blocks) / IQ4_NL_VALUES[0]
    midpoints = blocks.new_tensor(IQ4_NL_MIDPOINTS)
    codes = torch.bucketize((blocks * _reciprocal(first_scales)).contiguous(), midpoints, right=True, out_int32=True)
    levels = blocks.new_tensor(IQ4_NL_VALUES)[codes]
    weighted_levels = blocks * blocks * levels
    along, norm = _pairwise_sum(weighted_levels * blocks), _pairwise_sum(weighted_levels * levels)
    return codes.to(torch.uint8), torch.where(norm > 0, along / norm, first_scales)


def _pairwise_sum(blocks: Tensor) -> Tensor:
    """A sum in a fixed order, which the kernel repeats bit for bit."""
    while blocks.shape[-1] > 1:
        blocks = blocks[..., 0::2] + blocks[..., 1::2]
    return blocks
