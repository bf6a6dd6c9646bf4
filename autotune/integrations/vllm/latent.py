"""An MLA layer's attention, on a cache of latents that all heads share. Imports nothing of vLLM.

Decodes, drafts and short chunks attend to the cache as it is, with queries that have absorbed K's projection. For a
longer chunk it is cheaper to decompress its sequence's keys and values, for one call on packed sequences.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

import autotune
from autotune.api.append import append_rotated, is_rotated, rotate
from autotune.api.arguments import Cache
from autotune.integrations.vllm.attention import Layer, Step, packed_length_bucket, with_slots
from autotune.integrations.vllm.pages import Caches, PageLayout
from autotune_kernels.arithmetic import ceil_div, next_power_of_two
from autotune_sweeps.engines import MOST_DECOMPRESSED_KEYS

KEY_MULTIPLE = 128
"""Of the keys that are decompressed together, so that calls have few layouts."""
_DEQUANTIZING_BYTES = 16
"""For each channel of a latent: its codes, and PyTorch's copies in fp32."""

Projection = Callable[[Tensor], Tensor]
"""From latents [tokens, rank] to each head's key, less its rotary part, and value."""


@dataclass(frozen=True)
class Pass:
    """Some chunks' attention to as many of their keys as are decompressed at once."""

    pages: Tensor
    offsets: Tensor
    """With `pages`, where each key lies in the latent cache."""
    query_starts: Tensor
    key_starts: Tensor
    q_len: int
    seqlen: int
    """It, `q_len` and the batch go up to their buckets, so that warm-up can meet every problem."""
    causal: bool


class Chunks(NamedTuple):
    """Consecutive chunks of prompts. Only one that is alone has several passes."""

    tokens: slice
    passes: list[Pass]


