"""The configs of the kernel, under the names that the engines' files give them."""

import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Any

from autotune.ops.vllm_moe.problem import MoeProblem
from autotune_kernels.op import Config, Resources
from autotune_kernels.runtime.targets import Target

BLOCK_ROWS = (8, 16, 32, 64, 128, 256)
OLDEST_FP8 = 89

_SEARCHED = {
    "BLOCK_SIZE_M": BLOCK_ROWS[1:],
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (32, 64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
_LEGAL = {
    "BLOCK_SIZE_M": BLOCK_ROWS,
    "BLOCK_SIZE_N": (16, 32, 64, 128, 256, 512),
    "BLOCK_SIZE_K": (32, 64, 128, 256, 512),
    "GROUP_SIZE_M": range(1, 257),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": range(1, 9),
}
KEYS = tuple(_LEGAL)
SMALLEST: Config = dict(zip(KEYS, (16, 64, 32, 1, 4, 3), strict=True))
_TRITONS_DEFAULTS = {"num_warps": 4, "num_stages": 3}


def can_run(problem: MoeProblem, target: Target) -> bool:
    return not problem.is_fp8 or target.capability >= OLDEST_FP8


def is_legal(problem: MoeProblem, config: Config, target: Target) -> bool:
    if config.keys() != _LEGAL.keys() or any(type(config[k]) is not int or config[k] not in _LEGAL[k] for k in KEYS):
        return False
    # A tile gets one scale along K. vLLM narrows a wider tile, but SGLang would give a wrong result.
    return can_run(problem, target) and config["BLOCK_SIZE_K"] <= (problem.block or math.inf)


def as_launched(problem: MoeProblem, entry: Mapping[str, Any]) -> Config:
    """One of vLLM's own configs, as its launcher takes it."""
    config = {key: entry.get(key, _TRITONS_DEFAULTS.get(key)) for key in KEYS}
    return config | {"BLOCK_SIZE_K": min(entry["BLOCK_SIZE_K"], problem.block or math.inf)}


def space(problem: MoeProblem, target: Target) -> list[Config]:
    configs = (dict(zip(KEYS, values, strict=True)) for values in itertools.product(*_SEARCHED.values()))
    return [each for each in configs if is_legal(problem, each, target) and _is_promising(problem, each, target)]


def _is_promising(problem: MoeProblem, config: Config, target: Target) -> bool:
    m, n, k, _, warps, stages = (config[key] for key in KEYS)
    rows = problem.routes / problem.experts
    buffers = stages if m >= 64 and target.capability in (90, 100) else stages - 1
    return bool(
        min(rows / 4, 64) <= m <= max(4 * rows, 64)
        and 4 <= m * n / (32 * warps) <= 128  # accumulators of a thread
        and (k > 32 or problem.block == 32 or m >= 64)
        and buffers * (m + n) * k * problem.itemsize <= target.shared_memory
    )


def compile_key(problem: MoeProblem, config: Config) -> Hashable:
    """Triton specializes on the routes, and on the length of their padded list. vLLM does not sort a few routes."""
    routes, experts, rows = problem.routes, problem.experts, config["BLOCK_SIZE_M"]
    padded = min(routes * rows, routes + experts * (rows - 1))
    by_tokens = (routes == 1, routes % 16 == 0, padded % 16 == 0, problem.ep == 1 and 4 * routes <= experts)
    return problem.describe_layer(), by_tokens, tuple(config[key] for key in KEYS)


def estimate(problem: MoeProblem, config: Config, target: Target, resources: Resources) -> float:
    """The bytes that the busiest SM loads, padding included."""
    m, n = config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"]
    row_tiles = problem.active_experts * math.ceil(problem.routes / problem.ep / problem.active_experts / m)
    loads = sum(
        math.ceil(row_tiles * math.ceil(matrix.n / n) / target.multiprocessors) * (m + n) * matrix.k
        for matrix in problem.matrices
    )
    return float(loads * problem.itemsize * (1 + resources.spill_bytes / 256))
