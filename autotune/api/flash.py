"""What flash-attn's three functions have in common."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotune.api import checks
from autotune.api.arguments import Arguments, Cache, Result, Work, join_cache
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import NARROWEST_LATENT, AttentionProblem
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.quant.formats import KV_FORMATS


@dataclass
class FlashArguments(Arguments):
    q: Tensor
    k: Tensor
    k_scales: Tensor | None
    v: Tensor
    v_scales: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    out: Tensor | None
    lse: Tensor | None

    k_format: str
    v_format: str
    softmax_scale: float | None
    causal: bool
    window_left: int
    window_right: int
    softcap: float
    return_lse: bool

    @property
    def keys(self) -> Cache:
        return join_cache(self.k, self.k_scales, self.k_format)

    @property
    def values(self) -> Cache:
        return join_cache(self.v, self.v_scales, self.v_format)

    def check_shared(self, k_name: str, v_name: str, k_dimensions: str, batch: int) -> None:
        """Follows the check of q's rank."""
        q, keys, values = self.q, self.keys, self.values
        checks.dtype("q", q, checks.DTYPE_NAMES)
        for name, cache in ((k_name, keys), (v_name, values)):
            checks.rank(name, cache, k_dimensions)
            checks.cache(name, cache, q.dtype)
        heads, head_dim = q.shape[-2:]
        k_shape, v_shape = keys.shape, values.shape
        if k_shape[-1] != head_dim or head_dim == 0:
            raise InvalidInputError(f"q has head_dim {head_dim} and {k_name} {k_shape[-1]}: they must be one size")
        if v_shape[-1] == 0:
            raise InvalidInputError(f"{v_name} has a head_dim of 0")
        if k_shape[:-1] != v_shape[:-1]:
            raise InvalidInputError(
                f"{k_name} {tuple(k_shape)} and {v_name} {tuple(v_shape)} may differ only in their last dimension"
            )
        if k_shape[-2] == 0 or heads % k_shape[-2]:
            raise InvalidInputError(f"{heads} heads do not divide among {k_shape[-2]} KV heads")
        if self.alibi_slopes is not None:
            checks.dtype("alibi_slopes", self.alibi_slopes, [torch.float32])
            checks.shape("alibi_slopes", self.alibi_slopes, [heads], [batch, heads])
        if self.sinks is not None:
            checks.dtype("sinks", self.sinks, checks.FLOATS)
            checks.shape("sinks", self.sinks, [heads])
        if self.out is not None:
            checks.dtype("out", self.out, [q.dtype])
            checks.shape("out", self.out, (*q.shape[:-1], v_shape[-1]))
            checks.writable("out", self.out)
        if self.lse is not None:
            checks.dtype("lse", self.lse, [torch.float32])
            checks.shape("lse", self.lse, self._lse_shape())

    def deciding_aliases(self) -> list[tuple[str, str]]:
        """Those that make V a view of K's first columns, where the layouts allow that."""
        kv_format, k_dim, v_dim = KV_FORMATS[self.k_format], self.keys.shape[-1], self.values.shape[-1]
        if self.k_format != self.v_format or not kv_format.has_columns or not NARROWEST_LATENT <= v_dim < k_dim:
            return []
        pairs = [("k", "v"), ("k_scales", "v_scales")][: 1 + kv_format.has_blocks]
        return pairs if all(_step_alike(getattr(self, k), getattr(self, v)) for k, v in pairs) else []

    def is_latent(self) -> bool:
        pairs = self.deciding_aliases()
        return bool(pairs) and all(getattr(self, k).data_ptr() == getattr(self, v).data_ptr() for k, v in pairs)

    def results(self) -> dict[str, Result]:
        results = {}
        if self.out is None:
            results["out"] = Result((*self.q.shape[:-1], self.values.shape[-1]), self.q.dtype)
        if self.return_lse and self.lse is None:
            results["lse"] = Result(self._lse_shape(), torch.float32)
        return results

    def _lse_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-3], self.q.shape[-2], self.q.shape[-3])

    def attention(self, q: Tensor, sizes: dict[str, Any], **fields: Any) -> Work:
        """`sizes` are the problem's fields that depend on the layout, and `fields` are the call's."""
        assert self.out is not None
        heads, head_dim = q.shape[-2:]
        scale = head_dim**-0.5 if self.softmax_scale is None else checks.finite("softmax_scale", self.softmax_scale)
        slopes = self.alibi_slopes
        if slopes is not None:
            slopes = self.view(slopes, lambda per_head: per_head.expand(sizes["batch"], heads))
        call = AttentionCall(
            q=q,
            k=self.keys,
            v=self.values,
            out=self.out,
            lse=self.lse,
            softmax_scale=scale,
            softcap=checks.finite("softcap", self.softcap, least=0),
            alibi_slopes=slopes,
            sinks=self.sinks,
            **fields,
        )
        if 0 in (self.out.numel(), self.k.numel(), *sizes.values()):
            return Work(call=call)
        problem = AttentionProblem.from_fields(
            {
                "dtype": checks.DTYPE_NAMES[q.dtype],
                "heads": heads,
                "kv_heads": self.k.shape[-2],
                "head_dim": head_dim,
                "v_head_dim": self.out.shape[-1],
                "k_quant": self.k_format,
                "v_quant": self.v_format,
                "causal": bool(self.causal),
                "window": (self.window_left, self.window_right),
                "softcap": call.softcap > 0,
                "sinks": self.sinks is not None,
                "bias": "none" if slopes is None else "alibi",
                "varlen": q.ndim == 3,
                "latent": self.is_latent(),
                **sizes,
            }
        )
        return Work(call=call, problem=problem)


def _step_alike(k: Tensor, v: Tensor) -> bool:
    """A dimension of one may have any stride, and `unsqueeze` and `view` give V's another than K's."""
    return all(size == 1 or of_k == of_v for size, of_k, of_v in zip(v.shape, k.stride(), v.stride(), strict=True))
