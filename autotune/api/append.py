"""`append_kv`: a ragged append to a serving engine's own paged pool, and the same for a rotated pool."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from autotune.api import checks
from autotune.api.arguments import Arguments, Cache, Work, join_cache, split_cache, values_only
from autotune.api.function import Function, Layouts, Tensors
from autotune_kernels.kv_cache.append_call import AppendCall, Queries, Sizes, token_bucket
from autotune_kernels.kv_cache.quantized import format_of
from autotune_kernels.quant.formats import kv_format_named

Queried = TypeVar("Queried", Tensor, None)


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
    q: Tensor | None
    q_out: Tensor | None

    k_format: str
    v_format: str
    rotates: bool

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
        if self.q is not None:
            checks.rank("q", self.q, "tokens, heads, head_dim")
            checks.dtype("q", self.q, [self.k.dtype])
            checks.shape("q", self.q, (*self.q.shape[:2], self.k.shape[2]))

    def work(self) -> Work:
        if self.q is None and 0 in (self.k.numel(), self.v.numel(), self.k_cache.numel()):
            return Work()
        k_cache, v_cache = self._caches()
        return Work(
            AppendCall(
                k_cache=k_cache,
                v_cache=v_cache,
                k=self.k,
                v=self.v,
                slot_mapping=self.slot_mapping,
                rotates_k=self.rotates and is_rotated(self.k_format),
                rotates_v=self.rotates and is_rotated(self.v_format),
                queries=None if self.q is None or self.q_out is None else Queries(self.q, self.q_out),
            )
        )


@dataclass
class _ValueArguments(_AppendArguments):
    """The same call, of which only V's append is done."""

    def work(self) -> Work:
        return values_only(super().work().append)


@dataclass
class _RotateArguments(Arguments):
    x: Tensor
    rotated: Tensor

    def check(self) -> None:
        checks.rank("x", self.x, "tokens, heads, head_dim")
        checks.dtype("x", self.x, checks.DTYPE_NAMES)

    def work(self) -> Work:
        """An append to an empty 16-bit cache of one sequence."""
        cache = self.view(self.rotated, lambda rows: rows[None])
        return Work(AppendCall(k_cache=cache, v_cache=None, k=self.x, v=None, rotates_k=True))


def _free_tokens(layouts: Layouts, first: int, *others: int) -> int:
    """Takes the tokens out of some tensors' layouts. What stays is their bucket, and any disagreement."""
    tokens: int = layouts[first][0][0]
    for index in (first, *others):
        (leading, *sizes), *rest = layouts[index]
        layouts[index] = (token_bucket(tokens), leading - tokens, len(sizes), *sizes, *rest)
    return tokens


def _free_append_sizes(layouts: Layouts, settings: tuple[Any, ...]) -> tuple[Hashable, Sizes]:
    q_len = _free_tokens(layouts, 7, 8) if layouts[7] else 0
    return settings, Sizes(layouts[0][0][1], q_len, _free_tokens(layouts, 4, 5, 6))


def _free_rotate_sizes(layouts: Layouts, settings: tuple[Any, ...]) -> tuple[Hashable, Sizes]:
    tokens = _free_tokens(layouts, 0, 1)
    return settings, Sizes(tokens, 0, tokens)


_VALUES = Function("append_pool_values", _ValueArguments, writes=("v_cache", "v_scales"), free_sizes=_free_append_sizes)
_APPEND = Function(
    "append_kv",
    _AppendArguments,
    writes=("k_cache", "k_scales", "q_out"),
    traced_after=_VALUES,
    free_sizes=_free_append_sizes,
)
_ROTATE = Function("rotate", _RotateArguments, writes=("rotated",), free_sizes=_free_rotate_sizes)


def append_kv(k_cache: Cache, v_cache: Cache, k: Tensor, v: Tensor, slot_mapping: Tensor) -> None:
    """Writes k and v [tokens, kv_heads, dim] into caches [pages, page_size, kv_heads, dim], in the caches' formats.

    Token i goes to slot `slot_mapping[i]`, which is page * page_size + offset. A slot of -1 skips its token.
    """
    _append(k_cache, v_cache, (k, v, slot_mapping, None, None), rotates=False)


def append_rotated(k_cache: Cache, v_cache: Cache, k: Tensor, v: Tensor, slot_mapping: Tensor, q: Queried) -> Queried:
    """`append_kv`, with the Hadamard rotation for each cache that `is_rotated`.

    Returns q [tokens, heads, dim] as it must be to attend to those keys, from the same launch. Where V is rotated, so
    is attention's output, unless it `rotates_out`.
    """
    if q is None or not is_rotated(format_of(k_cache)):
        _append(k_cache, v_cache, (k, v, slot_mapping, None, None), rotates=True)
        return q
    q_out = torch.empty_like(q)
    _append(k_cache, v_cache, (k, v, slot_mapping, q, q_out), rotates=True)
    return q_out


def rotate(x: Tensor) -> Tensor:
    """The Hadamard rotation of x [tokens, heads, dim]. It is its own inverse."""
    rotated = torch.empty_like(x)
    _ROTATE.run((x, rotated), ())
    return rotated


def is_rotated(kv_format: str) -> bool:
    """Only block formats gain by it, and a checkpoint's fp8 scales are for values as they are."""
    return kv_format_named(kv_format).has_blocks


def _append(k_cache: Cache, v_cache: Cache, tensors: Tensors, rotates: bool) -> None:
    k_cache, k_scales, k_format = split_cache(k_cache)
    v_cache, v_scales, v_format = split_cache(v_cache)
    _APPEND.run((k_cache, k_scales, v_cache, v_scales, *tensors), (k_format, v_format, rotates))
