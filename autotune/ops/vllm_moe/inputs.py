"""Random weights, and several routings over them. No routing finds its weights in the L2 cache.

The weights are one pool of slots, at least one for each expert. Each routing's experts get the slots that follow the
last one's, so that taking the routings in turn is like going from layer to layer.
"""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv

from autotune.ops.vllm_moe.launcher import Assignment, Projection, assign
from autotune.ops.vllm_moe.problem import Matrix, MoeProblem
from autotune.ops.vllm_moe.space import BLOCK_ROWS
from autotune.tuning.timing import rotation_size

MIN_ROUTINGS = 8
SKEW = 0.3
"""Every other routing has favourites: each expert's logits get a bias with this deviation, on noise of deviation 1."""
POOL_IN_L2_CACHES = 8
_DRAWN_AT_ONCE = 2**27
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Routing:
    slots: Tensor
    """For each route, where its expert's weights are. -1 on another rank."""
    weights: Tensor
    assignments: dict[int, Assignment]
    """By the rows in a tile."""


@dataclass(frozen=True)
class MoeInputs:
    """The activation between the projections is the same work under any config, so each has random rows of its own."""

    up: Projection
    down: Projection
    routings: tuple[Routing, ...]
    """A plan takes the first."""

    def under_each_routing(self) -> list["MoeInputs"]:
        return [dataclasses.replace(self, routings=(routing,)) for routing in self.routings]


def make_inputs(problem: MoeProblem, device: str, seed: int) -> MoeInputs:
    kind = torch.device(device).type
    generator = None if kind == "meta" else torch.Generator(device).manual_seed(seed)
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size if kind == "cuda" else 0
    slots = max(problem.local_experts, cdiv(POOL_IN_L2_CACHES * l2_bytes, problem.expert_weights * problem.itemsize))
    count = max(MIN_ROUTINGS, rotation_size(problem.bytes_moved(), 0, l2_bytes, l2_bytes))
    with torch.device(device):
        up, down = (
            _projection(problem, rows, slots, matrix, generator)
            for rows, matrix in zip((problem.tokens, problem.routes), problem.matrices, strict=True)
        )
        return MoeInputs(up, down, _routings(problem, 1 if kind == "meta" else count, slots, generator))


def router_logits(tokens: int, experts: int, skew: float, generator: torch.Generator | None) -> Tensor:
    return torch.randn(tokens, experts, generator=generator) + skew * torch.randn(experts, generator=generator)


def normal(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator | None) -> Tensor:
    """torch cannot draw in fp8, and a 16-bit copy of all the weights might not fit."""
    values = torch.empty(shape, dtype=dtype)
    for part in () if values.is_meta else values.view(-1).split(_DRAWN_AT_ONCE):
        part.copy_(torch.randn(part.shape, dtype=torch.float16, generator=generator))
    return values


def _projection(
    problem: MoeProblem, rows: int, slots: int, matrix: Matrix, generator: torch.Generator | None
) -> Projection:
    def scales(*shape: int) -> Tensor:
        return (0.5 + torch.rand(shape, generator=generator)) / math.sqrt(math.sqrt(matrix.k))

    row_scales = weight_scales = None
    if block := problem.block:
        row_scales = scales(rows, cdiv(matrix.k, block))
        weight_scales = scales(slots, cdiv(matrix.n, block), cdiv(matrix.k, block))
    elif problem.is_fp8:
        row_scales, weight_scales = scales(1), scales(slots)
    dtype = _DTYPES.get(problem.dtype, torch.float8_e4m3fn)
    out = torch.empty(problem.tokens, problem.top_k, matrix.n, dtype=_DTYPES.get(problem.dtype, torch.bfloat16))
    operands = normal((rows, matrix.k), dtype, generator), normal((slots, *matrix), dtype, generator)
    return Projection(*operands, out, row_scales, weight_scales)


def _routings(problem: MoeProblem, count: int, slots: int, generator: torch.Generator | None) -> tuple[Routing, ...]:
    experts = torch.arange(problem.experts, dtype=torch.int32)
    is_local = experts < problem.local_experts
    expert_map = experts.where(is_local, -1) if problem.ep > 1 else None
    routings, next_slot = [], torch.zeros((), dtype=torch.int64)
    for number in range(count):
        logits = router_logits(problem.tokens, problem.experts, SKEW * (number % 2), generator)
        if number == 0:  # the one that is checked must give this rank work
            logits[0, 0] = logits.max() + 1
        chosen = logits.topk(problem.top_k)
        is_active = torch.zeros_like(is_local).index_fill_(0, chosen.indices.flatten(), True) & is_local
        slot_of = ((next_slot + is_active.cumsum(0) - 1) % slots).where(is_local, -1).int()
        next_slot = next_slot + is_active.sum()
        ids, assignments = chosen.indices.int(), {}
        for rows in BLOCK_ROWS:
            own = assign(problem, ids, expert_map, rows)
            # The entries past the last tile are never read, and may hold anything.
            assignments[rows] = own._replace(expert_ids=slot_of[own.expert_ids.clamp(0, problem.experts - 1)])
        routings.append(Routing(slot_of[chosen.indices.flatten()], chosen.values.softmax(-1), assignments))
    return tuple(routings)
