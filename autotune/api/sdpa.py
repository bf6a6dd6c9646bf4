"""`scaled_dot_product_attention`: PyTorch's layout and meaning."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotune.api import checks
from autotune.api.arguments import DEVICE_TYPES, Arguments, Cache, Result, Work, join_cache, split_cache
from autotune.api.function import Function
from autotune.dispatch import runs_kernels, warn_once
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import MAX_HEAD_DIM, MAX_V_HEAD_DIM, AttentionProblem
from autotune_kernels.errors import InvalidInputError, UnsupportedError

# Taken now, so that a program may put our function in its place.
_PYTORCH_SDPA = torch._C._nn.scaled_dot_product_attention


@dataclass
class _SdpaArguments(Arguments):
    FALLS_BACK_TO_PYTORCH = True

    query: Tensor
    key: Tensor
    key_scales: Tensor | None
    value: Tensor
    value_scales: Tensor | None
    attn_mask: Tensor | None
    out: Tensor | None

    key_format: str
    value_format: str
    is_causal: bool
    bottom_right: bool
    scale: float | None
    enable_gqa: bool

    def _caches(self) -> tuple[Cache, Cache]:
        return (
            join_cache(self.key, self.key_scales, self.key_format),
            join_cache(self.value, self.value_scales, self.value_format),
        )

    def check(self) -> None:
        query, (key, value) = self.query, self._caches()
        checks.dtype("query", query, (*checks.FLOATS, torch.float64))
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            if tensor.ndim < 2:
                raise InvalidInputError(f"{name} must be [..., tokens, dim], not of shape {tuple(tensor.shape)}")
            checks.cache(name, tensor, query.dtype)
        if key.shape[-1] != query.shape[-1] or key.shape[-2] != value.shape[-2]:
            raise InvalidInputError(f"key must have query's last dimension and value's tokens: {self._shapes()}")
        scores = (*self._leading_shape(), query.shape[-2], key.shape[-2])
        if self.attn_mask is not None:
            checks.dtype("attn_mask", self.attn_mask, dict.fromkeys([torch.bool, query.dtype, torch.float32]))
            sizes = self.attn_mask.shape
            if len(sizes) > len(scores) or any(
                a not in (1, b) for a, b in zip(sizes[::-1], scores[::-1], strict=False)
            ):
                raise InvalidInputError(f"attn_mask of shape {tuple(sizes)} does not broadcast to {scores}")
        if self.out is not None:
            checks.dtype("out", self.out, [query.dtype])
            checks.shape("out", self.out, (*scores[:-1], value.shape[-1]))

    def _shapes(self) -> str:
        key, value = self._caches()
        return f"query is {tuple(self.query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"

    def _leading_shape(self) -> list[int]:
        """The batch dimensions and the heads, broadcast."""
        leading = list(self.query.shape[:-2])
        for other in (self.key.shape[:-2], self.value.shape[:-2]):
            leading = [1] * (len(other) - len(leading)) + leading
            for axis in range(-len(other), 0):
                is_grouped = axis == -1 and self.enable_gqa
                if other[axis] == leading[axis] or other[axis] == 1:
                    continue
                if leading[axis] == 1 and not is_grouped:
                    leading[axis] = other[axis]
                elif axis != -1:
                    raise InvalidInputError(f"the batch dimensions do not broadcast: {self._shapes()}")
                elif not is_grouped:
                    raise InvalidInputError(f"the heads differ, which needs enable_gqa=True: {self._shapes()}")
                elif other[axis] == 0 or leading[axis] % other[axis]:
                    raise InvalidInputError(f"{leading[axis]} heads do not divide among {other[axis]} KV heads")
        return leading

    def results(self) -> dict[str, Result]:
        if self.out is not None:
            return {}
        query = self.query
        shape = (*self._leading_shape(), query.shape[-2], self._caches()[1].shape[-1])
        # As PyTorch does: a model that transposed its heads out transposes them back for nothing.
        is_token_major = query.ndim == len(shape) == 4 and query.stride(1) < query.stride(2)
        return {"out": Result(shape, query.dtype, (0, 2, 1, 3) if is_token_major else None)}

    def _obstacle(self, out: Tensor) -> str:
        """What keeps this call from our kernels, if anything."""
        if self.query.dtype not in checks.DTYPE_NAMES:
            return f"dtype {self.query.dtype}"
        if out.device.type not in DEVICE_TYPES:
            return f"tensors on {out.device.type}"
        if out.ndim > 4:
            return "more than one batch dimension"
        if not 0 < self.query.shape[-1] <= MAX_HEAD_DIM or out.shape[-1] > MAX_V_HEAD_DIM:
            return f"head sizes {self.query.shape[-1]} and {out.shape[-1]}"
        if self.key.shape[-3:-2] != self.value.shape[-3:-2]:
            return "key and value with different numbers of heads"
        try:
            runs_kernels(out.device)
        except UnsupportedError as error:
            return f"this GPU ({error})"
        return ""

    def _run_in_pytorch(self, out: Tensor, obstacle: str) -> None:
        warn_once(f"autotune hands scaled_dot_product_attention to PyTorch: its kernels do not take {obstacle}")
        key, value = (part if isinstance(part, Tensor) else part.dequantize(out.dtype) for part in self._caches())
        mask, is_causal = self.attn_mask, self.is_causal
        if is_causal and (self.bottom_right or mask is not None):
            q_len, seqlen = self.query.shape[-2], key.shape[-2]
            seen = out.new_ones(q_len, seqlen, dtype=torch.bool).tril(seqlen - q_len if self.bottom_right else 0)
            hidden = False if mask is None or mask.dtype == torch.bool else -torch.inf
            mask, is_causal = seen if mask is None else torch.where(seen, mask, hidden), False
        out.copy_(
            _PYTORCH_SDPA(self.query, key, value, mask, 0.0, is_causal, scale=self.scale, enable_gqa=self.enable_gqa)
        )

    def work(self) -> Work:
        out = self.out
        assert out is not None
        if obstacle := self._obstacle(out):
            return Work(in_pytorch=lambda: self._run_in_pytorch(out, obstacle))
        batch, heads, q_len, v_head_dim = (1, 1, *out.shape)[-4:]
        kv_heads, seqlen = (1, *self.key.shape)[-3:-1]
        head_dim = self.query.shape[-1]

        def token_major(cache: Cache, head_count: int) -> Cache:
            return self.cache_view(cache, lambda rows: rows.expand(batch, head_count, -1, -1).transpose(1, 2))

        def heads_view(tensor: Tensor) -> Tensor:
            return self.view(tensor, lambda rows: rows.expand(batch, heads, q_len, rows.shape[-1]).transpose(1, 2))

        key, value = self._caches()
        mask = self.attn_mask
        call = AttentionCall(
            q=heads_view(self.query),
            k=token_major(key, kv_heads),
            v=token_major(value, kv_heads),
            out=heads_view(out),
            softmax_scale=head_dim**-0.5 if self.scale is None else checks.finite("scale", self.scale),
            mask=None if mask is None else self.view(mask, lambda mask: mask.expand(batch, heads, q_len, seqlen)),
            top_left=bool(self.is_causal) and not self.bottom_right and q_len != seqlen,
        )
        if out.numel() == 0 or seqlen == 0:
            return Work(call=call)
        problem = AttentionProblem.from_fields(
            {
                "dtype": checks.DTYPE_NAMES[out.dtype],
                "batch": batch,
                "heads": heads,
                "kv_heads": kv_heads,
                "q_len": q_len,
                "seqlen": seqlen,
                "head_dim": head_dim,
                "v_head_dim": v_head_dim,
                "k_quant": self.key_format,
                "v_quant": self.value_format,
                "causal": bool(self.is_causal),
                "bias": "none" if mask is None else "mask",
            }
        )
        return Work(call=call, problem=problem)


_FUNCTION = Function("scaled_dot_product_attention", _SdpaArguments, writes=("out",))


def scaled_dot_product_attention(
    query: Tensor,
    key: Cache,
    value: Cache,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` for inference, on [batch, heads, tokens, dim].

    With `is_causal` the first query stands at the first key. What our kernels cannot do, such as fp32, goes to PyTorch
    with one warning.
    """
    checks.no_dropout(dropout_p)
    bottom_right = False
    # torch.nn.attention.bias takes seconds to import. Its CausalBias is a tensor only in name.
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":
        is_causal, bottom_right, attn_mask = True, vars(attn_mask)["variant"].name == "LOWER_RIGHT", None
    if torch.is_autocast_enabled("cuda"):
        query, key, value, attn_mask = map(_autocast, (query, key, value, attn_mask))
    key, key_scales, key_format = split_cache(key)
    value, value_scales, value_format = split_cache(value)
    return _FUNCTION.run(
        (query, key, key_scales, value, value_scales, attn_mask, None),
        (key_format, value_format, is_causal, bottom_right, scale, enable_gqa),
    )["out"]


def _autocast(tensor: Any) -> Any:
    if isinstance(tensor, Tensor) and tensor.is_cuda and tensor.dtype in checks.FLOATS:
        return tensor.to(torch.get_autocast_dtype("cuda"))
    return tensor
