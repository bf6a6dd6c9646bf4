"""K and V as views of vLLM's pool, which is [pages, kv_heads, page_size, content].

In vLLM's own dtypes a token's content is its key, then its value. In ours, each head's part of a page holds the codes
of all its keys, then those of its values, then the block scales of each. Codes and scales side by side in a row would
be too badly aligned for pipelined loads. An MLA layer's pages hold only keys, whose first columns are its values.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from autotune import InvalidInputError, QuantizedKV
from autotune.api.arguments import Cache
from autotune.integrations.vllm.cache_dtypes import CACHE_DTYPES, PLUGIN_DTYPES, Formats
from autotune_kernels.quant.codec import FP8_DTYPES
from autotune_kernels.quant.formats import KV_FORMATS, UNQUANTIZED

PAGE_MULTIPLE = 16
"""Pages of a multiple of so many tokens start every part of a head on 32 bytes."""

Caches = tuple[Cache, Cache]


@dataclass(frozen=True)
class PageLayout:
    cache_dtype: str
    head_dim: int
    v_head_dim: int
    latent: bool = False

    def __post_init__(self) -> None:
        if self.cache_dtype not in CACHE_DTYPES:
            raise InvalidInputError(f"autotune has no KV format for --kv-cache-dtype {self.cache_dtype}")
        for name, dim in zip(self.formats, (self.head_dim, self.v_head_dim), strict=True):
            KV_FORMATS[name].require_head_dim(dim)
        if self.latent:
            if self.formats[0] != self.formats[1]:
                raise InvalidInputError(f"MLA's latent cache has one KV format, not the pair {self.cache_dtype}")
            KV_FORMATS[self.formats[0]].require_columns()

    @property
    def formats(self) -> Formats:
        return CACHE_DTYPES[self.cache_dtype]

    @property
    def token_bytes(self) -> int:
        """Of K and V together, for one head."""
        return sum(self._widths())

    def views(self, pool: Tensor, dtype: torch.dtype, fp8_scales: tuple[Tensor, Tensor]) -> Caches:
        """Each [pages, page_size, kv_heads, dim]. `dtype` is the model's."""
        pool, widths = pool.detach().view(torch.uint8), self._widths()
        pages, heads, page_size, content = pool.shape
        if content != self.token_bytes:
            raise InvalidInputError(
                f"vLLM made pages of {content} bytes a token, and {self.cache_dtype} needs {self.token_bytes}"
            )
        if self.cache_dtype in PLUGIN_DTYPES:
            planes = pool.view(pages, heads, page_size * content).split([page_size * width for width in widths], -1)
            parts = [plane.unflatten(-1, (page_size, width)) for plane, width in zip(planes, widths, strict=True)]
        else:
            parts = list(pool.split(widths, -1))

        def cache(side: int) -> Cache:
            codes, scales = parts[side].transpose(1, 2), parts[2 + side].transpose(1, 2)
            return _cache(self.formats[side], codes, scales, dtype, fp8_scales[side])

        k = cache(0)
        return k, k[..., : self.v_head_dim] if self.latent else cache(1)

    def _widths(self) -> list[int]:
        """The bytes in a row of K's codes, V's codes, K's scales and V's scales."""
        dims = (self.head_dim, 0 if self.latent else self.v_head_dim)
        sides = list(zip((KV_FORMATS[name] for name in self.formats), dims, strict=True))
        codes = [kv_format.code_bytes(dim) for kv_format, dim in sides]
        return codes + [kv_format.row_bytes(dim) - kv_format.code_bytes(dim) for kv_format, dim in sides]


def _cache(name: str, codes: Tensor, block_scales: Tensor, dtype: torch.dtype, fp8_scale: Tensor) -> Cache:
    if name == UNQUANTIZED:
        return codes.view(dtype)
    if name in FP8_DTYPES:
        return QuantizedKV.from_fp8(codes.view(FP8_DTYPES[name]), fp8_scale)
    return QuantizedKV(codes, block_scales.view(torch.float16), name)
