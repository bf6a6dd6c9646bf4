"""Attention as an Op. What needs torch or Triton is imported when it is first used."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from autotune_kernels.attention import space, work
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import MAX_DECODE_Q_LEN, AttentionProblem
from autotune_kernels.attention.step import space as step_space
from autotune_kernels.op import Check, Config, Launch, Op, Resources
from autotune_kernels.runtime.source_hash import hash_package
from autotune_kernels.runtime.targets import Target

if TYPE_CHECKING:
    import torch

_RAGGED_MIX = "3*1:~700+203:1499+0:5+2:1301+77:77+1:1+5:3"


class _Attention:
    name = "attention"

    problem_to_json = staticmethod(AttentionProblem.to_json)
    describe = staticmethod(AttentionProblem.describe)
    kind = staticmethod(AttentionProblem.kind)
    distance = staticmethod(AttentionProblem.distance)
    flops = staticmethod(work.flops)
    bytes_moved = staticmethod(work.bytes_moved)

    def problem_from_json(self, fields: Mapping[str, Any]) -> AttentionProblem:
        return AttentionProblem.from_fields(fields)

    def space(self, problem: AttentionProblem, target: Target) -> Sequence[Config]:
        return (step_space.space if problem.is_step else space.space)(problem.gathered, target)

    def is_legal(self, problem: AttentionProblem, config: Config, target: Target) -> bool:
        return (step_space.is_legal if problem.is_step else space.is_legal)(problem.gathered, config, target)

    def default_configs(self, problem: AttentionProblem, target: Target) -> Sequence[Config]:
        return (step_space.default_configs if problem.is_step else space.default_configs)(problem.gathered, target)

    def carries_over(self, config: Config, tuned: AttentionProblem, problem: AttentionProblem, target: Target) -> bool:
        return (step_space.carries_over if problem.is_step else space.carries_over)(
            config, tuned.gathered, problem.gathered
        )

    def estimate(self, problem: AttentionProblem, config: Config, target: Target, resources: Resources) -> float:
        return (step_space.estimate if problem.is_step else space.estimate)(problem.gathered, config, target, resources)

    def compile_key(self, problem: AttentionProblem, config: Config) -> Hashable:
        if problem.top_k:
            return space.compile_key(problem.gathered, config), problem.page_size
        return (step_space.compile_key if problem.is_step else space.compile_key)(problem, config)

    def variant(self, config: Config) -> str:
        return (step_space.kernels_of if "short" in config else space.kernels_of)(config)

    def source_hash(self, config: Config) -> str:
        return hash_package()

    def ragged_twin(self, problem: AttentionProblem) -> AttentionProblem:
        if problem.is_step:
            return problem.replace(mix=_RAGGED_MIX, batch=None, q_len=None, seqlen=None)
        seqlen = (problem.seqlen - 14 if problem.seqlen > 2 * MAX_DECODE_Q_LEN else problem.seqlen) | 1
        q_len = problem.q_len
        if problem.q_len == problem.seqlen:
            q_len = min(seqlen, MAX_DECODE_Q_LEN) if problem.phase == "decode" else seqlen
        elif problem.phase == "prefill":
            q_len = max(problem.q_len - 22, MAX_DECODE_Q_LEN) | 1
        is_ragged = problem.batch > 1 and (problem.phase == "decode" or problem.varlen or problem.min_seqlen)
        return problem.replace(seqlen=seqlen, q_len=q_len, min_seqlen=1 if is_ragged else None)

    def hides_lengths(self, problem: AttentionProblem) -> bool:
        has_real_lengths = problem.bias == "mask" or problem.min_seqlen or problem.top_k
        return problem.phase == "decode" and problem.batch > 1 and not has_real_lengths

    def make_inputs(self, problem: AttentionProblem, device: str, seed: int) -> AttentionCall:
        from autotune_kernels.attention.inputs import make_inputs

        return make_inputs(problem, device, seed)

    def outputs(self, tensors: AttentionCall) -> Sequence[torch.Tensor]:
        return [tensors.out] if tensors.lse is None else [tensors.out, tensors.lse]

    def checker(self, problem: AttentionProblem, tensors: AttentionCall) -> Callable[[], Check]:
        from autotune_kernels.attention.check import checker

        return checker(problem, tensors)

    def plan(self, problem: AttentionProblem, config: Config, tensors: AttentionCall, target: Target) -> list[Launch]:
        from autotune_kernels.attention.plan import plan_attention

        return plan_attention(problem, config, tensors, target)


ATTENTION: Op[AttentionProblem, AttentionCall] = _Attention()
