"""`combine_splits` alone, at both ends of each of its tiles."""

import dataclasses

import pytest
import torch

from autotune.dispatch.preparing import gpu_of
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.quant.rotation import hadamard
from autotune_kernels.runtime.launching import run_plan
from tests.kernels.decodes import PORTABLE, config_of


@pytest.mark.ragged
@pytest.mark.parametrize("splits", [2, 8, 9, 32, 33, 64, 65, 128, 129, 256])
@pytest.mark.parametrize(("dim", "rotates"), [(40, False), (64, False), (64, True)])
def test_every_split_counts_by_its_weight(device, splits, dim, rotates):
    sizes = {"batch": 3, "q_len": 1, "heads": 3 if splits <= 8 else 1, "kv_heads": 1, "head_dim": dim, "seqlen": 8192}
    problem = AttentionProblem.from_fields(sizes | {"dtype": "fp16"})
    lse = torch.empty(problem.batch, problem.heads, 1, device=device)
    call = dataclasses.replace(
        ATTENTION.make_inputs(problem, device, 0), num_splits=splits, lse=lse, rotates_out=rotates
    )
    _, combine = ATTENTION.plan(problem, config_of(PORTABLE), call, gpu_of(torch.device(device, 0)).target)

    rows = problem.batch * problem.heads
    sums, maxima = 1 + torch.rand(rows, splits, device=device), 2 * torch.rand(rows, splits, device=device) - 300
    maxima[0, -1] += 200  # beyond what fp32 could sum with another maximum
    shares = torch.randn(rows, splits, dim, device=device)
    outputs = combine.arguments["outputs"]._replace(partials=shares, partial_stats=torch.stack([maxima, sums], -1))
    call.out.fill_(torch.nan)
    run_plan([dataclasses.replace(combine, arguments=combine.arguments | {"outputs": outputs})])

    weights = torch.exp2(maxima.double())
    total_weight = (sums * weights).sum(1)
    expected = (shares * weights[..., None]).sum(1) / total_weight[:, None]
    torch.testing.assert_close(call.out.view(rows, dim), (hadamard(expected) if rotates else expected).half())
    torch.testing.assert_close(lse.view(rows), total_weight.log().float())
