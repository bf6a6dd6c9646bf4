"""The configs of the two transposed variants."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.tiling import (
    FEWEST_KEYS_TO_BALANCE,
    HOPPER_TRANSPOSED,
    SPLITS_COMBINED_AT_ONCE,
    TRANSPOSED,
    WARPS_TO_FILL,
    Tiling,
    ceil_div,
    has_few_rows,
    may_balance,
    transposed_buffer_bytes,
)
from autotune_kernels.attention.whole_sequences import FEWEST_BUSY
from autotune_kernels.kv.formats import KV_FORMATS, UNQUANTIZED
from autotune_kernels.op import Config
from autotune_kernels.targets import Target

CHOICES: dict[str, dict[str, Sequence[Any]]] = {
    TRANSPOSED: {
        "block_m": (8, 16),
        "block_n": (16, 32, 64, 128),
        "warps": (1, 2, 4),
        "stages": (1, 2, 3),
        "staged": (False,),
        "splits_per_sm": (1, 2, 3, 4, 6, 8, 12, 16, 32),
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
_FEWEST_KEYS_FOR_SMALL_TILES = 256
"""In a small 16-bit batch. Below this the default is `tiled`, whose longer tiles make fewer splits."""
_16_BIT_VALUES_A_WARP = (4096, 8192)
"""In a tile. With fewer the warps meet too often, and more do not fit in registers."""


def is_legal(problem: AttentionProblem, config: Mapping[str, Any], target: Target) -> bool:
    """Of a config whose values are among the choices."""
    if problem.dtype == "int8" or problem.bias == "mask":
        return False
    dims, plain_sides = {problem.head_dim, problem.v_head_dim}, (problem.k_quant, problem.v_quant).count(UNQUANTIZED)
    if config["variant"] == HOPPER_TRANSPOSED:
        return plain_sides == 0 and dims <= {128, 256} and target.capability == 90
    # Dequantizing hides best behind programs that never wait for each other. 16-bit tiles are too large for one warp.
    suits_warps = plain_sides == (0 if config["warps"] == 1 else 2)
    return suits_warps and dims <= {64, 128, 256} and 16 <= config["block_n"] // config["warps"] <= 64


def configs(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    if not has_few_rows(problem):
        yield from _all_configs(HOPPER_TRANSPOSED)
        return
    of_rows = (config for config in _all_configs(TRANSPOSED) if config["block_m"] == _rows_a_tile(problem))
    if not problem.is_quantized:
        yield from (config for config in of_rows if _suits_several_warps(problem, config, target))
    elif _keys_per_multiprocessor(problem, target) >= 16 * WARPS_TO_FILL:
        of_many = (config for config in of_rows if config["splits_per_sm"] >= _FEWEST_ONE_WARP_PROGRAMS)
        yield from (config for config in of_many if _suits_a_warp(problem, config, target, _FEWEST_ONE_WARP_PROGRAMS))


def defaults(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    """Where plain Triton or staging would be slower. The first one that is legal, if any, counts."""
    rows, dim = problem.q_len * problem.group_size, min(problem.head_dim, problem.v_head_dim)
    if rows <= _rows_a_tile(problem):
        yield from (_one_warp_defaults if problem.is_quantized else _16_bit_defaults)(problem, target)
    # Staging costs the same however few rows read it. Score terms would need a new maximum at every tile.
    elif 64 < rows <= dim**2 // 64 and problem.keys_read >= 8 * rows and problem.bias == "none" and not problem.softcap:
        yield _config(HOPPER_TRANSPOSED, 128, 64, 3, False, 1)


def _one_warp_defaults(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    kv_heads = problem.batch * problem.kv_heads
    needs_many_splits = kv_heads * SPLITS_COMBINED_AT_ONCE < WARPS_TO_FILL * target.multiprocessors
    if needs_many_splits or _keys_per_multiprocessor(problem, target) < 32 * WARPS_TO_FILL:
        return
    # A large batch that is not balanced needs more programs, for them to end together.
    is_crowded = kv_heads > target.multiprocessors and problem.keys_read < FEWEST_KEYS_TO_BALANCE
    for block_n in (64, 32, 16):
        config = _config(TRANSPOSED, _rows_a_tile(problem), block_n, 1, 1, False, WARPS_TO_FILL * (1 + is_crowded))
        if _suits_a_warp(problem, config, target, WARPS_TO_FILL):
            yield config


def _16_bit_defaults(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    """Only Hopper has been timed."""
    if target.capability != 90 or problem.phase != "decode":
        return
    block_m, channels = _rows_a_tile(problem), problem.head_dim + problem.v_head_dim
    one_stage = _config(TRANSPOSED, block_m, 128 if channels <= 256 else 64, 4, 1, False, 2)
    is_balanced = may_balance(problem, one_stage)
    if channels > 256:  # such heads are as fast in plain Triton, unless balanced
        if is_balanced:
            yield one_stage
        return
    keys = 64 if channels == 128 else 32
    small_tiles = _config(TRANSPOSED, block_m, keys, 2, 2, False, 2)
    four_small = small_tiles | {"splits_per_sm": 4}
    large_tiles = _config(TRANSPOSED, block_m, 2 * keys, 4, 2, False, 2)
    unsplit_programs = problem.batch * problem.kv_heads
    on_fullest = ceil_div(unsplit_programs, target.multiprocessors)
    if not is_balanced:
        if target.multiprocessors < 2 * unsplit_programs <= 2 * target.multiprocessors:  # enough, and one for each
            yield large_tiles | {"splits_per_sm": 1}
        elif unsplit_programs > target.multiprocessors or problem.keys_read >= _FEWEST_KEYS_FOR_SMALL_TILES:
            yield small_tiles
    elif unsplit_programs <= target.multiprocessors and not problem.page_size:
        # Alone on its multiprocessor, a whole sequence needs ample loads. Divided ones end more evenly in small tiles.
        are_enough = unsplit_programs >= FEWEST_BUSY * target.multiprocessors
        yield large_tiles if are_enough and Tiling.of(problem, large_tiles, target).stays_whole else small_tiles
    elif channels == 128 and on_fullest in (3, 4) and not problem.page_size:
        # With two stages, whole sequences on the fuller multiprocessors fall behind. Fewer slots make fewer pieces.
        four_short = _config(TRANSPOSED, block_m, keys, 2, 1, False, 4)
        three_long = _config(TRANSPOSED, block_m, 2 * keys, 2, 1, False, 3)
        are_few = unsplit_programs < 2.5 * target.multiprocessors  # so each needs more loads under way
        lean = [three_long] if are_few else [four_short, three_long]
        yield next((config for config in lean if Tiling.of(problem, config, target).stays_whole), small_tiles)
    elif channels == 128 and block_m == 8 and not problem.page_size:
        # Whole sequences would end in a wave too thin for the memory. Half as many programs divide them.
        tiling = Tiling.of(problem, four_small, target)
        takes_waves = tiling.launched_slots > tiling.slots
        yield small_tiles if takes_waves and not Tiling.of(problem, small_tiles, target).stays_whole else four_small
    elif channels == 128 or (block_m == 16 and not problem.page_size):
        yield four_small  # with more warps, repeating the softmax would be the limit
    else:
        yield large_tiles if block_m == 16 else one_stage


def _all_configs(variant: str) -> Iterator[Config]:
    return (_config(variant, *values) for values in itertools.product(*CHOICES[variant].values()))


def _config(variant: str, *values: Any) -> Config:
    return {"variant": variant, **dict(zip(CHOICES[variant], values, strict=True))}


def _keys_per_multiprocessor(problem: AttentionProblem, target: Target) -> int:
    return problem.batch * problem.kv_heads * problem.keys_read // target.multiprocessors


def _rows_a_tile(problem: AttentionProblem) -> int:
    """A warp has registers for 16 rows of up to 128 channels."""
    return 16 if problem.q_len * problem.group_size > 8 and max(problem.head_dim, problem.v_head_dim) <= 128 else 8


def _suits_a_warp(problem: AttentionProblem, config: Config, target: Target, programs: int) -> bool:
    """Whether a tile fits in registers, and this many programs' buffers in a multiprocessor."""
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
    """Beside its buffers, a program has the driver's KiB, and a place for its warps to exchange scores."""
    exchange_bytes = 4 * config["block_m"] * config["block_n"] if config["warps"] > 1 else 0
    return bool(programs * (transposed_buffer_bytes(problem, config) + exchange_bytes + 1024) <= target.shared_memory)
