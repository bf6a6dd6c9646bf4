"""Made-up winners of expert layers."""

from autotune.lookup import toolchain_of
from autotune.ops.vllm_moe.op import VLLM_MOE
from autotune.ops.vllm_moe.problem import TOKEN_COUNTS, MoeProblem
from autotune.ops.vllm_moe.space import SMALLEST
from tests.store.factories import H100, winner

LAYER = {"experts": 16, "intermediate": 256, "hidden": 512, "top_k": 2}


def problem_of(**changes):
    return MoeProblem.from_fields(LAYER | {"tokens": 1} | changes)


def config_at(tokens):
    """Another for each count, and none that vLLM would choose."""
    return SMALLEST | {"GROUP_SIZE_M": 65 + TOKEN_COUNTS.index(tokens)}


def winners_of(layer=None, device=H100, counts=TOKEN_COUNTS, **changes):
    problems = [problem_of(**layer or {}, tokens=tokens) for tokens in counts]
    common = {"op": VLLM_MOE.name, "device": device, "toolchain": toolchain_of(VLLM_MOE, SMALLEST)}
    return [
        winner(kind=each.layer(), problem=each.to_json(), **{"config": config_at(each.tokens)} | common | changes)
        for each in problems
    ]
