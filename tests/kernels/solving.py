"""Holds one config to the op's own reference."""

import torch

from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.runtime.launching import run_plan


def assert_solves(problem, config, call, target, repeats=3):
    check = ATTENTION.checker(problem, call)
    for _ in range(repeats):  # a missing barrier shows only now and then
        for output in ATTENTION.outputs(call):
            output.fill_(torch.nan if output.is_floating_point() else -128)
        run_plan(ATTENTION.plan(problem, config, call, target))
        assert check().passed, f"{problem.describe()}, {config}: {check()}"
