"""Random inputs for a problem, laid out as real calls have them, so that both want the same binary.

Among thousands of random keys no single one matters, and a kernel could skip a tile unnoticed. So a few keys, at the
edges that kernels get wrong, are planted to score high with every query. Unused slots hold NaN, and unused pages -1.
"""

import dataclasses
import itertools
import math
import random
from typing import Any

import torch
from torch import Tensor

from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.attention.reference import INT8_MAX
from autotune_kernels.attention.step.mix import seqlen_bucket
from autotune_kernels.kv_cache.quantized import QuantizedKV, write_rows
from autotune_kernels.quant.formats import UNQUANTIZED

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
_INTERLEAVE = 32
_INT8_DEVIATION = 24
_INT8_PLANTED_SCORE = 3.5
"""Any higher, and the other keys' probabilities would round to zero."""
_SOFTCAP = 20.0
_CHUNK_ELEMENTS = 2**25


def make_inputs(problem: AttentionProblem, device: str, seed: int) -> AttentionCall:
    """The seed decides the values. The lengths depend on the problem alone, so that its timings compare."""
    sequences = _Sequences(problem, device, seed)
    q, k, v, out = _int8_tensors(sequences) if problem.dtype == "int8" else _float_tensors(sequences)
    return AttentionCall(
        q=q,
        k=k,
        v=v,
        out=out,
        softmax_scale=problem.head_dim**-0.5 / (_INT8_DEVIATION**2 if problem.dtype == "int8" else 1),
        out_factor=2.0 if problem.dtype == "int8" else 1.0,
        softcap=_SOFTCAP if problem.softcap else 0.0,
        indices=sequences.indices() if problem.top_k else None,
        **sequences.length_fields(),
        **_bias_fields(sequences.problem, device, sequences.generator),
    )


def key_counts(problem: AttentionProblem) -> list[int]:
    """The first sequence is full. The others are drawn from even bands of min_seqlen..seqlen, and shuffled."""
    shortest = problem.min_seqlen or problem.seqlen
    draw = random.Random(0)
    band = (problem.seqlen - shortest) / max(problem.batch - 1, 1)
    others = [shortest + round((index + draw.random()) * band) for index in range(problem.batch - 1)]
    draw.shuffle(others)
    return [problem.seqlen, *others]


