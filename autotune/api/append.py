"""`append_kv`: a ragged append to a serving engine's own paged pool."""

from dataclasses import dataclass

import torch
from torch import Tensor

from autotune.api import checks
from autotune.api.arguments import Arguments, Cache, Work, join_cache, split_cache, values_only
from autotune.api.function import Function
from autotune_kernels.kv_cache.append_call import AppendCall


@dataclass
class _AppendArguments(Arguments):
    INDEX_TENSORS = ("slot_mapping",)

    k_cache: Tensor
    k_scales: Tensor | None
    v_cache: Tensor
    v_scales: Tensor | None
    k: Tensor
    v: Tensor
    slot_mapping: Tensor

    k_format: str
    v_format: str

    def _caches(self) -> tuple[Cache, Cache]:
        return (
            join_cache(self.k_cache, self.k_scales, self.k_format),
            join_cache(self.v_cache, self.v_scales, self.v_format),
        )

    def check(self) -> None:
        checks.rank("k", self.k, "tokens, kv_heads, head_dim")
        checks.dtype("k", self.k, checks.DTYPE_NAMES)
        checks.dtype("v", self.v, [self.k.dtype])
        tokens = self.k.shape[0]
        for name, new, cache in zip("kv", (self.k, self.v), self._caches(), strict=True):
            checks.rank(f"{name}_cache", cache, "pages, page_size, kv_heads, head_dim")
            checks.cache(f"{name}_cache", cache, new.dtype)
            checks.writable_cache(f"{name}_cache", cache)
            checks.shape(f"{name}_cache", cache, (*self.k_cache.shape[:3], cache.shape[3]))
            checks.shape(name, new, (tokens, *cache.shape[2:]))
        checks.dtype("slot_mapping", self.slot_mapping, [torch.int32, torch.int64])
        checks.shape("slot_mapping", self.slot_mapping, [tokens])

    def work(self) -> Work:
        if 0 in (self.k.numel(), self.v.numel(), self.k_cache.numel()):
            return Work()
        k_cache, v_cache = self._caches()
        return Work(AppendCall(k_cache=k_cache, v_cache=v_cache, k=self.k, v=self.v, slot_mapping=self.slot_mapping))


@dataclass
class _ValueArguments(_AppendArguments):
    """The same call, of which only V's append is done."""

    def work(self) -> Work:
        return values_only(super().work().append)


_VALUES = Function("append_pool_values", _ValueArguments, writes=("v_cache", "v_scales"))
_FUNCTION = Function("append_kv", _AppendArguments, writes=("k_cache", "k_scales"), traced_after=_VALUES)


def append_kv(k_cache: Cache, v_cache: Cache, k: Tensor, v: Tensor, slot_mapping: Tensor) -> None:
    """Writes k and v [tokens, kv_heads, dim] into caches [pages, page_size, kv_heads, dim], in the caches' formats.

    Token i goes to slot `slot_mapping[i]`, which is page * page_size + offset. A slot of -1 skips its token.
    """
    k_cache, k_scales, k_format = split_cache(k_cache)
    v_cache, v_scales, v_format = split_cache(v_cache)
    _FUNCTION.run((k_cache, k_scales, v_cache, v_scales, k, v, slot_mapping), (k_format, v_format))
