"""Converts between our codes and scales and ggml's blocks.

A ggml block is its fp16 scales, then the fifth bits if any, then the codes. Of 4-bit codes, byte j holds value j in its
low nibble and value j + 16 in its high one. Its 8-bit codes are signed.
"""

import torch
from torch import Tensor

from autotune_kernels.quant.codec import pack_bits, pack_codes, unpack_bits, unpack_codes
from autotune_kernels.quant.formats import BLOCK_SIZE, Q8_ZERO_CODE, KVFormat


def join_blocks(codes: Tensor, scales: Tensor, kv_format: KVFormat) -> Tensor:
    block_scales = scales.unflatten(-1, (kv_format.scales_per_block, -1, 1)).unbind(-3)
    fields = [scale.clone(memory_format=torch.contiguous_format).view(torch.uint8) for scale in block_scales]
    blocks = unpack_codes(codes, kv_format).unflatten(-1, (-1, BLOCK_SIZE))
    if kv_format.code_bits == 5:
        fields.append(pack_bits(blocks >> 4, 1))
    if kv_format.code_bits < 8:
        low, high = blocks.chunk(2, dim=-1)
        blocks = (low & 15) | (high << 4)
    else:
        blocks = blocks ^ Q8_ZERO_CODE
    return torch.cat([*fields, blocks], dim=-1).flatten(-2)


def split_blocks(rows: Tensor, kv_format: KVFormat) -> tuple[Tensor, Tensor]:
    blocks = rows.unflatten(-1, (-1, kv_format.row_bytes(BLOCK_SIZE)))
    scale_bytes = 2 * kv_format.scales_per_block
    scales = blocks[..., :scale_bytes].clone(memory_format=torch.contiguous_format).view(torch.float16)
    codes = blocks[..., scale_bytes:]
    if kv_format.code_bits < 8:
        fifth_bits, nibbles = codes[..., : -BLOCK_SIZE // 2], codes[..., -BLOCK_SIZE // 2 :]
        codes = torch.cat([nibbles & 15, nibbles >> 4], dim=-1)
        if kv_format.code_bits == 5:
            codes = codes | (unpack_bits(fifth_bits, 1) << 4)
    else:
        codes = codes ^ Q8_ZERO_CODE
    return pack_codes(codes.flatten(-2), kv_format), scales.transpose(-1, -2).flatten(-2)
