"""Attention as an Op. What needs torch or Triton is imported when it is first used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

from autotune_kernels.attention import space, work
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.estimate import estimate_cycles
from autotune_kernels.attention.neighbours import carries_over
from autotune_kernels.attention.problem import MAX_DECODE_Q_LEN, AttentionProblem
from autotune_kernels.attention.schedule.tiling import (
    HOPPER,
    HOPPER_TRANSPOSED,
    SLICED,
    TILED,
    TRANSPOSED,
    register_limit,
    uses_stream_k,
)
from autotune_kernels.op import Check, Config, Launch, Op
from autotune_kernels.runtime.source_hash import hash_sources
from autotune_kernels.runtime.targets import Target

if TYPE_CHECKING:
    import torch

# Scheduling, like the plan, only deals out the work, and is in no hash.
_SHARED_SOURCES = (
    *(f"common/{name}" for name in ("addressing", "epilogue", "kv_loading", "masking", "softmax", "staging")),
    "../quant/dequantize",
    "../runtime/numerics",
)
_COPYING_SOURCES = ("decode/work_tile", "decode/kv_copy")
_DECODE_SOURCES = ("decode/pipeline", "decode/page_lookahead", *_COPYING_SOURCES)
_SM90_SWAP_AB_SOURCES = ("kernel", "producer", "handover", "keys", "queries", "pv_consumer", "qk_consumer")
_VARIANT_SOURCES = {
    TILED: ("portable/kernel",),
    HOPPER: ("sm90/prefill", "schedule/persistent", "sm90/tma_producer", "sm90/rings"),
    TRANSPOSED: ("decode/swap_ab", *_DECODE_SOURCES),
    SLICED: ("decode/warp_split", *_DECODE_SOURCES),
    HOPPER_TRANSPOSED: (*(f"sm90/swap_ab/{name}" for name in _SM90_SWAP_AB_SOURCES), "sm90/rings", *_COPYING_SOURCES),
}


class _Attention:
    name = "attention"

    problem_to_json = staticmethod(AttentionProblem.to_json)
    describe = staticmethod(AttentionProblem.describe)
    kind = staticmethod(AttentionProblem.kind)
    distance = staticmethod(AttentionProblem.distance)
    carries_over = staticmethod(carries_over)
    is_legal = staticmethod(space.is_legal)
    default_configs = staticmethod(space.default_configs)
    flops = staticmethod(work.flops)
    bytes_moved = staticmethod(work.bytes_moved)
    estimate = staticmethod(estimate_cycles)

    def problem_from_json(self, fields: Mapping[str, Any]) -> AttentionProblem:
        return AttentionProblem.from_fields(fields)

    def space(self, problem: AttentionProblem, target: Target) -> Sequence[Config]:
        return space.space(problem, target)

    def compile_key(self, problem: AttentionProblem, config: Config) -> Hashable:
        # Test inputs come with lengths on the device unless they are a plain prompt.
        has_lengths = problem.phase == "decode" or problem.q_len < problem.seqlen or problem.min_seqlen is not None
        layout = (problem.group_size, problem.page_size, has_lengths and not problem.varlen)
        schedule = (uses_stream_k(problem, config), register_limit(problem, config))
        return (*sorted(problem.kind().items()), *layout, *schedule, *space.binary_key(config))

    def source_hash(self, config: Config) -> str:
        return _variant_hash(str(config.get("variant")))

    def ragged_twin(self, problem: AttentionProblem) -> AttentionProblem:
        seqlen = (problem.seqlen - 14 if problem.seqlen > 2 * MAX_DECODE_Q_LEN else problem.seqlen) | 1
        if problem.phase == "decode" and not _is_balanced_alike(problem, seqlen):
            seqlen = problem.seqlen | 1
        q_len = problem.q_len
        if problem.q_len == problem.seqlen:
            q_len = min(seqlen, MAX_DECODE_Q_LEN) if problem.phase == "decode" else seqlen
        elif problem.phase == "prefill":
            q_len = max(problem.q_len - 22, MAX_DECODE_Q_LEN) | 1
        is_ragged = problem.batch > 1 and (problem.phase == "decode" or problem.varlen or problem.min_seqlen)
        return problem.replace(seqlen=seqlen, q_len=q_len, min_seqlen=1 if is_ragged else None)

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


def _is_balanced_alike(problem: AttentionProblem, other_seqlen: int) -> bool:
    other = problem.replace(seqlen=other_seqlen, min_seqlen=None)
    configs = ({"variant": variant, "splits_per_sm": 1} for variant in (TILED, TRANSPOSED))
    return all(uses_stream_k(problem, config) == uses_stream_k(other, config) for config in configs)


@functools.cache
def _variant_hash(variant: str) -> str:
    folder = resources.files("autotune_kernels") / "attention"
    names = (*_SHARED_SOURCES, *_VARIANT_SOURCES.get(variant, ()))
    return hash_sources((folder / f"{name}.py").read_text(encoding="utf-8") for name in names)


ATTENTION: Op[AttentionProblem, AttentionCall] = _Attention()
