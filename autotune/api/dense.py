"""`flash_attn_func`: a batch of sequences of one length."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from autotune.api import checks
from autotune.api.arguments import Cache, Work, split_cache
from autotune.api.flash import FlashArguments
from autotune.api.function import Function
from autotune_kernels.errors import InvalidInputError


@dataclass
class _DenseArguments(FlashArguments):
    INDEX_TENSORS = ("alibi_slopes", "sinks")

    def check(self) -> None:
        checks.rank("q", self.q, "batch, q_len, heads, head_dim")
        self.check_shared("k", "v", "batch, seqlen, kv_heads, head_dim", self.q.shape[0])
        if self.k.shape[0] != self.q.shape[0]:
            raise InvalidInputError(f"q has a batch of {self.q.shape[0]}, but k has one of {self.k.shape[0]}")

    def work(self) -> Work:
        return self.attention(self.q, {"batch": self.q.shape[0], "q_len": self.q.shape[1], "seqlen": self.k.shape[1]})


_FUNCTION = Function("flash_attn_func", _DenseArguments, writes=("out", "lse"))


def flash_attn_func(
    q: Tensor,
    k: Cache,
    v: Cache,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Attention of q [batch, q_len, heads, dim] over k and v [batch, seqlen, kv_heads, dim], as in flash-attn 2.

    The last query stands at the last key. Returns the output, or with `return_attn_probs` the output, the log-sum-exp
    [batch, heads, q_len] and an empty tensor. Results are deterministic whatever `deterministic` says.
    """
    checks.no_dropout(dropout_p)
    k, k_scales, k_format = split_cache(k)
    v, v_scales, v_format = split_cache(v)
    left, right = checks.window(window_size)
    results = _FUNCTION.run(
        (q, k, k_scales, v, v_scales, alibi_slopes, sinks, out, None),
        (k_format, v_format, softmax_scale, causal, left, right, softcap, return_attn_probs),
    )
    out = results.get("out", out)
    return (out, results["lse"], q.new_empty(0)) if return_attn_probs else out
