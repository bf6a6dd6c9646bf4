"""One layer's attention in one step of the engine. Imports nothing of vLLM."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import autotune
from autotune.api.append import append_rotated, is_rotated, rotate
from autotune.api.checks import DTYPE_NAMES
from autotune.integrations.vllm.pages import Caches, PageLayout
from autotune_kernels.arithmetic import next_power_of_two
from autotune_kernels.attention.problem import AttentionProblem

_SHORTEST_PACKED_BUCKET = 64


@dataclass
class Step:
    """The attention metadata. vLLM's wrappers of a back end read and replace fields by these names."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    heads: int
    kv_heads: int
    layout: PageLayout
    dtype: torch.dtype
    scale: float
    sliding_window: int | None = None
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None

    def attend(self, q: Tensor, k: Tensor | None, v: Tensor | None, caches: Caches, step: Step, out: Tensor) -> None:
        """Appends k and v first, if they are given."""
        k_format, v_format = self.layout.formats
        q, out = q[: step.num_actual_tokens], out[: step.num_actual_tokens]
        if k is not None and v is not None:
            q = append_rotated(*caches, *with_slots(k, v, step.slot_mapping), q)
        elif is_rotated(k_format):
            q = rotate(q)
        autotune.flash_attn_varlen_func(
            *(q, *caches, step.query_start_loc, None, step.max_query_len, step.max_seq_len),
            block_table=step.block_table,
            seqused_k=step.seq_lens,
            out=out,
            _rotates_out=is_rotated(v_format),
            **self._options(step.causal),
        )

    def encode(self, q: Tensor, k: Tensor, v: Tensor, step: Step, out: Tensor) -> None:
        """With no cache. The sizes go up to their buckets, so that warm-up can meet every problem."""
        q, k, v, out = (tensor[: step.num_actual_tokens] for tensor in (q, k, v, out))
        starts, length = step.query_start_loc, packed_length_bucket(step.max_query_len)
        if empty_sequences := next_power_of_two(len(starts) - 1) - (len(starts) - 1):
            starts = torch.cat([starts, starts[-1:].expand(empty_sequences)])
        autotune.flash_attn_varlen_func(q, k, v, starts, starts, length, length, out=out, **self._options(step.causal))

    def problem(self, causal: bool, **sizes: int | None) -> AttentionProblem:
        k_format, v_format = self.layout.formats
        fields = {
            "dtype": DTYPE_NAMES[self.dtype],
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "head_dim": self.layout.head_dim,
            "v_head_dim": self.layout.v_head_dim,
            "k_quant": k_format,
            "v_quant": v_format,
            "causal": causal,
            "window": self._window(causal),
            "softcap": self.softcap > 0,
            "sinks": self.sinks is not None,
            "bias": "none" if self.alibi_slopes is None else "alibi",
            "varlen": True,
            "latent": self.layout.latent,
        }
        return AttentionProblem.from_fields(fields | sizes)

    def _options(self, causal: bool) -> dict[str, Any]:
        return {
            "softmax_scale": self.scale,
            "causal": causal,
            "window_size": self._window(causal),
            "softcap": self.softcap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
        }

    def _window(self, causal: bool) -> tuple[int, int]:
        reach = -1 if self.sliding_window is None else self.sliding_window - 1
        return reach, 0 if causal else reach


def with_slots(k: Tensor, v: Tensor, slot_mapping: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """vLLM may pad the tokens, the slots or both."""
    tokens = min(k.shape[0], slot_mapping.shape[0])
    return k[:tokens], v[:tokens], slot_mapping[:tokens]


def packed_length_bucket(length: int) -> int:
    return max(next_power_of_two(length), _SHORTEST_PACKED_BUCKET)
