"""Every variant. The first that has a default for a problem gives it, and the last runs every problem."""

from autotune_kernels.attention.decode.variants import SwapAB, WarpSplit
from autotune_kernels.attention.mla.variants import Mla, Sm90Mla
from autotune_kernels.attention.portable.variant import Portable
from autotune_kernels.attention.sm90.paged.variant import Sm90Paged
from autotune_kernels.attention.sm90.swap_ab.variant import Sm90SwapAB
from autotune_kernels.attention.sm90.variant import Sm90
from autotune_kernels.attention.variant import Variant

_IN_ORDER: tuple[Variant, ...] = (
    Sm90Mla(),
    Mla(),
    WarpSplit(),
    SwapAB(),
    Sm90SwapAB(),
    Sm90Paged(),
    Sm90(),
    Portable(),
)
VARIANTS = {variant.name: variant for variant in _IN_ORDER}
FALLBACK = _IN_ORDER[-1]
