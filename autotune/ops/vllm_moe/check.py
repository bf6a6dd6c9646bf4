"""Holds both projections to fp32 PyTorch: a few experts' rows in full, and every row for having been written.

The tolerance is the output dtype's precision at the largest magnitude. It is twice that in fp8, whose tensor cores
keep fewer bits of a sum.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from autotune.ops.vllm_moe.inputs import MoeInputs
from autotune.ops.vllm_moe.launcher import Projection
from autotune.ops.vllm_moe.problem import MoeProblem
from autotune_kernels.op import Check

SAMPLED_EXPERTS = 4


def checker(problem: MoeProblem, inputs: MoeInputs) -> Callable[[], Check]:
    routing = inputs.routings[0]
    slots = routing.slots.cpu()
    active, loads = slots[slots >= 0].unique(return_counts=True)
    places = [*torch.linspace(0, len(active) - 1, SAMPLED_EXPERTS - 1).long().tolist(), int(loads.argmax())]
    routes = {slot: (slots == slot).nonzero().flatten().to(routing.slots.device) for slot in active[places].tolist()}
    sampled, is_local = torch.cat(list(routes.values())), routing.slots >= 0
    up = torch.cat([_product(problem, inputs.up, own // problem.top_k, slot) for slot, own in routes.items()])
    down = torch.cat([_product(problem, inputs.down, own, slot) for slot, own in routes.items()])
    down *= routing.weights.flatten()[sampled, None]
    tolerance = torch.finfo(inputs.up.out.dtype).eps * (1 + problem.is_fp8)

    def error(out: Tensor, expected: Tensor) -> Tensor:
        out = out.flatten(0, 1)
        distance = (out[sampled] - expected).abs().max() / expected.abs().max()
        return distance.where(out.amax(-1).isfinite()[is_local].all(), math.inf)

    def check() -> Check:
        return Check(float(torch.maximum(error(inputs.up.out, up), error(inputs.down.out, down))), tolerance)

    return check


def _product(problem: MoeProblem, projection: Projection, rows: Tensor, slot: int) -> Tensor:
    as_integers = torch.int8 if problem.is_fp8 else torch.int16  # torch cannot index fp8 everywhere
    left = projection.rows.view(as_integers)[rows].view(projection.rows.dtype).float()
    right = projection.weights[slot].float()
    if projection.row_scales is None or projection.weight_scales is None:
        return left @ right.T
    row_scales, weight_scales = projection.row_scales, projection.weight_scales[slot]
    if block := problem.block:
        n, k = right.shape
        row_scales = row_scales[rows].repeat_interleave(block, 1)[:, :k]
        weight_scales = weight_scales.repeat_interleave(block, 0)[:n].repeat_interleave(block, 1)[:, :k]
    return (left * row_scales) @ right.mul_(weight_scales).T
