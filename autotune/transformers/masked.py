"""Attention under any mask, with softcap and sinks, which no function of flash-attn or PyTorch combines."""

import dataclasses

import torch
from torch import Tensor

from autotune.api import checks
from autotune.api.arguments import Cache, Work, split_cache
from autotune.api.derivatives import refuse_derivatives
from autotune.api.flash import FlashArguments
from autotune.api.function import Function
from autotune.dispatch import call_counts, warn_once
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.attention.reference import attention_reference
from autotune_kernels.errors import InvalidInputError


@dataclasses.dataclass
class _MaskedArguments(FlashArguments):
    INDEX_TENSORS = ("sinks",)

    mask: Tensor | None

    def check(self) -> None:
        checks.rank("q", self.q, "batch, q_len, heads, head_dim")
        self.check_shared("k", "v", "batch, seqlen, kv_heads, head_dim", self.q.shape[0])
        if self.k.shape[0] != self.q.shape[0]:
            raise InvalidInputError(f"q has a batch of {self.q.shape[0]}, but k has one of {self.k.shape[0]}")
        if self.mask is not None:
            checks.dtype("attention_mask", self.mask, (torch.bool, *checks.FLOATS))

    def work(self) -> Work:
        sizes = {"batch": self.q.shape[0], "q_len": self.q.shape[1], "seqlen": self.k.shape[1]}
        if self.mask is None:
            return self.attention(self.q, sizes)
        mask = self.view(self.mask, lambda mask: _expanded(mask, self.q, self.keys))
        return self.attention(self.q, {**sizes, "bias": "mask"}, mask=mask)


_FUNCTION = Function("masked_attention", _MaskedArguments, writes=("out", "lse"))


def masked_attention(
    q: Tensor,
    k: Cache,
    v: Cache,
    mask: Tensor | None,
    *,
    softmax_scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """q, k and v are [batch, tokens, heads, dim]. The mask broadcasts to [batch, heads, q_len, keys]."""
    if q.dtype == torch.float32:
        return _in_fp32(q, k, v, mask, softmax_scale, softcap, sinks)
    k, k_scales, k_format = split_cache(k)
    v, v_scales, v_format = split_cache(v)
    return _FUNCTION.run(
        (q, k, k_scales, v, v_scales, None, sinks, None, None, mask),
        (k_format, v_format, softmax_scale, False, UNBOUNDED, UNBOUNDED, softcap, False),
    )["out"]


def _expanded(mask: Tensor, q: Tensor, k: Cache) -> Tensor:
    scores = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if mask.ndim != 4 or any(size not in (1, whole) for size, whole in zip(mask.shape, scores, strict=True)):
        raise InvalidInputError(f"an attention_mask of shape {tuple(mask.shape)} does not broadcast to {scores}")
    return mask.expand(scores)


def _in_fp32(
    q: Tensor, k: Cache, v: Cache, mask: Tensor | None, scale: float, softcap: float, sinks: Tensor | None
) -> Tensor:
    for name, tensor in {"q": q, "k": k, "v": v, "attention_mask": mask, "sinks": sinks}.items():
        if isinstance(tensor, Tensor):
            refuse_derivatives(name, tensor)
    warn_once("autotune runs its slow PyTorch reference on an fp32 model: load the model in bfloat16 or float16")
    call_counts["reference"] += 1
    batch, q_len, heads, head_dim = q.shape
    _, seqlen, kv_heads, v_head_dim = v.shape
    sizes = {"batch": batch, "q_len": q_len, "seqlen": seqlen, "heads": heads, "kv_heads": kv_heads}
    problem = AttentionProblem.from_fields({**sizes, "head_dim": head_dim, "v_head_dim": v_head_dim, "causal": False})
    out = q.new_empty(batch, q_len, heads, v_head_dim)
    mask = None if mask is None else _expanded(mask, q, k)
    call = AttentionCall(q=q, k=k, v=v, out=out, softmax_scale=scale, softcap=softcap, mask=mask, sinks=sinks)
    return attention_reference(problem, call)[0]