class _Sequences:
    """Where each sequence's queries and keys lie, and the random values that fill them."""

    def __init__(self, problem: AttentionProblem, device: str, seed: int) -> None:
        self.device, self.is_meta = device, torch.device(device).type == "meta"
        self.generator = None if self.is_meta else torch.Generator(device).manual_seed(seed)
        self.packs_queries = problem.varlen
        self.packs_keys = self.packs_queries and not problem.page_size
        capacity = problem.seqlen
        if problem.is_step:
            self.query_counts, self.key_counts = map(list, zip(*problem.sequences, strict=True))
            longest = max(self.key_counts)
            capacity = capacity if capacity > seqlen_bucket(longest) else longest
            problem = dataclasses.replace(problem, batch=len(self.key_counts), seqlen=longest)
        else:
            self.query_counts, self.key_counts = [problem.q_len] * problem.batch, key_counts(problem)
            if self.packs_queries and problem.q_len <= problem.seqlen:
                self.query_counts = [min(problem.q_len, keys) for keys in self.key_counts]
        self.problem = problem
        self.query_shape = (sum(self.query_counts),) if self.packs_queries else (problem.batch, problem.q_len)
        self.key_shape = (sum(self.key_counts),) if self.packs_keys else (problem.batch, problem.seqlen)
        if page_size := problem.page_size:
            # A step's pool has only the pages in use: its bound may be far above its lengths.
            held = [math.ceil((keys if problem.is_step else capacity) / page_size) for keys in self.key_counts]
            self.key_shape, counts = (sum(held), page_size), self._integers(held)[:, None]
            order = torch.randperm(sum(held), generator=self.generator, device=device)
            entries = torch.arange(math.ceil(capacity / page_size), device=device)
            self.pages = order[counts.cumsum(0) - counts + entries.minimum(counts - 1)]

    def length_fields(self) -> dict[str, Any]:
        problem = self.problem
        fields: dict[str, Any] = {}
        if self.packs_queries:
            fields["cu_seqlens_q"] = self._integers([0, *itertools.accumulate(self.query_counts)])
        if self.packs_keys:
            fields["cu_seqlens_k"] = self._integers([0, *itertools.accumulate(self.key_counts)])
            fields["capacity"] = self.key_shape[0]
        elif problem.phase == "decode" or problem.page_size or problem.q_len < problem.seqlen or problem.min_seqlen:
            fields["seqused_k"] = self._integers(self.key_counts)
        if problem.page_size:
            first_slots = torch.arange(self.pages.shape[1], device=self.device) * problem.page_size
            fields["block_table"] = self.pages.masked_fill(first_slots >= fields["seqused_k"][:, None], -1).int()
        return fields

    def indices(self) -> Tensor:
        """Distinct slots in no order, the planted ones first and last. A sequence with too few also lists -1."""
        problem, top_k = self.problem, self.problem.gathered.seqlen
        if self.is_meta:
            return torch.empty(problem.batch, problem.q_len, top_k, dtype=torch.int32, device=self.device)
        planted, lists = self._planted_slots(), []
        for own, keys in zip(planted, self.key_counts, strict=True):
            ranks = torch.rand(problem.q_len, keys, generator=self.generator, device=self.device)
            slots = ranks.index_fill_(1, own, 2).topk(min(top_k, keys)).indices.int()
            lists.append(torch.nn.functional.pad(slots, (0, top_k - slots.shape[1]), value=-1))
        return torch.stack(lists).roll(-2, dims=-1)

    def draw(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v with a deviation of 1."""
        problem = self.problem
        q = torch.empty(*self.query_shape, problem.heads, problem.head_dim, dtype=dtype, device=self.device)
        k = q.new_empty(*self.key_shape, problem.kv_heads, problem.head_dim)
        v = k[..., : problem.v_head_dim] if problem.latent else k.new_empty(*k.shape[:-1], problem.v_head_dim)
        if not self.is_meta:
            for values in (q, k, v):
                values.normal_(generator=self.generator)
            self._plant(q, k)
            self._spoil_unused(k, v)
        return q, k, v

    def _planted_slots(self) -> Tensor:
        ends = self._integers(self.key_counts).long()[:, None]
        first_query = ends - self._integers(self.query_counts)[:, None]
        edges = [0 * ends, ends // 3, 2 * ends // 3, first_query, first_query + 1, ends - 1]
        if (left := self.problem.reach[0]) != UNBOUNDED:
            edges += [ends - 1 - left, ends - 2 - left]
        return torch.cat(edges, dim=1).clamp(0 * ends, ends - 1)

    def _plant(self, q: Tensor, k: Tensor) -> None:
        problem, slots, left = self.problem, self._planted_slots(), self.problem.reach[0]
        # Each planted key then weighs about a third of all the plain keys that a query sees.
        score = math.log(min(problem.seqlen, problem.gathered.seqlen, math.inf if left == UNBOUNDED else left + 1)) - 1
        if problem.dtype == "int8":
            score = min(score, _INT8_PLANTED_SCORE)
        channels = math.ceil(problem.head_dim / 4)
        q[..., :channels] = 1
        k.flatten(0, -3)[self._rows(slots), :, :channels] = score * problem.head_dim**0.5 / channels

    def _spoil_unused(self, k: Tensor, v: Tensor) -> None:
        if math.prod(self.key_shape) > sum(self.key_counts):
            is_used = torch.zeros(math.prod(self.key_shape), dtype=torch.bool, device=self.device)
            slots = torch.arange(self.problem.seqlen, device=self.device)
            is_used[self._rows(slots.minimum(self._integers(self.key_counts)[:, None] - 1))] = True
            for values in (k, v):
                values.flatten(0, -3).masked_fill_(~is_used[:, None, None], math.nan)

    def _rows(self, slots: Tensor) -> Tensor:
        """From each sequence's slots, [batch, n], to rows of the flattened k."""
        if page_size := self.problem.page_size:
            return self.pages.gather(1, slots // page_size) * page_size + slots % page_size
        sizes = self._integers(self.key_counts if self.packs_keys else [self.problem.seqlen] * self.problem.batch)
        return (sizes.cumsum(0) - sizes)[:, None] + slots

    def _integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def _float_tensors(sequences: _Sequences) -> tuple[Tensor, Tensor | QuantizedKV, Tensor | QuantizedKV, Tensor]:
    problem = sequences.problem
    q, k, v = sequences.draw(DTYPES[problem.dtype])
    out = q.new_empty(*q.shape[:-1], problem.v_head_dim)
    keys = _quantized(k, problem.k_quant)
    return q, keys, keys[..., : problem.v_head_dim] if problem.latent else _quantized(v, problem.v_quant), out


def _quantized(values: Tensor, kv_quant: str) -> Tensor | QuantizedKV:
    """In plain PyTorch, which needs no compiling, and in chunks, which need little memory."""
    if kv_quant == UNQUANTIZED:
        return values
    cache = QuantizedKV.zeros(values.shape, kv_quant, values.device)
    if not values.is_meta:
        axis = int(values.ndim == 4 and values.shape[1] > values.shape[0])
        step = max(1, _CHUNK_ELEMENTS * values.shape[axis] // values.numel())
        for start in range(0, values.shape[axis], step):
            chunk = (*[slice(None)] * axis, slice(start, start + step))
            write_rows(cache, chunk, values[chunk])
    return cache


def _int8_tensors(sequences: _Sequences) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    parts = [
        values.mul_(_INT8_DEVIATION).round_().clamp_(-INT8_MAX, INT8_MAX).to(torch.int8)
        if not values.is_meta
        else torch.empty_like(values, dtype=torch.int8)
        for values in sequences.draw(torch.float16)
    ]
    is_packed = parts[0].shape == parts[1].shape
    if sequences.problem.interleaved:  # stored as [3, heads, dim / 32, tokens, 32]
        stored = [part.unflatten(-1, (-1, _INTERLEAVE)).movedim(0, 2).contiguous() for part in parts]
        stored = [*(torch.stack(stored) if is_packed else stored), torch.empty_like(stored[0])]
        q, k, v, out = (part.movedim(2, 0) for part in stored)
        return q, k, v, out
    q, k, v = torch.stack(parts, dim=2).unbind(2) if is_packed else parts  # stored as [tokens, heads, 3, dim]
    return q, k, v, torch.empty_like(parts[0])


def _bias_fields(problem: AttentionProblem, device: str, generator: torch.Generator | None) -> dict[str, Any]:
    fields = {}
    if problem.sinks:
        noise = torch.randn(problem.heads, generator=generator, device=device)
        fields["sinks"] = (noise + math.log(problem.keys_read)).to(DTYPES[problem.dtype])
    if problem.bias == "alibi":
        slopes = [2 ** (-8 * (head + 1) / problem.heads) for head in range(problem.heads)]
        fields["alibi_slopes"] = torch.tensor(slopes, dtype=torch.float32, device=device).expand(problem.batch, -1)
    if problem.bias == "mask":
        mask = torch.empty(problem.batch, 1, problem.q_len, problem.seqlen, dtype=torch.bool, device=device)
        fields["mask"] = mask.bernoulli_(0.9, generator=generator).expand(-1, problem.heads, -1, -1)
    return fields
