"""Real kernels of fla and Liger, under `autotune run`. Each step is checked against plain PyTorch."""

import sys

import torch
from fla.modules.norm.l2norm import l2norm
from fla.ops.hgrn import fused_recurrent_hgrn
from fla.ops.hgrn.naive import naive_recurrent_hgrn
from liger_kernel.ops.fused_moe import LigerFusedMoEFunction
from liger_kernel.ops.mlp import gemm_swiglu
from torch.nn.functional import logsigmoid, normalize, silu

from autotune.capture import autotuner, heat, summary


def mixture(x, gate_up, down, experts, scores):
    gate, up = torch.einsum("th,tkih->tki", x, gate_up[experts]).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", silu(gate) * up, down[experts], scores)


def results(function, inputs):
    out = result[0] if isinstance(result := function(*inputs), tuple) else result
    leaves = [each for each in inputs if each.requires_grad]
    return [out, *(torch.autograd.grad(out, leaves, out.detach().cos()) if leaves else ())]


def tune(function, reference, *inputs):
    expected, is_first = results(reference, inputs), True
    while is_first or summary.unfinished(summary.events()):
        for found, wanted in zip(results(function, inputs), expected, strict=True):
            torch.testing.assert_close(found, wanted, rtol=0, atol=0.01 * float(wanted.abs().max()))  # TF32
        is_first = False


def random(*shape, requires_grad=True):
    return (torch.randn(shape) / 4).requires_grad_(requires_grad)


if __name__ == "__main__":
    torch.set_default_device(sys.argv[1])
    torch.manual_seed(0)
    heat.ROUNDS_AT_ONCE = 1
    for tuner in autotuner.defined:  # the interpreter is slow
        tuner.configs = tuner.configs[:: max(len(tuner.configs) - 1, 1)]
    tune(fused_recurrent_hgrn, naive_recurrent_hgrn, random(1, 5, 32), logsigmoid(random(1, 5, 32)))
    tune(l2norm, lambda x: normalize(x, dim=-1), random(20, 32))
    experts = torch.tensor([[0], [1], [1], [0], [1]], dtype=torch.int32)
    tune(
        LigerFusedMoEFunction.apply, mixture, random(5, 32), random(2, 64, 32), random(2, 32, 32), experts, random(5, 1)
    )
    tune(
        lambda *inputs: gemm_swiglu(*inputs, 1.0, store_preact=False),
        lambda x, gate, up: silu(x @ gate.T) * (x @ up.T),
        *(random(*shape, requires_grad=False).half() for shape in ((1, 16, 64), (128, 64), (128, 64))),
    )
