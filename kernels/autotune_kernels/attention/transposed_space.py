"""The configs of the two transposed variants, which read quantized caches alone."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.tiling import (
    FEWEST_KEYS_TO_BALANCE,
    HOPPER_TRANSPOSED,
    TRANSPOSED,
    WARPS_TO_FILL,
    has_few_rows,
)
from autotune_kernels.kv.formats import KV_FORMATS, UNQUANTIZED
from autotune_kernels.op import Config
from autotune_kernels.targets import Target

CHOICES: dict[str, dict[str, Sequence[Any]]] = {
    TRANSPOSED: {
        "block_m": (8, 16),
        "block_n": (16, 32, 64),
        "stages": (1, 2, 3),
        "staged": (False,),
        "splits_per_sm": (4, 6, 8, 12, 16, 32),
    },
    HOPPER_TRANSPOSED: {
        "block_m": (128,),
        "block_n": (64,),
        "stages": (3,),
        "staged": (False,),
        "splits_per_sm": (0, 1, 2, 4),
    },
}
_SPLITS_COMBINED_AT_ONCE = 64


def can_read(problem: AttentionProblem, variant: str, target: Target) -> bool:
    if UNQUANTIZED in (problem.k_quant, problem.v_quant) or problem.bias == "mask":
        return False
    dims = {problem.head_dim, problem.v_head_dim}
    return dims <= {64, 128, 256} if variant == TRANSPOSED else dims <= {128, 256} and target.capability == 90


def configs(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    if not has_few_rows(problem):
        yield from (
            _config(HOPPER_TRANSPOSED, *values) for values in itertools.product(*CHOICES[HOPPER_TRANSPOSED].values())
        )
    elif _keys_per_multiprocessor(problem, target) >= 16 * WARPS_TO_FILL:
        for values in itertools.product(*CHOICES[TRANSPOSED].values()):
            config = _config(TRANSPOSED, *values)
            if config["block_m"] == _rows_a_tile(problem) and _suits_a_warp(
                problem, config, target, WARPS_TO_FILL // 2
            ):
                yield config


def defaults(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    """Where plain Triton or staging would be slower. The first one that is legal, if any, counts."""
    rows = problem.q_len * problem.group_size
    kv_heads, dim = problem.batch * problem.kv_heads, min(problem.head_dim, problem.v_head_dim)
    if rows <= _rows_a_tile(problem):
        needs_many_splits = kv_heads * _SPLITS_COMBINED_AT_ONCE < WARPS_TO_FILL * target.multiprocessors
        if needs_many_splits or _keys_per_multiprocessor(problem, target) < 32 * WARPS_TO_FILL:
            return
        # A large batch that is not balanced needs more programs, for them to end together.
        is_crowded = kv_heads > target.multiprocessors and problem.keys_read < FEWEST_KEYS_TO_BALANCE
        for block_n in reversed(CHOICES[TRANSPOSED]["block_n"]):
            config = _config(TRANSPOSED, _rows_a_tile(problem), block_n, 1, False, WARPS_TO_FILL * (1 + is_crowded))
            if _suits_a_warp(problem, config, target, WARPS_TO_FILL):
                yield config
    # Staging costs the same however few rows read it. Score terms would need a new maximum at every tile.
    elif 64 < rows <= dim**2 // 64 and problem.keys_read >= 8 * rows and problem.bias == "none" and not problem.softcap:
        yield _config(HOPPER_TRANSPOSED, 128, 64, 3, False, 1)


def _config(variant: str, *values: Any) -> Config:
    return {"variant": variant, **dict(zip(CHOICES[variant], values, strict=True))}


def _keys_per_multiprocessor(problem: AttentionProblem, target: Target) -> int:
    return problem.batch * problem.kv_heads * problem.keys_read // target.multiprocessors


def _rows_a_tile(problem: AttentionProblem) -> int:
    """A warp has registers for 16 rows of up to 128 channels."""
    return 16 if problem.q_len * problem.group_size > 8 and max(problem.head_dim, problem.v_head_dim) <= 128 else 8


def _suits_a_warp(problem: AttentionProblem, config: Config, target: Target, programs: int) -> bool:
    """Whether a tile fits in registers, and this many programs' buffers in a multiprocessor."""
    formats = KV_FORMATS[problem.k_quant], KV_FORMATS[problem.v_quant]
    tile_values = config["block_n"] * (problem.head_dim + problem.v_head_dim)
    is_roomy = config["block_m"] == 8 and all(kv_format.code_bits != 5 for kv_format in formats)
    row_bytes = formats[0].row_bytes(problem.head_dim) + formats[1].row_bytes(problem.v_head_dim)
    tiles_bytes = config["stages"] * config["block_n"] * row_bytes
    return bool(
        tile_values <= (16384 if is_roomy else 8192) and programs * (tiles_bytes + 1024) <= target.shared_memory
    )
