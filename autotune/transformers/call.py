"""One call for all that a model's layer may need: an append with its rotation, padding or a mask, softcap and sinks."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from autotune.api import checks
from autotune.api.append import is_rotated
from autotune.api.arguments import Cache, Result, Work, split_cache
from autotune.api.derivatives import refuse_derivatives
from autotune.api.flash import FlashArguments
from autotune.api.function import Function
from autotune.dispatch import call_counts, warn_once
from autotune_kernels.attention.problem import UNBOUNDED
from autotune_kernels.attention.reference import attention_reference
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.kv_cache.append_call import AppendCall, Queries
from autotune_kernels.kv_cache.append_reference import append_reference

EVERY_KEY = (UNBOUNDED, UNBOUNDED)


@dataclasses.dataclass
class _LayerArguments(FlashArguments):
    INDEX_TENSORS = ("sinks", "starts", "ends", "leftpad")

    new_k: Tensor | None
    new_v: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    leftpad: Tensor | None
    mask: Tensor | None
    rotated_q: Tensor | None = dataclasses.field(init=False, default=None)

    rotates: bool
    top_left: bool
    max_seqlen: int | None

    def __post_init__(self) -> None:
        """Only a cold call pays for these views."""
        checks.rank("q", self.q, "batch, heads, q_len, head_dim")
        self.q = self.view(self.q, _tokens_first)
        if self.new_k is not None and self.new_v is not None:
            self.new_k, self.new_v = self.view(self.new_k, _tokens_first), self.view(self.new_v, _tokens_first)

    def check(self) -> None:
        batch = self.q.shape[0]
        self.check_shared("k", "v", "batch, seqlen, kv_heads, head_dim", batch)
        if self.k.shape[0] != batch:
            raise InvalidInputError(f"q has a batch of {batch}, but k has one of {self.k.shape[0]}")
        for name in ("starts", "ends", "leftpad"):
            checks.indices(name, getattr(self, name), batch)
        if self.new_k is not None and self.new_v is not None:
            for name, new, cache in (("k", self.new_k, self.keys), ("v", self.new_v, self.values)):
                checks.dtype(name, new, [self.q.dtype])
                checks.shape(name, new, (batch, self.new_k.shape[1], *cache.shape[2:]))
        if self.mask is not None:
            checks.dtype("attention_mask", self.mask, (torch.bool, *checks.FLOATS))

    def results(self) -> dict[str, Result]:
        results = super().results()
        if self.rotates and is_rotated(self.k_format):
            results["rotated_q"] = Result(tuple(self.q.shape), self.q.dtype)
        return results

    def work(self) -> Work:
        capacity = self.k.shape[1]
        sizes = {"batch": self.q.shape[0], "q_len": self.q.shape[1], "seqlen": self.max_seqlen or capacity}
        fields: dict[str, Any] = {"seqused_k": self.ends, "cache_leftpad": self.leftpad, "capacity": capacity}
        if self.ends is None and self.starts is not None and self.new_k is not None:
            fields |= {"seqused_k": self.starts, "appended": self.new_k.shape[1]}
        if self.mask is not None:
            sizes["bias"] = "mask"  # type: ignore[assignment]
            fields["mask"] = self.view(self.mask, lambda mask: _expanded(mask, self.q, self.keys))
        q = self.q if self.rotated_q is None else self.rotated_q
        rotates_v = self.rotates and is_rotated(self.v_format)
        work = self.attention(q, sizes, top_left=self.top_left, rotates_out=rotates_v, **fields)
        if self.new_k is not None:
            work.append = self._append(self.new_k, rotates_v)
        return work

    def _append(self, new_k: Tensor, rotates_v: bool) -> AppendCall:
        keys, values = self.keys, self.values
        if self.starts is None:
            first = self.k.shape[1] - new_k.shape[1]
            keys, values = (self.cache_view(cache, lambda rows: rows[:, first:]) for cache in (keys, values))
        return AppendCall(
            k_cache=keys,
            v_cache=values,
            k=new_k,
            v=self.new_v,
            cache_seqlens=self.starts,
            rotates_k=self.rotated_q is not None,
            rotates_v=rotates_v,
            queries=None if self.rotated_q is None else Queries(self.q, self.rotated_q),
        )


# Its op is not said to write K and V: a call that appends is never traced.
_FUNCTION = Function("layer_attention", _LayerArguments, writes=("out", "lse"))


def layer_attention(
    q: Tensor,
    k: Cache,
    v: Cache,
    *,
    softmax_scale: float,
    softcap: float,
    sinks: Tensor | None,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    starts: Tensor | None = None,
    rotates: bool = False,
    window: tuple[int, int] = EVERY_KEY,
    ends: Tensor | None = None,
    leftpad: Tensor | None = None,
    top_left: bool = False,
    max_seqlen: int | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """q, `new_k` and `new_v` are [batch, heads, tokens, dim], as models have them. k, v and the result are [batch,
    tokens, heads, dim], and a mask broadcasts to [batch, heads, q_len, keys].

    `new_k` and `new_v` are first written from each sequence's slot in `starts`, or else into the last slots. A
    sequence's keys lie from `leftpad` to `ends`, which by default are the first slot and the last new token.
    """
    k, k_scales, k_format = split_cache(k)
    v, v_scales, v_format = split_cache(v)
    shared = (q, k, k_scales, v, v_scales, None, sinks, None, None)
    shared_settings = (k_format, v_format, softmax_scale, False, *window, softcap, False)
    own, own_settings = (new_k, new_v, starts, ends, leftpad, mask), (rotates, top_left, max_seqlen)
    if q.dtype == torch.float32:
        return _in_fp32(_Fp32Arguments(*shared, *shared_settings, *own, *own_settings))
    return _FUNCTION.run(shared + own, shared_settings + own_settings, may_trace=new_k is None)["out"]


def _tokens_first(states: Tensor) -> Tensor:
    return states.transpose(1, 2)


def _expanded(mask: Tensor, q: Tensor, k: Cache) -> Tensor:
    scores = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if mask.ndim != 4 or any(size not in (1, whole) for size, whole in zip(mask.shape, scores, strict=True)):
        raise InvalidInputError(f"an attention_mask of shape {tuple(mask.shape)} does not broadcast to {scores}")
    return mask.expand(scores)


class _Fp32Arguments(_LayerArguments):
    def attention(self, q: Tensor, sizes: dict[str, Any], **fields: Any) -> Work:
        """No problem is fp32, and the reference takes its type from the tensors."""
        work = super().attention(q.half(), sizes, **fields)
        return dataclasses.replace(work, call=work.call and dataclasses.replace(work.call, q=q))


def _in_fp32(arguments: _Fp32Arguments) -> Tensor:
    for name, tensor in vars(arguments).items():
        if isinstance(tensor, Tensor):
            refuse_derivatives(name.removeprefix("new_"), tensor)
    warn_once("autotune runs its slow PyTorch reference on an fp32 model: load the model in bfloat16 or float16")
    call_counts["reference"] += 1
    vars(arguments).update({name: result.allocate(arguments.q.device) for name, result in arguments.results().items()})
    work = arguments.work()
    assert work.problem
    assert work.call
    if work.append:
        append_reference(work.append)
    return attention_reference(work.problem, work.call)[0]
