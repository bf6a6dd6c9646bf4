"""Rotates each 32 columns of a tile, operation for operation as `rotation.py` does. That needs no FMA fusion."""

import triton
import triton.language as tl

from autotune_kernels.quant import rotation
from autotune_kernels.runtime.triton_internals import in_layout_of

STAGES = tl.constexpr(rotation.STAGES)
NORM = tl.constexpr(rotation.NORM)


@triton.jit
def hadamard(values: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """In fp32, in Triton or Gluon. `columns` numbers them, from a multiple of 32."""
    x = values.to(tl.float32) * NORM
    for stage in tl.static_range(STAGES):
        partners = _partners(x, 2**stage)
        x = tl.where((columns & 2**stage == 0)[None, :], x + partners, partners - x)
    return x


@triton.jit
def _partners(x: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    # A pair's bits less one's own are the partner's. That costs at most a shuffle, and moves nothing else.
    bits = tl.reshape(x, (x.shape[0], x.shape[1] // (2 * distance), 2, distance)).to(tl.int32, bitcast=True)
    partners = tl.reshape((tl.sum(bits, 2, keep_dims=True) - bits).to(tl.float32, bitcast=True), x.shape)
    return in_layout_of(partners, x) if hasattr(x.type, "layout") else partners