@dataclass(frozen=True, eq=False)
class LatentLayer:
    absorbed: Layer
    head_dim: int
    v_head_dim: int
    """With `head_dim`, the sizes of a decompressed head."""

    @cached_property
    def decompressed(self) -> Layer:
        own, layout = self.absorbed, PageLayout("auto", self.head_dim, self.v_head_dim)
        return Layer(heads=own.heads, kv_heads=own.heads, layout=layout, dtype=own.dtype, scale=own.scale)

    @property
    def rank(self) -> int:
        return self.absorbed.layout.v_head_dim

    @property
    def rotary_dim(self) -> int:
        return self.absorbed.layout.head_dim - self.rank

    @property
    def projected_dim(self) -> int:
        return self.head_dim - self.rotary_dim + self.v_head_dim

    @property
    def bytes_for_a_key(self) -> int:
        """The most that decompressing holds. A key may be a query too, with a sum and a pass's output in fp32."""
        for_a_head = (self.projected_dim + self.head_dim) * self.absorbed.dtype.itemsize + 2 * 4 * self.v_head_dim
        return self.absorbed.heads * for_a_head + self.absorbed.layout.head_dim * _DEQUANTIZING_BYTES

    def append(self, latents: Tensor, rotary: Tensor, caches: Caches, slot_mapping: Tensor) -> None:
        """Takes [tokens, 1, dim]. A row's two parts pass for K and V, so one launch writes both."""
        rows, values = caches
        append_rotated(values, rows[..., self.rank :], *with_slots(latents, rotary, slot_mapping), None)

    def attend_absorbed(self, q: Tensor, caches: Caches, step: Step) -> Tensor:
        out = q.new_empty(*q.shape[:2], self.rank)
        self.absorbed.attend(q, None, None, caches, step, out)
        return out

    def attend_decompressed(
        self, q: Tensor, caches: Caches, chunks: Sequence[Chunks], project: Projection, out: Tensor
    ) -> None:
        for tokens, passes in chunks:
            if len(passes) == 1:
                self._attend(q[tokens], caches[0], passes[0], project, out[tokens], return_lse=False)
                continue
            total = q.new_zeros(out[tokens].shape, dtype=torch.float32)
            total_lse = torch.full_like(total[..., :1], -torch.inf)
            for each in passes:
                _, lse, _ = self._attend(q[tokens], caches[0], each, project, out[tokens], return_lse=True)
                lse = lse.T[..., None]
                total.lerp_(out[tokens].float(), torch.sigmoid(lse - total_lse))
                total_lse = torch.logaddexp(total_lse, lse)
            out[tokens] = total

    def read(self, cache: Cache, pages: Tensor, offsets: Tensor) -> Tensor:
        """Rows [tokens, 1, dim] of the cache, in 16 bits and turned back."""
        rows = cache[pages, offsets]
        if isinstance(rows, Tensor):
            return rows
        values = rows.dequantize(self.absorbed.dtype)
        return rotate(values) if is_rotated(rows.format) else values

    def heads_of(self, projected: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        """K and V, from a `Projection`'s result and the keys' rotary parts [tokens, 1, dim]."""
        heads = projected.view(-1, self.absorbed.heads, self.projected_dim)
        k, split = heads.new_empty(*heads.shape[:2], self.head_dim), self.head_dim - self.rotary_dim
        k[..., :split], k[..., split:] = heads[..., :split], rotary
        return k, heads[..., split:]

    def attend_packed(self, q: Tensor, k: Tensor, v: Tensor, part: Pass, out: Tensor, return_lse: bool) -> Any:
        lengths = (part.query_starts, part.key_starts, part.q_len, part.seqlen)
        return autotune.flash_attn_varlen_func(
            *(q, k, v, *lengths),
            softmax_scale=self.absorbed.scale,
            causal=part.causal,
            return_attn_probs=return_lse,
            out=out,
        )

    def _attend(self, q: Tensor, cache: Cache, part: Pass, project: Projection, out: Tensor, return_lse: bool) -> Any:
        rows = self.read(cache, part.pages, part.offsets)
        k, v = self.heads_of(project(rows[:, 0, : self.rank]), rows[..., self.rank :])
        return self.attend_packed(q, k, v, part, out, return_lse)


def keys_at_once(sequences: int, tokens: int, context: int) -> int:
    """How many are decompressed together, for an engine with these limits. A chunk's own keys always fit."""
    return _padded(max(min(MOST_DECOMPRESSED_KEYS, sequences * context), tokens))


class _Span(NamedTuple):
    """A sequence's queries, on its keys [first, end)."""

    row: int
    queries: int
    first: int
    end: int


def plan_chunks(
    queries: Sequence[int], keys: Sequence[int], block_table: Tensor, page_size: int, most_keys: int
) -> list[Chunks]:
    """Once for a step, and all its layers. It does not wait for the device."""
    plan, start = [], 0
    for spans in _batches(queries, keys, most_keys):
        if (end := spans[0].end) <= most_keys:
            passes = [_pass(spans, block_table, page_size, causal=True)]
        else:  # its own keys are all in the last `most_keys`, and every query sees the others
            parts = (spans[0]._replace(first=max(stop - most_keys, 0), end=stop) for stop in range(end, 0, -most_keys))
            passes = [_pass([part], block_table, page_size, causal=part.end == end) for part in parts]
        plan.append(Chunks(slice(start, start := start + sum(span.queries for span in spans)), passes))
    return plan


def _batches(queries: Sequence[int], keys: Sequence[int], most_keys: int) -> Iterator[list[_Span]]:
    batch: list[_Span] = []
    held = 0
    for row, (count, end) in enumerate(zip(queries, keys, strict=True)):
        if count == 0:  # padding
            continue
        if batch and held + end > most_keys:
            yield batch
            batch, held = [], 0
        batch.append(_Span(row, count, 0, end))
        held += end
    if batch:
        yield batch


def _pass(spans: Sequence[_Span], block_table: Tensor, page_size: int, causal: bool) -> Pass:
    def uploaded(values: Tensor) -> Tensor:
        return values.pin_memory().to(block_table.device, non_blocking=True) if block_table.is_cuda else values

    def starts(counts: list[int]) -> Tensor:
        empty = [0] * (next_power_of_two(len(counts)) - len(counts))
        return uploaded(torch.tensor([0, *itertools.accumulate(counts + empty)], dtype=torch.int32, device="cpu"))

    queries, keys = [span.queries for span in spans], [span.end - span.first for span in spans]
    runs = [(span.row, torch.arange(span.first, span.end, device="cpu")) for span in spans]
    places = torch.cat([torch.stack([torch.full_like(slots, row), slots]) for row, slots in runs], 1)
    # The last key fills it up: an unused slot may hold anything, and fp8 layers scale by all their inputs.
    rows, slots = uploaded(torch.cat([places, places[:, -1:].expand(2, _padded(sum(keys)) - sum(keys))], 1))
    return Pass(
        pages=block_table[rows, slots // page_size].long(),
        offsets=slots % page_size,
        query_starts=starts(queries),
        key_starts=starts(keys),
        q_len=packed_length_bucket(max(queries)),
        seqlen=packed_length_bucket(max(*queries, *keys)),
        causal=causal,
    )


def _padded(keys: int) -> int:
    return ceil_div(keys, KEY_MULTIPLE) * KEY_MULTIPLE
