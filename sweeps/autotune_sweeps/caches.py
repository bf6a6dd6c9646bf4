"""How large a model's KV cache is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from autotune_kernels.quant.formats import kv_format_named


class CachedLayer(NamedTuple):
    kv_heads: int
    k_dim: int
    v_dim: int
    """0 where the values are part of the keys, as in MLA's latent cache."""
    window: int | None
    """The most tokens that it has to keep."""


@dataclass(frozen=True)
class ModelCache:
    layers: Mapping[CachedLayer, int]
    """How many there are of each kind."""
    context: int

    def size(self, k_quant: str, v_quant: str, tp: int = 1) -> int:
        """Bytes for one sequence on one rank. Raises if a format cannot hold a head."""
        total = 0
        for layer, count in self.layers.items():
            if not layer.v_dim:
                kv_format_named(k_quant).require_columns()
            for kv_format, dim in ((kv_format_named(k_quant), layer.k_dim), (kv_format_named(v_quant), layer.v_dim)):
                kv_format.require_head_dim(dim)
                tokens = min(layer.window or self.context, self.context)
                total += count * max(1, layer.kv_heads // tp) * tokens * kv_format.row_bytes(dim)
        return total
