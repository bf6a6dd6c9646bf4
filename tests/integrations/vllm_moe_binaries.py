"""Compiles with no GPU. Fails unless compile keys tell binaries apart exactly, and TMA is used as on an sm90 card."""

from autotune.ops.vllm_moe.op import VLLM_MOE
from autotune.ops.vllm_moe.problem import TOKEN_COUNTS, MoeProblem
from autotune.ops.vllm_moe.space import SMALLEST
from autotune_kernels.runtime.fingerprint import compile_launch
from autotune_kernels.runtime.targets import KNOWN_TARGETS

LAYER = {"experts": 72, "intermediate": 128, "hidden": 256, "top_k": 6, "dtype": "fp8_block"}
target, pairs = KNOWN_TARGETS["sm90"], set()
for tokens in TOKEN_COUNTS:
    problem = MoeProblem.from_fields(LAYER | {"tokens": tokens})
    plan = VLLM_MOE.plan(problem, SMALLEST, VLLM_MOE.make_inputs(problem, "meta", 0), target)
    assert all(launch.arguments["USE_TMA_B"] and launch.arguments["SWAP_AB"] for launch in plan)
    pairs.add((VLLM_MOE.compile_key(problem, SMALLEST), tuple(compile_launch(launch, target).hash for launch in plan)))
keys, binaries = map(set, zip(*pairs, strict=True))
assert 1 < len(pairs) == len(keys) == len(binaries), pairs
