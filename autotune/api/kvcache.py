"""`flash_attn_with_kvcache`: attention over a cache, after appending to it."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from autotune.api import checks
from autotune.api.arguments import Cache, Result, Work, split_cache, values_only
from autotune.api.flash import FlashArguments
from autotune.api.function import Function
from autotune_kernels.arithmetic import ceil_div
from autotune_kernels.attention.problem import MAX_SIZE
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.kv_cache.append_call import AppendCall, Rotary


@dataclass
class _CacheArguments(FlashArguments):
    INDEX_TENSORS = (
        *("alibi_slopes", "sinks", "rotary_cos", "rotary_sin"),
        *("cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table", "indices"),
    )
    PUBLIC_NAMES: ClassVar[dict[str, str]] = {"k": "k_cache", "v": "v_cache", "new_k": "k", "new_v": "v"}

    new_k: Tensor | None
    new_v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    cache_seqlens: Tensor | None
    cache_batch_idx: Tensor | None
    cache_leftpad: Tensor | None
    block_table: Tensor | None
    indices: Tensor | None
    rotated_q: Tensor | None = field(init=False, default=None)

    rotary_interleaved: bool
    num_splits: int
    max_seqlen: int | None

    def check(self) -> None:
        checks.rank("q", self.q, "batch, q_len, heads, head_dim")
        batch = self.q.shape[0]
        leading = "batch, capacity" if self.block_table is None else "pages, page_size"
        self.check_shared("k_cache", "v_cache", f"{leading}, kv_heads, head_dim", batch)
        for name in ("cache_seqlens", "cache_batch_idx", "cache_leftpad"):
            checks.indices(name, getattr(self, name), batch)
        if self.block_table is not None:
            checks.block_table(self.block_table, batch)
            if self.cache_batch_idx is not None:
                raise InvalidInputError("cache_batch_idx does not go with block_table: pick the table's rows instead")
        elif self.cache_batch_idx is None and self.k.shape[0] < batch:
            raise InvalidInputError(f"q has a batch of {batch}, but k_cache has one of {self.k.shape[0]}")
        self._check_appended()
        self._check_rotary()
        if self.indices is not None:
            self._check_indices(self.indices)

    def _check_indices(self, indices: Tensor) -> None:
        checks.dtype("indices", indices, [torch.int32, torch.int64])
        checks.rank("indices", indices, "batch, q_len, top_k")
        checks.shape("indices", indices, (*self.q.shape[:2], indices.shape[2]))
        if self.alibi_slopes is not None:
            raise UnsupportedError("indices do not go with alibi_slopes")
        if self.k.shape[0] << (self.k.shape[1] - 1).bit_length() > 2**31:
            raise UnsupportedError(f"with indices, k_cache may have {MAX_SIZE:,} slots, not {tuple(self.k.shape[:2])}")
        if self.out is not None and not _is_evenly_spaced(self.out):
            raise InvalidInputError(f"with indices, out needs evenly spaced tokens, not strides {self.out.stride()}")

    def _check_appended(self) -> None:
        if self.new_k is None and self.new_v is None:
            return
        if self.new_k is None or self.new_v is None or self.cache_seqlens is None:
            raise InvalidInputError("to append, give all of k, v and cache_seqlens, which says where they go")
        checks.rank("k", self.new_k, "batch, new tokens, kv_heads, head_dim")
        for name, new, cache in (("k", self.new_k, self.keys), ("v", self.new_v, self.values)):
            checks.dtype(name, new, [self.q.dtype])
            checks.shape(name, new, (self.q.shape[0], self.new_k.shape[1], *cache.shape[2:]))
            checks.writable_cache(f"{name}_cache", cache)

    def _check_rotary(self) -> None:
        cos, sin = self.rotary_cos, self.rotary_sin
        if cos is None and sin is None:
            return
        if cos is None or sin is None or self.new_k is None:
            raise InvalidInputError("rotary embedding needs both rotary_cos and rotary_sin, and k and v to append")
        checks.rank("rotary_cos", cos, "positions, rotary_dim / 2")
        checks.dtype("rotary_cos", cos, checks.FLOATS)
        checks.dtype("rotary_sin", sin, [cos.dtype])
        checks.shape("rotary_sin", sin, cos.shape)
        if not 0 < 2 * cos.shape[1] <= self.q.shape[-1]:
            raise InvalidInputError(f"rotary_cos rotates {2 * cos.shape[1]} channels, of {self.q.shape[-1]} in a head")
        if cos.shape[0] < self._seqlen():
            raise InvalidInputError(f"rotary_cos has {cos.shape[0]} positions, and the cache up to {self._seqlen()}")

    def _capacity(self) -> int:
        return _capacity(self.k, self.block_table)

    def _seqlen(self) -> int:
        capacity = self._capacity()
        bound = capacity if self.max_seqlen is None else checks.count("max_seqlen", self.max_seqlen) or 1
        return capacity if self.cache_seqlens is None else min(capacity, bound)

    def deciding_aliases(self) -> list[tuple[str, str]]:
        """Rotary goes with no V that starts where K does, whatever its size."""
        return super().deciding_aliases() if self.rotary_cos is None else [("k", "v")]

    def results(self) -> dict[str, Result]:
        results = super().results()
        if self.indices is not None and "lse" in results:  # the kernels take each token for a sequence
            results["lse"] = results["lse"]._replace(order=(0, 2, 1))
        if self.rotary_cos is not None:
            results["rotated_q"] = Result(tuple(self.q.shape), self.q.dtype)
        return results

    def work(self) -> Work:
        append = self._append()
        sizes = {"batch": self.q.shape[0], "q_len": self.q.shape[1], "seqlen": self._seqlen()}
        if self.block_table is not None:
            sizes["page_size"] = self.k.shape[1]
        if self.indices is not None:
            sizes["top_k"] = self.indices.shape[2]
            if self.block_table is not None and self.q.numel():
                # Sequences may share the whole pool, and a sweep would allocate `seqlen` slots for each.
                share = ceil_div(self.k.shape[0], sizes["batch"]) * sizes["page_size"]
                sizes["seqlen"] = min(sizes["seqlen"], max(share, sizes["top_k"], sizes["q_len"]))
        positions = MAX_SIZE if self.rotary_cos is None else self.rotary_cos.shape[0]
        work = self.attention(
            self.q if self.rotated_q is None else self.rotated_q,
            sizes,
            seqused_k=self.cache_seqlens,
            appended=0 if self.new_k is None else self.new_k.shape[1],
            capacity=min(self._capacity(), positions),
            cache_batch_idx=self.cache_batch_idx,
            cache_leftpad=self.cache_leftpad,
            block_table=self.block_table,
            indices=self.indices,
            num_splits=checks.count("num_splits", self.num_splits),
        )
        work.append = append
        return work

    def _append(self) -> AppendCall | None:
        if self.new_k is None or self.new_v is None or self.k.numel() == 0 or self._capacity() == 0:
            return None
        if self.rotary_cos is not None and self.k.data_ptr() == self.v.data_ptr():
            raise UnsupportedError(
                "rotary_cos would turn v_cache too, which is a view of k_cache: rotate q and k first"
            )
        rotary, is_latent = None, self.is_latent()
        if self.rotary_cos is not None and self.rotary_sin is not None and self.rotated_q is not None:
            rotary = Rotary(
                cos=self.rotary_cos,
                sin=self.rotary_sin,
                interleaved=bool(self.rotary_interleaved),
                q=self.q,
                q_out=self.rotated_q,
                q_advances=bool(self.causal) or (self.window_left, self.window_right) != (-1, -1),
            )
        if self.new_k.numel() == 0 and (rotary is None or self.q.numel() == 0):
            return None
        return AppendCall(
            k_cache=self.keys,
            v_cache=None if is_latent else self.values,  # or two programs would write its bytes
            k=self.new_k,
            v=None if is_latent else self.new_v,
            cache_seqlens=self.cache_seqlens,
            cache_batch_idx=self.cache_batch_idx,
            block_table=self.block_table,
            rotary=rotary,
        )


@dataclass
class _ValueArguments(_CacheArguments):
    """The same call, of which only V's append is done."""

    def results(self) -> dict[str, Result]:
        return {}

    def work(self) -> Work:
        return values_only(self._append())


