"""The two launches of vLLM's `fused_moe_kernel` in an expert layer, as an Op. They share one config."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from autotune.ops.vllm_moe import installed, space
from autotune.ops.vllm_moe.problem import FIELDS, MoeProblem, parse_field
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.op import Check, Config, Launch, Op
from autotune_kernels.runtime.targets import Target

if TYPE_CHECKING:
    import torch

    from autotune.ops.vllm_moe.inputs import MoeInputs


class _VllmMoe:
    name = "vllm-moe"
    key = FIELDS
    own_binaries = 24
    """Each config is a binary of its own, and a quick one to compile."""

    field = staticmethod(parse_field)
    problem_to_json = staticmethod(MoeProblem.to_json)
    describe = staticmethod(MoeProblem.describe)
    kind = staticmethod(MoeProblem.layer)
    flops = staticmethod(MoeProblem.flops)
    bytes_moved = staticmethod(MoeProblem.bytes_moved)
    is_legal = staticmethod(space.is_legal)
    compile_key = staticmethod(space.compile_key)
    estimate = staticmethod(space.estimate)

    def problem_from_json(self, fields: Mapping[str, Any]) -> MoeProblem:
        return MoeProblem.from_fields(fields)

    def distance(self, problem: MoeProblem, other: MoeProblem) -> float:
        return abs(math.log2(problem.tokens / other.tokens))

    def carries_over(self, config: Config, tuned: MoeProblem, problem: MoeProblem, target: Target) -> bool:
        return True

    def space(self, problem: MoeProblem, target: Target) -> Sequence[Config]:
        installed.require_vllm()
        if not space.can_run(problem, target):
            raise UnsupportedError(
                f"vLLM's Triton kernel has no fp8 on {target.arch}, where Marlin runs such experts and reads no file: "
                "only 16-bit experts can be tuned for this card"
            )
        return space.space(problem, target)

    def default_configs(self, problem: MoeProblem, target: Target) -> Sequence[Config]:
        configs = (installed.heuristic_config(problem), space.SMALLEST)
        return [config for config in configs if config and space.is_legal(problem, config, target)]

    def card_configs(self, problem: MoeProblem, card: str) -> Sequence[Config]:
        return [config] if (config := installed.shipped_config(problem, card)) else []

    def variant(self, config: Config) -> str:
        return "fused_moe_kernel"

    def source_hash(self, config: Config) -> str:
        return installed.source_hash()

    def ragged_twin(self, problem: MoeProblem) -> MoeProblem:
        return problem  # any routing is ragged

    def hides_lengths(self, problem: MoeProblem) -> bool:
        return False

    def make_inputs(self, problem: MoeProblem, device: str, seed: int) -> MoeInputs:
        from autotune.ops.vllm_moe.inputs import make_inputs

        return make_inputs(problem, device, seed)

    def rotation(self, tensors: MoeInputs) -> Sequence[MoeInputs]:
        return tensors.under_each_routing()

    def outputs(self, tensors: MoeInputs) -> Sequence[torch.Tensor]:
        return [tensors.up.out, tensors.down.out]

    def checker(self, problem: MoeProblem, tensors: MoeInputs) -> Callable[[], Check]:
        from autotune.ops.vllm_moe.check import checker

        return checker(problem, tensors)

    def plan(self, problem: MoeProblem, config: Config, tensors: MoeInputs, target: Target) -> list[Launch]:
        from autotune.ops.vllm_moe.launcher import launch_of

        routing = tensors.routings[0]
        assignment = routing.assignments[config["BLOCK_SIZE_M"]]
        return [
            launch_of(problem, config, target, tensors.up, assignment, None),
            launch_of(problem, config, target, tensors.down, assignment, routing.weights),
        ]


VLLM_MOE: Op[MoeProblem, MoeInputs] = _VllmMoe()
