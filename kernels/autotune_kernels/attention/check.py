"""Holds a call's outputs to the fp32 reference.

The tolerance is twice the error of plain PyTorch in the working dtype, plus one unit in the last place at the output's
largest magnitude. For int8, plain PyTorch rounds the probabilities to 0..127 as the kernel does.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.reference import INT8_MAX, Rows, as_called, attend, query_counts, query_index
from autotune_kernels.op import Check

_SAMPLED_SEQUENCES = 32
_SAMPLED_PROMPTS = 4
_SAMPLED_ROWS = 96
_SCORES_WORTH_SAMPLING = 2**24
"""A problem with fewer scores than this is checked whole."""


def checker(problem: AttentionProblem, call: AttentionCall) -> Callable[[], Check]:
    """Computes the reference now. The result compares `call.out` and `call.lse`, as they then stand, with it."""
    problem = as_called(problem, call)
    chosen = _sample(problem, call)
    is_real = chosen.rows < query_counts(problem, call)[chosen.sequences]
    index = tuple(part.expand_as(is_real)[is_real] for part in query_index(call, chosen))
    out, lse = (result[is_real] for result in attend(problem, call, chosen, torch.float32))
    plain_out, plain_lse = (result[is_real] for result in attend(problem, call, chosen, call.q.dtype))
    plain_out = plain_out.round() if call.out.dtype == torch.int8 else plain_out.to(call.out.dtype)
    out_tolerance = _tolerance(out, plain_out, call.out.dtype)
    lse_tolerance = _tolerance(lse, plain_lse, call.q.dtype if call.q.is_floating_point() else torch.float16)

    def check() -> Check:
        result = Check(_error(call.out, index, out), out_tolerance)
        if call.lse is None or not result.passed:
            return result
        lse_result = Check(_error(call.lse.mT, index, lse), lse_tolerance)
        return result if lse_result.passed else lse_result

    return check


def _sample(problem: AttentionProblem, call: AttentionCall) -> Rows:
    is_small = problem.batch * problem.heads * problem.q_len * problem.seqlen < _SCORES_WORTH_SAMPLING
    device = call.q.device
    sequences = _spread(torch.tensor([problem.batch], device=device), problem.batch, is_small, _SAMPLED_SEQUENCES)[0]
    if problem.is_step:  # its few prompts may be anywhere
        longest = query_counts(problem, call).topk(min(problem.batch, _SAMPLED_PROMPTS)).indices
        sequences = torch.cat([sequences, longest]).unique()
    rows = _spread(query_counts(problem, call)[sequences], problem.q_len, is_small, _SAMPLED_ROWS)
    return Rows(sequences[:, None], rows)


def _spread(sizes: Tensor, largest: int, take_all: bool, count: int) -> Tensor:
    """For each size, indices below it: the first, the last, and random ones, which no tile size can align with."""
    if take_all or largest <= count:
        return torch.arange(largest, device=sizes.device).expand(len(sizes), -1)
    jitter = torch.rand(count, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    fractions = (torch.arange(count, device="cpu") + jitter) / count
    fractions[0], fractions[-1] = 0, 1
    return (fractions.to(sizes.device) * (sizes[:, None] - 1).clamp(min=0)).round().long()


def _distances(actual: Tensor, expected: Tensor) -> Tensor:
    actual = actual.float().reshape(expected.shape)
    return torch.where(actual == expected, 0.0, (actual - expected).abs())  # equal infinities are no error


def _largest(values: Tensor, non_finite: float) -> float:
    return float(values.nan_to_num(non_finite, non_finite).max()) if values.numel() else 0.0


def _tolerance(expected: Tensor, plain: Tensor, dtype: torch.dtype) -> float:
    # Where plain PyTorch overflows, it excuses nothing.
    plain_error = _largest(_distances(plain, expected), non_finite=0.0)
    if dtype == torch.int8:
        return 2 * plain_error + 1
    magnitude = max(_largest(expected.abs(), non_finite=0.0), torch.finfo(dtype).smallest_normal)
    return 2 * plain_error + torch.finfo(dtype).eps * 2.0 ** math.floor(math.log2(magnitude))


def _error(output: Tensor, index: tuple[Tensor, ...], expected: Tensor) -> float:
    """Infinite if any element, sampled or not, is NaN or -128, which stands for NaN in an int8 output."""
    if output.numel():
        lowest = output.amin()
        if lowest < -INT8_MAX if output.dtype == torch.int8 else lowest.isnan():
            return math.inf
    return _largest(_distances(output[index], expected), non_finite=math.inf)
