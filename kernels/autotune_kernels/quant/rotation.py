"""The Hadamard rotation of each block of 32 channels, in plain PyTorch. `rotation_device.py` gives the same bits.

It spreads an outlier over its block, whose scale then comes out smaller. The matrix is orthonormal and symmetric: with
queries rotated as the keys are, the scores stay as they were, and rotating the output undoes the values' rotation.
"""

import torch
from torch import Tensor

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.quant.formats import BLOCK_SIZE

STAGES = BLOCK_SIZE.bit_length() - 1
NORM = BLOCK_SIZE**-0.5


def hadamard(values: Tensor) -> Tensor:
    """[..., a multiple of 32], in fp32."""
    require_whole_blocks(values.shape[-1])
    x = values.float() * NORM  # first, so that no sum overflows unless a result does
    for stage in range(STAGES):
        low, high = x.unflatten(-1, (-1, 2, 2**stage)).unbind(-2)
        x = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return x  # type: ignore[no-any-return]


def require_whole_blocks(head_dim: int) -> None:
    if head_dim % BLOCK_SIZE:
        raise InvalidInputError(f"head_dim {head_dim} cannot be rotated: it needs a multiple of {BLOCK_SIZE}")
