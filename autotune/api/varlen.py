"""`flash_attn_varlen_func`: sequences of many lengths, packed end to end or in pages."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from autotune.api import checks
from autotune.api.arguments import Cache, Work, split_cache
from autotune.api.flash import FlashArguments
from autotune.api.function import Function, Layouts
from autotune_kernels.attention.problem import MAX_SIZE
from autotune_kernels.attention.step.mix import batch_bucket, q_len_bucket, seqlen_bucket, sizes_of
from autotune_kernels.errors import InvalidInputError


@dataclass
class _VarlenArguments(FlashArguments):
    INDEX_TENSORS = ("alibi_slopes", "sinks", "cu_seqlens_q", "cu_seqlens_k", "seqused_k", "block_table")

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor | None
    seqused_k: Tensor | None
    block_table: Tensor | None

    rotates_out: bool
    max_seqlen_q: int
    max_seqlen_k: int

    def check(self) -> None:
        checks.rank("q", self.q, "tokens, heads, head_dim")
        batch = checks.offsets("cu_seqlens_q", self.cu_seqlens_q)
        leading = "tokens" if self.block_table is None else "pages, page_size"
        self.check_shared("k", "v", f"{leading}, kv_heads, head_dim", batch)
        checks.indices("cu_seqlens_k", self.cu_seqlens_k, batch + 1)
        checks.indices("seqused_k", self.seqused_k, batch)
        if self.block_table is not None:
            checks.block_table(self.block_table, batch)
        if self.cu_seqlens_k is None and (self.block_table is None or self.seqused_k is None):
            raise InvalidInputError("cu_seqlens_k may be None only with both block_table and seqused_k")
        checks.count("max_seqlen_q", self.max_seqlen_q)
        checks.count("max_seqlen_k", self.max_seqlen_k)
        if self.max_seqlen_q == 0 and self.q.shape[0]:
            raise InvalidInputError(f"max_seqlen_q is 0, but q has {self.q.shape[0]} tokens")

    def work(self) -> Work:
        sizes = {"batch": self.cu_seqlens_q.shape[0] - 1, "q_len": self.max_seqlen_q, "seqlen": self.max_seqlen_k or 1}
        cu_seqlens_k, capacity = self.cu_seqlens_k, self.k.shape[0]
        if self.block_table is not None:
            page_size, bounds = self.k.shape[1], (self.max_seqlen_q, self.max_seqlen_k)
            capacity = self.block_table.shape[1] * page_size
            q_len, seqlen = _likely_lengths(self.q.shape[0], sizes["batch"], capacity, *bounds)
            sizes |= {"page_size": page_size, "q_len": q_len, "seqlen": seqlen}
            if self.seqused_k is not None:
                cu_seqlens_k = None  # it has nothing left to say, and would make another binary
        return self.attention(
            self.q,
            sizes,
            cu_seqlens_q=self.cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            seqused_k=self.seqused_k,
            block_table=self.block_table,
            capacity=min(capacity, MAX_SIZE),
            rotates_out=self.rotates_out,
        )


def _likely_lengths(tokens: int, batch: int, capacity: int, max_seqlen_q: int, max_seqlen_k: int) -> tuple[int, int]:
    """The most queries and keys in a step's sequences, as far as the host can tell. They only pick a config."""
    # Every call comes through here, and `min` and `max` cost several times what a comparison does.
    mean, q_len = tokens // (batch or 1), max_seqlen_q if max_seqlen_q < tokens else tokens
    return q_len if q_len > mean else mean, (max_seqlen_k or 1) if max_seqlen_k < capacity else capacity