# Separate ops, because torch.compile may copy whatever an op is said to write.
_READING = Function("attend_to_kvcache", _CacheArguments, writes=("out", "lse"))
_APPENDING_VALUES = Function("append_values", _ValueArguments, writes=("v", "v_scales"))
_APPENDING = Function(
    "append_and_attend", _CacheArguments, writes=("k", "k_scales", "out", "lse"), traced_after=_APPENDING_VALUES
)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Cache,
    v_cache: Cache,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    max_seqlen: int | None = None,
    indices: Tensor | None = None,
) -> Any:
    """Attention of q [batch, q_len, heads, dim] over a cache [batch, capacity, kv_heads, dim], as in flash-attn 2.

    k and v are first written into the cache at `cache_seqlens`, which is left as it is. With `block_table`, the cache
    is [pages, page_size, kv_heads, dim]. `max_seqlen` is the most to expect of `cache_seqlens` plus the new tokens. It
    only picks the config, in place of the capacity. With `indices` [batch, q_len, top_k], a query attends only to those
    slots of its sequence, and -1 is none. Returns the output, and with `return_softmax_lse` the log-sum-exp
    [batch, heads, q_len] too.
    """
    k_cache, k_scales, k_format = split_cache(k_cache)
    v_cache, v_scales, v_format = split_cache(v_cache)
    left, right = checks.window(window_size)
    if max_seqlen is not None:
        max_seqlen = checks.whole("max_seqlen", max_seqlen)
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        length = checks.count("cache_seqlens", cache_seqlens)
        _check_room(length, k, k_cache, block_table, max_seqlen)
        cache_seqlens = _same_for_all(length, q)
    if indices is not None and _has_rank(q, 4) and not _is_evenly_spaced(q):
        q = q.contiguous()
    shared = (q, k_cache, k_scales, v_cache, v_scales, alibi_slopes, sinks, out, None)
    shared_settings = (k_format, v_format, softmax_scale, causal, left, right, softcap, return_softmax_lse)
    results = (_READING if k is None else _APPENDING).run(
        (*shared, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, block_table, indices),
        (*shared_settings, rotary_interleaved, num_splits, max_seqlen),
    )
    out = results.get("out", out)
    return (out, results["lse"]) if return_softmax_lse else out


