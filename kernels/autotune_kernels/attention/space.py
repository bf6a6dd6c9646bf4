"""The configs of the attention kernels: which are legal, which are worth searching, and the defaults.

Every config has `variant`, `block_m` rows and `block_n` keys a tile, `stages` of prefetch, `staged` (K and V are first
dequantized or gathered into scratch), and `splits_per_sm`: the keys are split until there are that many programs for each
multiprocessor, so that one config suits other batches and cards. 0 is a binary that never splits.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.tiling import HOPPER, TILED, Tiling, next_power_of_two, tile_widths
from autotune_kernels.kv.formats import KV_FORMATS
from autotune_kernels.op import Config
from autotune_kernels.targets import Target

_BOOL = (False, True)
_SPLITS_PER_SM = (0, 1, 2, 3, 4, 6, 8, 12, 16, 32)
_CHOICES: dict[str, dict[str, Sequence[Any]]] = {
    TILED: {
        "block_m": (4, 8, 16, 32, 64, 128, 256),
        "block_n": (16, 32, 64, 128, 256),
        "warps": (1, 2, 4, 8, 16),
        "stages": (1, 2, 3, 4, 5, 7),
        "unmasked_loop": _BOOL,
        "staged": _BOOL,
        "splits_per_sm": _SPLITS_PER_SM,
    },
    HOPPER: {
        "block_m": (128, 192),
        "block_n": (64, 128),
        "stages": (2, 3),
        "take_turns": _BOOL,
        "q_in_registers": _BOOL,
        "persistent": _BOOL,
        "staged": _BOOL,
        "splits_per_sm": (0, 1, 2),
    },
}
_FEW_ROWS = 32
"""Up to this many rows for each KV head, a problem is bound by memory."""


def is_legal(problem: AttentionProblem, config: Mapping[str, Any], target: Target) -> bool:
    choices = _CHOICES.get(str(config.get("variant")))
    if choices is None or config.keys() != {"variant", *choices}:
        return False
    if not all(type(config[key]) is type(values[0]) and config[key] in values for key, values in choices.items()):
        return False
    needs_gathering = problem.is_quantized or problem.page_size is not None
    if config["staged"] and not (needs_gathering and problem.phase == "prefill"):
        return False
    if config["variant"] == HOPPER:
        is_plain = problem.dtype != "int8" and problem.bias != "mask" and config["staged"] == needs_gathering
        fits = max(problem.head_dim, problem.v_head_dim) <= 256 and problem.head_dim % 8 == problem.v_head_dim % 8 == 0
        return target.capability == 90 and problem.phase == "prefill" and is_plain and fits
    return problem.dtype != "int8" or bool(config["block_n"] >= 32)


def space(problem: AttentionProblem, target: Target) -> list[Config]:
    """One config for each distinct binary and number of splits, the defaults among them."""
    few_rows = problem.q_len * problem.group_size <= _FEW_ROWS
    proposals = itertools.chain(
        default_configs(problem, target)[:1],
        _streaming_configs(problem, target) if few_rows else _matmul_configs(problem, target),
        _hopper_configs(problem, target),
    )
    distinct: dict[tuple[Any, ...], Config] = {}
    for config in proposals:
        if is_legal(problem, config, target):
            splits = Tiling.of(problem, config, target).splits
            if splits > 1 or config["splits_per_sm"] == 0 or problem.phase == "decode" or not distinct:
                distinct.setdefault((binary_key(config), splits, config.get("persistent")), config)
    return list(distinct.values())


def binary_key(config: Config) -> tuple[Any, ...]:
    """The part of a config that the compiler sees."""
    return tuple(sorted({**config, "splits_per_sm": config["splits_per_sm"] > 0, "persistent": None}.items()))


def default_configs(problem: AttentionProblem, target: Target) -> list[Config]:
    rows = problem.q_len * problem.group_size
    k_width, v_width = tile_widths(problem)
    width = max(k_width, v_width)
    if rows <= _FEW_ROWS:
        warps = 2 if width <= 256 and problem.is_quantized else 4
        block_n = 64 if width <= 128 else 32
        first = _tiled(max(next_power_of_two(rows), 16), block_n, warps, 3, False, False, 4)
    else:
        block_m = min(128 if width <= 128 or target.capability == 90 else 64, next_power_of_two(rows))
        block_m, block_n = (32, 32) if width > 256 else (block_m, 64 if width <= 128 or block_m == 128 else 32)
        staged = problem.is_quantized and problem.phase == "prefill" and rows > 2 * block_m
        # Whether a config may split must not follow the length, or each length would compile its own default.
        first = _tiled(block_m, block_n, 8 if block_m == 128 else 4, 3, True, staged, 1)

    configs, narrowest = [first], 32 if problem.dtype == "int8" else 16
    for key, least in (("stages", 2), ("block_n", 32), ("block_m", 32), ("block_n", narrowest), ("block_m", 16)):
        while configs[-1][key] > least:
            configs.append({**configs[-1], key: configs[-1][key] - 1 if key == "stages" else configs[-1][key] // 2})
    configs.append({**configs[-1], "stages": 1})
    plausible = [config for config in configs if _least_shared_memory(problem, config, target) <= target.shared_memory]
    return plausible or configs[-1:]


def _tiled(*values: Any) -> Config:
    return {"variant": TILED, **dict(zip(_CHOICES[TILED], values, strict=True))}


def _least_shared_memory(problem: AttentionProblem, config: Config, target: Target) -> int:
    """The K and V buffers alone. Only the compiler knows the rest."""
    formats = (problem.k_quant, problem.v_quant)
    bits = [
        8 if problem.dtype == "int8" else 16 if config["staged"] else KV_FORMATS[name].code_bits for name in formats
    ]
    key_bytes = sum(width * bit for width, bit in zip(tile_widths(problem), bits, strict=True)) // 8
    buffers = config["stages"] - 1
    if problem.page_size and not config["staged"]:
        buffers //= 2  # half of the stages go to fetching the block table
    return int(max(buffers, 1) * config["block_n"] * key_bytes)


def _streaming_configs(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    rows = next_power_of_two(problem.q_len * problem.group_size)
    k_width, v_width = tile_widths(problem)
    stage_choices = (3, 5, 7) if problem.page_size else (2, 3, 4)
    for block_m, block_n, warps, stages, splits in itertools.product(
        sorted({max(rows, 4), max(rows, 16)}), (16, 32, 64, 128), (1, 2, 4), stage_choices, _SPLITS_PER_SM[1:]
    ):
        config = _tiled(block_m, block_n, warps, stages, False, False, splits)
        values_per_thread = block_n * (k_width + v_width) // (32 * warps)
        has_work = block_n >= 8 * warps and min(64, k_width) <= values_per_thread <= 512
        fits = max(block_m, 16) * v_width <= 128 * 32 * warps
        if has_work and fits and _least_shared_memory(problem, config, target) <= target.shared_memory:
            yield config


def _matmul_configs(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    rows = next_power_of_two(problem.q_len * problem.group_size)
    k_width, v_width = tile_widths(problem)
    stage_choices = (3, 5) if problem.page_size else (2, 3, 4)
    split_choices = (1, 2, 4, 8) if problem.phase == "decode" else (0, 1, 2, 4)
    for values in itertools.product(
        (16, 32, 64, 128), (16, 32, 64, 128), (2, 4, 8), stage_choices, _BOOL, _BOOL, split_choices
    ):
        config = _tiled(*values)
        block_m, block_n, warps = values[:3]
        sums_per_thread = block_m * (v_width + block_n) // (32 * warps)
        wide = max(k_width, v_width) > 128
        rows_per_warp_suit = 16 <= block_m // warps <= 32 or (wide and block_m // warps < 16 and warps > 2)
        tile_suits = block_m <= rows and (wide or (block_n >= 32 and block_m >= 32))
        if (
            rows_per_warp_suit
            and tile_suits
            and min(32, v_width) <= sums_per_thread <= 192
            and _least_shared_memory(problem, config, target) + 2 * block_m * k_width <= target.shared_memory
        ):
            yield config


def _hopper_configs(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    k_width, v_width = (next_power_of_two(max(dim, 16)) for dim in (problem.head_dim, problem.v_head_dim))
    choices = _CHOICES[HOPPER]
    for values in itertools.product(*choices.values()):
        config = {"variant": HOPPER, **dict(zip(choices, values, strict=True))}
        block_m, block_n, stages = values[:3]
        registers = v_width // 2 + block_n * 3 // 4 + config["q_in_registers"] * k_width // 4
        buffers = 2 * (block_m * k_width + stages * block_n * (k_width + v_width))
        if registers <= (192 if block_m == 128 else 144) and buffers < target.shared_memory:
            yield config