def _free_step_sizes(layouts: Layouts, settings: tuple[Any, ...]) -> tuple[Hashable, Sequence[int]]:
    """An engine's sizes change at every step. What stays is their buckets, and by how much tensors' sizes disagree."""
    q, k, _, _, _, slopes, _, out, lse, cu_seqlens_q, cu_seqlens_k, seqused_k, table = layouts
    (tokens, heads, head_dim), (batch, width), (table_stride, entry_stride) = q[0], table[0], table[1]
    layouts[0], layouts[12] = (heads, head_dim, q[1:]), table[2:]
    layouts[9] = cu_seqlens_q[0][0] - batch, cu_seqlens_q[1:]  # its strides give its rank
    if cu_seqlens_k:
        layouts[10] = cu_seqlens_k[0][0] - batch, cu_seqlens_k[1:]
    if seqused_k:
        layouts[11] = seqused_k[0][0] - batch, seqused_k[1:]
    if slopes and len(slopes[0]) == 2:
        layouts[5] = slopes[0][0] - batch, slopes[0][1], slopes[1:]
    if out:
        rows, out_heads, channels = out[0]
        layouts[7] = rows - tokens, out_heads, channels, out[1:]
    if lse:  # torch.compile allocates it, and passes it in
        layouts[8] = lse[0][0], lse[0][1] - tokens, lse[1][1:], lse[2:]
    max_seqlen_q, max_seqlen_k, lse_stride = settings[-2], settings[-1], lse[1][0] if lse else tokens
    sizes = sizes_of(batch, width, k[0][1], table_stride, lse_stride)
    q_len, seqlen = _likely_lengths(tokens, batch, sizes[1], max_seqlen_q, max_seqlen_k)
    fixed = (
        settings[:-2],
        batch and _batch_bucket(batch),
        _q_len_bucket(q_len),
        seqlen_bucket(seqlen),
        # A dimension of one has no stride to speak of, and Triton specializes on the stride of the log-sum-exp.
        tokens if tokens < 2 else 2,
        width if width < 2 else 2,
        settings[-4] and lse_stride % 16 == 0,
        entry_stride,
        max_seqlen_q > 0,
        max_seqlen_k < 0,
    )
    return fixed, (*sizes, tokens)


_batch_bucket, _q_len_bucket = (functools.lru_cache(4096)(bucket) for bucket in (batch_bucket, q_len_bucket))
_FUNCTION = Function("flash_attn_varlen_func", _VarlenArguments, writes=("out", "lse"))
_STEP = Function(
    "flash_attn_varlen_func_on_pages", _VarlenArguments, writes=("out", "lse"), free_sizes=_free_step_sizes
)


def flash_attn_varlen_func(
    q: Tensor,
    k: Cache,
    v: Cache,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    _rotates_out: bool = False,
) -> Any:
    """Attention of packed sequences, q [tokens, heads, dim] over k and v [tokens, kv_heads, dim], as in flash-attn 2.

    With `block_table`, k and v are [pages, page_size, kv_heads, dim]. `seqused_k` [batch] says how many of each
    sequence's keys count. Returns the output, or with `return_attn_probs` the output, the log-sum-exp [heads, tokens]
    and an empty tensor.
    """
    checks.no_dropout(dropout_p)
    k, k_scales, k_format = split_cache(k)
    v, v_scales, v_format = split_cache(v)
    left, right = checks.window(window_size)
    if type(max_seqlen_q) is not int or type(max_seqlen_k) is not int:
        max_seqlen_q, max_seqlen_k = map(checks.whole, ("max_seqlen_q", "max_seqlen_k"), (max_seqlen_q, max_seqlen_k))
    results = (_FUNCTION if block_table is None else _STEP).run(
        (q, k, k_scales, v, v_scales, alibi_slopes, sinks, out, None,
         cu_seqlens_q, cu_seqlens_k, seqused_k, block_table),
        (k_format, v_format, softmax_scale, causal, left, right, softcap, return_attn_probs,
         _rotates_out, max_seqlen_q, max_seqlen_k),
    )  # fmt: skip
    out = results.get("out", out)
    return (out, results["lse"], q.new_empty(0)) if return_attn_probs else out
