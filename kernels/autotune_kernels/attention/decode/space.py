"""The configs of the two transposed variants, and of `sliced`, which loads as they do."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autotune_kernels.attention.decode.defaults import default_for_16_bits
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import (
    FEWEST_KEYS_FOR_STREAM_K,
    HOPPER_TRANSPOSED,
    ROUND_SPLITS,
    SLICED,
    TRANSPOSED,
    WARPS_TO_FILL,
    has_few_rows,
    streaming_buffer_bytes,
)
from autotune_kernels.op import Config
from autotune_kernels.quant.formats import KV_FORMATS, UNQUANTIZED
from autotune_kernels.runtime.targets import Target

CHOICES: dict[str, dict[str, Sequence[Any]]] = {
    TRANSPOSED: {
        "block_m": (8, 16),
        "block_n": (16, 32, 64, 128),
        "warps": (1, 2, 4),
        "stages": (1, 2, 3),
        "staged": (False,),
        "splits_per_sm": (1, 2, 3, 4, 6, 8, 12, 16, 32),
    },
    SLICED: {
        "block_m": (16,),
        "block_n": (32, 64, 128),
        "warps": (2, 4),
        "stages": (1, 2, 3),
        "staged": (False,),
        "splits_per_sm": (1, 2, 3, 4),
    },
    HOPPER_TRANSPOSED: {
        "block_m": (128,),
        "block_n": (64,),
        "stages": (3,),
        "staged": (False,),
        "splits_per_sm": (0, 1, 2, 4),
    },
}
_FEWEST_ONE_WARP_PROGRAMS = WARPS_TO_FILL // 2
_16_BIT_VALUES_A_WARP = (4096, 8192)
"""In a tile. With fewer the warps meet too often, and more do not fit in registers."""


def is_legal(problem: AttentionProblem, config: Mapping[str, Any], target: Target) -> bool:
    """Of a config whose values are among the choices."""
    if problem.dtype == "int8" or problem.bias == "mask":
        return False
    dims, plain_sides = {problem.head_dim, problem.v_head_dim}, (problem.k_quant, problem.v_quant).count(UNQUANTIZED)
    if config["variant"] == HOPPER_TRANSPOSED:
        return plain_sides == 0 and dims <= {128, 256} and target.capability == 90
    if config["variant"] == SLICED and 256 in dims:  # a warp has no registers for the sums and queries
        return False
    # Dequantizing hides best behind programs that never wait for each other. 16-bit tiles are too large for one warp.
    suits_warps = plain_sides == (0 if config["warps"] == 1 else 2)
    return suits_warps and dims <= {64, 128, 256} and 16 <= config["block_n"] // config["warps"] <= 64


def configs(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    if not has_few_rows(problem):
        yield from _all_configs(HOPPER_TRANSPOSED)
        return
    of_rows = (config for config in _all_configs(TRANSPOSED) if config["block_m"] == _rows_a_tile(problem))
    if not problem.is_quantized:
        # With 16 rows, repeating the softmax in every warp is slower than merging slices at the end.
        both = itertools.chain(of_rows if _rows_a_tile(problem) == 8 else (), _all_configs(SLICED))
        yield from (config for config in both if _suits_several_warps(problem, config, target))
    elif _keys_per_sm(problem, target) >= 16 * WARPS_TO_FILL:
        of_many = (config for config in of_rows if config["splits_per_sm"] >= _FEWEST_ONE_WARP_PROGRAMS)
        yield from (config for config in of_many if _suits_a_warp(problem, config, target, _FEWEST_ONE_WARP_PROGRAMS))


def defaults(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    """Where plain Triton or staging would be slower. The first one that is legal, if any, counts."""
    rows, dim = problem.q_len * problem.group_size, min(problem.head_dim, problem.v_head_dim)
    if rows <= _rows_a_tile(problem):
        if problem.is_quantized:
            yield from _one_warp_defaults(problem, target)
        elif config := default_for_16_bits(problem, target):
            yield config
    # Staging costs the same however few rows read it. Score terms would need a new maximum at every tile.
    elif 64 < rows <= dim**2 // 64 and problem.keys_read >= 8 * rows and problem.bias == "none" and not problem.softcap:
        yield _config(HOPPER_TRANSPOSED, 128, 64, 3, False, 1)


def _one_warp_defaults(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    kv_heads = problem.batch * problem.kv_heads
    needs_many_splits = kv_heads * ROUND_SPLITS < WARPS_TO_FILL * target.multiprocessors
    if needs_many_splits or _keys_per_sm(problem, target) < 32 * WARPS_TO_FILL:
        return
    # A large batch that is not balanced needs more programs, for them to end together.
    is_crowded = kv_heads > target.multiprocessors and problem.keys_read < FEWEST_KEYS_FOR_STREAM_K
    for block_n in (64, 32, 16):
        config = _config(TRANSPOSED, _rows_a_tile(problem), block_n, 1, 1, False, WARPS_TO_FILL * (1 + is_crowded))
        if _suits_a_warp(problem, config, target, WARPS_TO_FILL):
            yield config


def _all_configs(variant: str) -> Iterator[Config]:
    return (_config(variant, *values) for values in itertools.product(*CHOICES[variant].values()))


def _config(variant: str, *values: Any) -> Config:
    return {"variant": variant, **dict(zip(CHOICES[variant], values, strict=True))}


def _keys_per_sm(problem: AttentionProblem, target: Target) -> int:
    return problem.batch * problem.kv_heads * problem.keys_read // target.multiprocessors


def _rows_a_tile(problem: AttentionProblem) -> int:
    """A warp has registers for 16 rows of up to 128 channels."""
    return 16 if problem.q_len * problem.group_size > 8 and max(problem.head_dim, problem.v_head_dim) <= 128 else 8


def _suits_a_warp(problem: AttentionProblem, config: Config, target: Target, programs: int) -> bool:
    """Whether a tile fits in registers, and this many programs' buffers in an SM."""
    code_bits = {KV_FORMATS[name].code_bits for name in (problem.k_quant, problem.v_quant)}
    most_values = 16384 if config["block_m"] == 8 and 5 not in code_bits else 8192
    return _values_a_warp(problem, config) <= most_values and _fit_at_once(problem, config, target, programs)


def _suits_several_warps(problem: AttentionProblem, config: Config, target: Target) -> bool:
    """Whether a warp's share of a tile is of a good size, and all the config's programs run at once."""
    fewest_values, most_values = _16_BIT_VALUES_A_WARP
    programs = config["splits_per_sm"]
    run_at_once = programs * config["warps"] <= WARPS_TO_FILL and _fit_at_once(problem, config, target, programs)
    return run_at_once and fewest_values <= _values_a_warp(problem, config) <= most_values


def _values_a_warp(problem: AttentionProblem, config: Config) -> int:
    return int(config["block_n"] * (problem.head_dim + problem.v_head_dim) // config["warps"])


def _fit_at_once(problem: AttentionProblem, config: Config, target: Target, programs: int) -> bool:
    """Beside its buffers, a program has the driver's KiB, and a place for the queries or scores that warps share."""
    row_bytes = 2 * problem.head_dim if config["variant"] == SLICED else 4 * config["block_n"]
    exchange_bytes = config["block_m"] * row_bytes if config["warps"] > 1 else 0
    return bool(programs * (streaming_buffer_bytes(problem, config) + exchange_bytes + 1024) <= target.shared_memory)
