"""The attention function that transformers calls for each layer."""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from autotune.api import checks
from autotune.transformers.call import layer_attention
from autotune.transformers.paged import paged_attention
from autotune.transformers.step import Step
from autotune.transformers.window_mask import WindowMask, additive, leftpad_of
from autotune_kernels.attention.problem import MAX_DECODE_Q_LEN
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.kv_cache.append_call import token_bucket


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
    terms: dict[str, Any] = {
        "softmax_scale": query.shape[-1] ** -0.5 if scaling is None else scaling,
        "softcap": softcap or 0.0,
        "sinks": sinks if s_aux is None else s_aux,
    }
    if type(key) is Step:
        attend = _untraced_over_step if torch.compiler.is_compiling() else _over_step
        return attend(query, key, attention_mask, position_bias, terms), None
    assert isinstance(key, Tensor)
    if query.dtype != value.dtype:  # under autocast, rotary embedding leaves queries and keys in fp32
        query, key = query.to(value.dtype), key.to(value.dtype)
    if "write_index" in kwargs:
        return paged_attention(module, query, key, value, terms, kwargs), None
    q, k, v, mask = query, key.transpose(1, 2), value.transpose(1, 2), attention_mask
    if needs_no_mask(mask, position_bias) and mask.shape[0] == q.shape[0]:
        terms |= {"window": mask.window, "ends": mask.ends, "top_left": mask.top_left}
        return layer_attention(q, k, v, leftpad=leftpad_of(mask, k.shape[1]), **terms), None
    return layer_attention(q, k, v, mask=_built(mask, position_bias), **terms), None


def picks_keys(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("indices") is not None or kwargs.get("block_indices") is not None


def needs_no_mask(mask: Tensor | None, position_bias: Tensor | None) -> TypeGuard[WindowMask]:
    """A mask that the model has read may also have been written to."""
    return isinstance(mask, WindowMask) and mask.built is None and position_bias is None


def _over_step(query: Tensor, step: Step, mask: Tensor | None, bias: Tensor | None, terms: dict[str, Any]) -> Tensor:
    q, k, v, end = query, step.keys, step.values, step.end
    if q.dtype != step.new_values.dtype:
        q = q.to(step.new_values.dtype)
    if needs_no_mask(mask, bias) and (mask.ends is None or mask.shape[-1] == end):
        if q.shape[2] > MAX_DECODE_Q_LEN:  # a prompt's config goes by the tokens held; a decode's serves any length
            terms["max_seqlen"] = min(token_bucket(end), step.capacity)
        terms |= {"window": mask.window, "ends": mask.ends, "top_left": mask.top_left, "starts": step.starts}
        terms["leftpad"] = leftpad_of(mask, end, step.starts, step.new_keys.shape[2])
    else:
        step.shared.reads_host_lengths = True
        terms["mask"] = mask = _built(mask, bias)
        slots = slice(0 if mask is None else max(end - mask.shape[-1], 0), end)
        k, v = k[:, slots], v[:, slots]
    rotates = step.shared.rotates
    out = layer_attention(q, k, v, new_k=step.new_keys, new_v=step.new_values, rotates=rotates, **terms)
    step.finish()
    return out


_untraced_over_step = torch.compiler.disable(_over_step)


def _built(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if isinstance(mask, WindowMask):
        is_traced = torch.compiler.is_compiling() and mask.built is None
        mask = additive(mask.visible(), mask.dtype) if is_traced else mask.build()
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