def _capacity(k_cache: Tensor, block_table: Tensor | None) -> int:
    return k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])


def _has_rank(tensor: Any, rank: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.ndim == rank


def _is_evenly_spaced(tokens: Tensor) -> bool:
    """Through the whole batch."""
    return 1 in tokens.shape[:2] or tokens.stride(0) == tokens.shape[1] * tokens.stride(1)


def _check_room(length: int, k: Any, k_cache: Any, block_table: Any, max_seqlen: int | None) -> None:
    """Runs on every call, since a length is no part of a signature. Later checks name a tensor of the wrong rank."""
    end = length + (k.shape[1] if _has_rank(k, 4) else 0)
    if _has_rank(k_cache, 4) and (block_table is None or _has_rank(block_table, 2)):
        capacity = _capacity(k_cache, block_table)
        if end > capacity:
            raise InvalidInputError(
                f"the cache has room for {capacity} tokens a sequence, "
                f"but cache_seqlens and the new tokens come to {end}"
            )
    if max_seqlen is not None and end > max_seqlen:
        raise InvalidInputError(f"max_seqlen is {max_seqlen}, but cache_seqlens and the new tokens come to {end}")


def _same_for_all(length: int, q: Tensor) -> Tensor:
    if not isinstance(q, Tensor):
        raise InvalidInputError(f"q must be a tensor, not {type(q).__name__}")
    return torch.full(q.shape[:1], min(length, MAX_SIZE), dtype=torch.int32, device=q.device)
