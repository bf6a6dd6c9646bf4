"""The attention function that transformers calls for each layer."""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from autotune.api import checks
from autotune.api.arguments import Cache
from autotune.api.kvcache import flash_attn_with_kvcache
from autotune.transformers.layer import Step
from autotune.transformers.masked import masked_attention
from autotune.transformers.masks import WindowMask
from autotune_kernels.errors import UnsupportedError


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | Step,
    value: Any,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim] and returns [batch, tokens, heads, dim].

    As in eager attention, the mask alone says what a query sees, and no mask hides nothing. `is_causal` is missing or
    wrong in some encoders, and `make_mask` never leaves causality to it.
    """
    checks.no_dropout(dropout)
    if picks_keys(kwargs):
        raise UnsupportedError(f"{type(module).__name__} picks its keys by index, which autotune's kernels cannot do")
    q = query.transpose(1, 2)
    dtype = key.new_values.dtype if isinstance(key, Step) else value.dtype
    if q.dtype != dtype:  # under autocast, rotary embedding leaves queries and keys in fp32
        q, key = q.to(dtype), key.to(dtype)
    terms: dict[str, Any] = {
        "softmax_scale": q.shape[-1] ** -0.5 if scaling is None else scaling,
        "softcap": softcap or 0.0,
        "sinks": sinks if s_aux is None else s_aux,
    }

    mask = attention_mask
    if needs_no_mask(mask, position_bias) and dtype != torch.float32:
        out = _window_attention(q, key, value, mask, terms)
    else:
        if isinstance(mask, WindowMask):
            mask = mask.build()
        k, v = _keys_under(mask, key, value)
        out = masked_attention(q, k, v, _with_bias(mask, position_bias), **terms)
    if isinstance(key, Step):
        key.layer.finish_step()
    return out, None


def picks_keys(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("indices") is not None or kwargs.get("block_indices") is not None


def needs_no_mask(mask: Tensor | None, position_bias: Tensor | None) -> TypeGuard[WindowMask]:
    """A mask that the model has read may also have been written to."""
    return isinstance(mask, WindowMask) and mask.built is None and position_bias is None


def _window_attention(q: Tensor, key: Tensor | Step, value: Any, mask: WindowMask, terms: dict[str, Any]) -> Tensor:
    k = v = starts = None
    if isinstance(key, Step):
        k_cache, v_cache, key_count = key.keys, key.values, key.end
        k, v, starts = key.new_keys, key.new_values, key.starts
    else:
        k_cache, v_cache, key_count = key.transpose(1, 2), value.transpose(1, 2), key.shape[2]
    out: Tensor = flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        cache_seqlens=starts,
        cache_leftpad=mask.leftpad(key_count),
        window_size=mask.window,
        **terms,
    )
    return out


def _keys_under(mask: Tensor | None, key: Tensor | Step, value: Any) -> tuple[Cache, Cache]:
    """The keys and values that the mask's columns stand for, as [batch, tokens, heads, dim]."""
    if not isinstance(key, Step):
        return key.transpose(1, 2), value.transpose(1, 2)
    key.append()
    slots = slice(0 if mask is None else max(key.end - mask.shape[-1], 0), key.end)
    return key.keys[:, slots], key.values[:, slots]


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
