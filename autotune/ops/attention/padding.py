"""A call's sequences as the rectangular batch that SDPA and FlexAttention take."""

from dataclasses import dataclass

import torch
from torch import Tensor

from autotune.ops.attention.refusals import plain_tensors
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.attention.reference import key_bounds, query_counts


@dataclass(frozen=True)
class PaddedBatch:
    """q, k and v are [batch, heads, tokens, dim]. Padding is zero, and keys that no query sees are cut off."""

    problem: AttentionProblem
    q: Tensor
    k: Tensor
    v: Tensor
    query_counts: Tensor
    key_counts: Tensor
    is_packed: bool

    @classmethod
    def of(cls, problem: AttentionProblem, call: AttentionCall) -> "PaddedBatch":
        q, k, v = plain_tensors(call)
        queries, keys = query_counts(problem, call), key_bounds(problem, call)[1]
        is_packed = call.cu_seqlens_q is not None
        if is_ragged(problem):
            q, k, v = _padded(q, queries, problem.q_len), *(_padded(part, keys, problem.seqlen) for part in (k, v))
        else:
            if is_packed:
                q, k, v = (part.unflatten(0, (problem.batch, -1)) for part in (q, k, v))
            if call.mask is None:
                k, v = k[:, -problem.keys_read :], v[:, -problem.keys_read :]
                keys = keys.clamp(max=problem.keys_read)
        return cls(problem, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), queries, keys, is_packed)

    def offset(self, sequence: Tensor, query: Tensor, key: Tensor) -> Tensor:
        """How far the key lies after the query's own position."""
        return key - query - (self.key_counts[sequence] - self.query_counts[sequence])

    def sees(self, sequence: Tensor, query: Tensor, key: Tensor) -> Tensor:
        left, right = self.problem.reach
        seen = key < self.key_counts[sequence]
        if left != UNBOUNDED:
            seen = seen & (self.offset(sequence, query, key) >= -left)
        if right != UNBOUNDED:
            seen = seen & (self.offset(sequence, query, key) <= right)
        return seen

    def visibility(self) -> Tensor:
        """[batch, 1, queries, keys], with a size of 1 wherever that will do."""
        sizes = (self.problem.batch if is_ragged(self.problem) else 1, 1, self.q.shape[2], self.k.shape[2])
        sequence, _, query, key = (
            torch.arange(size, dtype=torch.int32, device=self.q.device).view(-1, *[1] * (3 - axis))
            for axis, size in enumerate(sizes)
        )
        return self.sees(sequence, query, key)

    def unpack(self, out: Tensor) -> Tensor:
        out = out.transpose(1, 2)
        return out[_is_real(self.query_counts, out.shape[1])] if self.is_packed else out


def is_ragged(problem: AttentionProblem) -> bool:
    return problem.min_seqlen is not None and problem.batch > 1  # the first sequence is always full


def _is_real(counts: Tensor, longest: int) -> Tensor:
    return torch.arange(longest, device=counts.device) < counts[:, None]


def _padded(rows: Tensor, counts: Tensor, longest: int) -> Tensor:
    is_real = _is_real(counts, longest)
    if rows.ndim == 4:
        return rows.masked_fill(~is_real[..., None, None], 0)
    padded = rows.new_zeros(len(counts), longest, *rows.shape[1:])
    padded[is_real] = rows
    return padded
