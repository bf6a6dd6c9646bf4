"""What a public function tells the dispatcher about a call that it has not seen before."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.kv_cache.append_call import AppendCall
from autotune_kernels.kv_cache.quantized import QuantizedKV, map_rows
from autotune_kernels.quant.formats import UNQUANTIZED

Cache = Tensor | QuantizedKV

DEVICE_TYPES = ("cuda", "cpu")


class Result(NamedTuple):
    """A tensor to allocate for each call."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None = None
    """The dimensions from outermost to innermost in memory, where that is not their own order."""

    def allocate(self, device: torch.device) -> Tensor:
        if self.order is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)


@dataclass
class Work:
    """What a call comes down to."""

    append: AppendCall | None = None
    call: AttentionCall | None = None
    problem: AttentionProblem | None = None
    """None for a call with no query or no key."""
    in_pytorch: Callable[[], object] | None = None
    """Does the work instead, where our kernels cannot."""


@dataclass
class Arguments:
    """One function's arguments as tensors and plain values, which is also the schema of its `torch.library` op.

    The methods may read shapes, strides and dtypes, but no tensor's values: their verdict is cached.
    """

    INDEX_TENSORS: ClassVar[tuple[str, ...]] = ()
    """Small inputs that kernels want contiguous in their last dimension, and that are copied if they are not."""
    FALLS_BACK_TO_PYTORCH: ClassVar[bool] = False
    PUBLIC_NAMES: ClassVar[dict[str, str]] = {}
    """What errors call the fields that the public function names otherwise."""

    views: list[tuple[Tensor, Tensor]] = field(init=False, default_factory=list)

    def check(self) -> None:
        raise NotImplementedError

    def deciding_aliases(self) -> list[tuple[str, str]]:
        """Pairs of fields. `work` may ask whether the two of every pair start at one address."""
        return []

    def results(self) -> dict[str, Result]:
        """The fields that are None and must be allocated. `torch.compile` traces this, with symbolic sizes."""
        return {}

    def work(self) -> Work:
        """Called after `check`, with the results in place."""
        raise NotImplementedError

    def view(self, tensor: Tensor, make: Callable[[Tensor], Tensor]) -> Tensor:
        """Every view in a Work must come from here, so that later calls can find its address from `tensor`'s."""
        view = make(tensor)
        if view is not tensor:
            self.views.append((view, tensor))
        return view

    def cache_view(self, cache: Cache, make: Callable[[Tensor], Tensor]) -> Cache:
        if isinstance(cache, Tensor):
            return self.view(cache, make)
        return map_rows(cache, lambda rows: self.view(rows, make))


def split_cache(cache: Cache) -> tuple[Tensor, Tensor | None, str]:
    if isinstance(cache, QuantizedKV):
        return cache.codes, cache.scales, cache.format
    return cache, None, UNQUANTIZED


def join_cache(codes: Tensor, scales: Tensor | None, kv_format: str) -> Cache:
    return codes if scales is None else QuantizedKV(codes, scales, kv_format)


def values_only(append: AppendCall | None) -> Work:
    """The half of an append that writes V."""
    if append is None or append.v_cache is None or append.v is None or append.v.numel() == 0:
        return Work()
    values = replace(append, k_cache=append.v_cache, k=append.v, rotates_k=append.rotates_v)
    return Work(append=replace(values, v_cache=None, v=None, rotary=None, queries=None))
