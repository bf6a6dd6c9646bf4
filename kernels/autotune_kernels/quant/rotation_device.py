"""Rotates tiles of [blocks, 32], operation for operation as `rotation.py` does. That needs no FMA fusion."""

import triton
import triton.language as tl

from autotune_kernels.quant import rotation

STAGES = tl.constexpr(rotation.STAGES)
NORM = tl.constexpr(rotation.NORM)


@triton.jit
def hadamard(values: tl.tensor) -> tl.tensor:
    """In fp32."""
    x = values.to(tl.float32) * NORM
    for stage in tl.static_range(STAGES):
        x = _butterflies(x, 2**stage)
    return x


@triton.jit
def _butterflies(x: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // (2 * distance), 2, distance))
    # A pair's bits less one's own are the partner's. That costs at most a shuffle, and keeps the layout.
    bits = pairs.to(tl.int32, bitcast=True)
    partners = (tl.sum(bits, 2, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    is_low = tl.arange(0, 2)[None, None, :, None] == 0
    return tl.reshape(tl.where(is_low, pairs + partners, partners - pairs), x.shape)
