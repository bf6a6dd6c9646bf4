"""The configs of the attention kernels: which are legal, which are worth searching, and the defaults.

Every config has `variant`, `block_m` rows and `block_n` keys a tile, `stages` of prefetch, `staged` (K and V are first
dequantized or gathered into scratch), and `splits_per_sm`: the keys are split until there are that many programs for
each SM, so that one config suits other batches and cards. `Tiling` may split further, to fill a last wave.
0 is a binary that never splits. A stream-K decode runs that many programs at once, and has registers to match.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autotune_kernels.attention.decode import space as decode_space
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import (
    HOPPER,
    STREAMING,
    TILED,
    WARPGROUP_ROWS,
    Tiling,
    buffer_bytes,
    has_few_rows,
    held_channels,
    may_leave_whole,
    next_power_of_two,
    padded_width,
    query_stages,
    register_limit,
    room_for_tiles,
    tile_registers,
    tile_widths,
    uses_stream_k,
)
from autotune_kernels.op import Config
from autotune_kernels.runtime.targets import Target

_BOOL = (False, True)
_SPLITS_PER_SM = (0, 1, 2, 3, 4, 6, 8, 12, 16, 32)
_AMPLE_STEP = 32 * 1024
_CHOICES: dict[str, dict[str, Sequence[Any]]] = {
    TILED: {
        "block_m": (4, 8, 16, 32, 64, 128, 256),
        "block_n": (16, 32, 64, 128, 256),
        "warps": (1, 2, 4, 8, 16),
        "stages": (1, 2, 3, 4, 5),
        "unmasked_loop": _BOOL,
        "staged": _BOOL,
        "splits_per_sm": _SPLITS_PER_SM,
    },
    HOPPER: {
        "block_m": (64, 128, 192),
        "block_n": (32, 64, 128),
        "stages": (2, 3),
        "hold_queries": _BOOL,
        "persistent": _BOOL,
        "claims_jobs": _BOOL,
        "staged": _BOOL,
        "splits_per_sm": (0, 1),
        "packs_heads": _BOOL,
    },
    **decode_space.CHOICES,
}
_INT8_CHOICES: dict[str, Sequence[Any]] = {**_CHOICES[TILED], "integer_values": _BOOL}


def is_legal(problem: AttentionProblem, config: Mapping[str, Any], target: Target) -> bool:
    variant, is_int8 = str(config.get("variant")), problem.dtype == "int8"
    choices = _INT8_CHOICES if is_int8 and variant == TILED else _CHOICES.get(variant)
    if choices is None or config.keys() != {"variant", *choices}:
        return False
    if not all(type(config[key]) is type(values[0]) and config[key] in values for key, values in choices.items()):
        return False
    if config["staged"] and not (_needs_gathering(problem) and problem.phase == "prefill"):
        return False
    if variant in decode_space.CHOICES:
        return decode_space.is_legal(problem, config, target)
    if variant == HOPPER:
        if config["claims_jobs"] and not config["persistent"]:
            return False
        is_plain = not is_int8 and problem.bias != "mask" and config["staged"] == _needs_gathering(problem)
        fits = problem.head_dim <= 512 and problem.head_dim % 8 == problem.v_head_dim % 8 == 0
        fits &= (config["block_m"] == 64) == (problem.v_head_dim > 256)
        fits &= tile_registers(problem, config["block_n"]) <= room_for_tiles(config["block_m"])
        return target.capability == 90 and problem.phase == "prefill" and is_plain and fits
    return not is_int8 or bool(config["block_n"] >= 32)


def space(problem: AttentionProblem, target: Target) -> list[Config]:
    """The first default, and one config for each other binary and grid."""
    few_rows = has_few_rows(problem)
    tiled = _streaming_configs(problem, target) if few_rows else _matmul_configs(problem, target)
    if problem.dtype == "int8":
        tiled = ({**config, "integer_values": choice} for config in tiled for choice in _BOOL)
    distinct: dict[tuple[Any, ...], Config] = {}
    others = itertools.chain(tiled, _hopper_configs(problem, target), decode_space.configs(problem, target))
    fast_enough = (config for config in others if keeps_up_with_memory(problem, config, target))
    for config in itertools.chain(default_configs(problem, target)[:1], fast_enough):
        if is_legal(problem, config, target):
            splits = Tiling.of(problem, config, target).shares
            binary = binary_key(config), register_limit(problem, config)
            if splits > 1 or config["splits_per_sm"] == 0 or problem.phase == "decode" or few_rows or not distinct:
                distinct.setdefault((*binary, splits, config.get("persistent")), config)
    return list(distinct.values())


def binary_key(config: Config) -> tuple[Any, ...]:
    """The part of a config that the compiler sees, beside its `register_limit`."""
    return tuple(sorted({**config, "splits_per_sm": config["splits_per_sm"] > 0, "persistent": None}.items()))


@functools.lru_cache(maxsize=256)
def default_configs(problem: AttentionProblem, target: Target) -> Sequence[Config]:
    """Few distinct binaries over all lengths, since an untuned call has to wait for the compiler."""
    configs = [_first_tiled(problem, target)]
    narrowest = 32 if problem.dtype == "int8" else 16
    for key, least in (("stages", 2), ("block_n", 32), ("block_m", 32), ("block_n", narrowest), ("block_m", 16)):
        while configs[-1][key] > least:
            configs.append({**configs[-1], key: configs[-1][key] - 1 if key == "stages" else configs[-1][key] // 2})
    configs.append({**configs[-1], "stages": 1})
    if problem.dtype == "int8":
        # Hopper's matmul cannot read int8 values as they lie, and turning them round costs more than it saves.
        configs = [{**config, "integer_values": target.capability != 90} for config in configs]
    configs = [config for config in configs[:-1] if _may_fit(problem, config, target)] + configs[-1:]

    width = max(tile_widths(problem))
    # The Hopper variant starts slowly, so it needs long work tiles, and enough of them.
    if width >= 64 and problem.keys_read >= (1024 if width <= 256 else 256) and problem.q_len >= 128:
        tile = (128, 128) if width <= 128 else (128, 64) if width <= 256 else (64, 32)
        # A whole prompt has work tiles enough, and a binary that may split is a little slower.
        splits_per_sm = int(problem.q_len < problem.seqlen)
        schedule = (True, _has_uneven_work(problem), _needs_gathering(problem), splits_per_sm)
        holds_queries = width <= 128 and held_channels(problem, tile[1], room_for_tiles(tile[0])) > 0
        hopper = _hopper(*tile, 2, holds_queries, *schedule, _can_pack_heads(problem, tile[0]))
        if is_legal(problem, hopper, target):
            configs.insert(0, hopper)
    transposed = [config for config in decode_space.defaults(problem, target) if is_legal(problem, config, target)]
    return transposed[:1] + configs


def _first_tiled(problem: AttentionProblem, target: Target) -> Config:
    rows = problem.q_len * problem.group_size
    width = max(tile_widths(problem))
    if has_few_rows(problem) and problem.phase == "decode":
        block_m = max(next_power_of_two(rows), 4)
        # Dequantizing needs more programs to hide it, and a large batch gains from more again.
        is_crowded = problem.batch * problem.kv_heads > target.multiprocessors
        splits_per_sm = (8 if is_crowded else 3) if problem.is_quantized else 2
        config = _tiled(block_m, 64 if width <= 128 else 32, 4, 3, False, False, splits_per_sm)
        # A stream-K 16-bit batch has two programs, however large, and with narrow tiles Hopper's memory would idle.
        is_narrow = width <= 64 and not problem.is_quantized and target.capability == 90
        return {**config, "block_n": 128} if is_narrow and uses_stream_k(problem, config) else config
    staged = problem.is_quantized and problem.phase == "prefill" and rows > 256
    if width <= 128:
        return _tiled(64, 64, 4, 3, False, staged, 2 if problem.phase == "decode" else 1)
    if width > 256:
        return _tiled(64 if target.shared_memory > 200_000 else 32, 32, 8, 2, False, staged, 1)
    return _tiled(64, 32, 4, 2, False, staged, 1)


def _needs_gathering(problem: AttentionProblem) -> bool:
    return problem.is_quantized or problem.page_size is not None


def _has_uneven_work(problem: AttentionProblem) -> bool:
    """Whether lengths may differ, which no order fixed on the host can balance."""
    return problem.batch > 1 and (problem.varlen or problem.min_seqlen is not None or problem.q_len < problem.seqlen)


def _can_pack_heads(problem: AttentionProblem, block_m: int) -> bool:
    return problem.group_size > 1 and block_m > WARPGROUP_ROWS


def _hopper(*values: Any) -> Config:
    return {"variant": HOPPER, **dict(zip(_CHOICES[HOPPER], values, strict=True))}


def _tiled(*values: Any) -> Config:
    return {"variant": TILED, **dict(zip(_CHOICES[TILED], values, strict=True))}


def _may_fit(problem: AttentionProblem, config: Config, target: Target) -> bool:
    return buffer_bytes(problem, config) <= target.shared_memory


def _streaming_configs(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    rows = next_power_of_two(problem.q_len * problem.group_size)
    k_width, v_width = tile_widths(problem)
    for block_m, block_n, warps, stages, splits in itertools.product(
        sorted({max(rows, 4), max(rows, 16)}), (16, 32, 64, 128), (1, 2, 4, 8), (2, 3, 4), _SPLITS_PER_SM[1:]
    ):
        config = _tiled(block_m, block_n, warps, stages, False, False, splits)
        values_per_thread = block_n * (k_width + v_width) // (32 * warps)
        sums_per_thread = max(block_m, 16) * v_width // (32 * warps)
        is_busy = block_n >= 8 * warps and values_per_thread >= min(64, k_width)
        fits = values_per_thread <= 288 and sums_per_thread <= 128 and _may_fit(problem, config, target)
        if is_busy and fits:
            yield config


def keeps_up_with_memory(problem: AttentionProblem, config: Config, target: Target) -> bool:
    """On Hopper, small steps do so only at full clocks: they tie in a sweep, and lose on a busy card."""
    may_starve = config["variant"] == TILED or may_leave_whole(problem, config)
    if target.capability != 90 or not may_starve or not has_few_rows(problem):
        return True
    return _step_values(problem, config, target) >= _least_step(problem, target)


@functools.lru_cache(maxsize=256)
def _least_step(problem: AttentionProblem, target: Target) -> float:
    defaults = default_configs(problem, target)
    tiled = next(config for config in defaults if config["variant"] == TILED)
    least = 0.75 * min(_step_values(problem, tiled, target), _AMPLE_STEP)
    # A 16-bit default is sized to this card's bandwidth, and may need less.
    return min(least, _step_values(problem, defaults[0], target)) if may_leave_whole(problem, defaults[0]) else least


def _step_values(problem: AttentionProblem, config: Config, target: Target) -> float:
    """The values of K and V in a tile of every program, for each SM. If streaming, in all its stages."""
    tiles = Tiling.of(problem, config, target).programs * (config["stages"] if config["variant"] in STREAMING else 1)
    return float(tiles * config["block_n"] * sum(tile_widths(problem)) / target.multiprocessors)


def _matmul_configs(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    rows = next_power_of_two(problem.q_len * problem.group_size)
    k_width, v_width = tile_widths(problem)
    is_wide = max(k_width, v_width) > 128
    sides = (16, 32, 64, 128) if is_wide else (32, 64, 128)
    split_choices = (1, 2, 4, 8) if problem.phase == "decode" else (0, 1, 2, 4)
    for values in itertools.product(sides, sides, (2, 4, 8), (2, 3, 4), _BOOL, _BOOL, split_choices):
        config = _tiled(*values)
        block_m, block_n, warps = values[:3]
        sums_per_thread = block_m * (v_width + block_n) // (32 * warps)
        # Warps share rows only where a row's channels are too many for one.
        suits_warps = 16 <= block_m // warps <= 32 or (is_wide and block_m // warps < 16 and warps > 2)
        suits_registers = min(32, v_width) <= sums_per_thread <= 192
        suits_rows = min(rows // 8, 32) <= block_m <= rows or max(k_width, v_width) > 256
        if suits_rows and suits_warps and suits_registers and _may_fit(problem, config, target):
            yield config


def _hopper_configs(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    k_width, v_width = (padded_width(dim, 16) for dim in (problem.head_dim, problem.v_head_dim))
    for values in itertools.product(*_CHOICES[HOPPER].values()):
        block_m, block_n, stages, holds_queries, _, claims_jobs, *_, packs_heads = values
        if packs_heads and not _can_pack_heads(problem, block_m):
            continue
        if (claims_jobs and not _has_uneven_work(problem)) or (block_n == 32 and max(k_width, v_width) <= 256):
            continue
        if holds_queries and not held_channels(problem, block_n, room_for_tiles(block_m)):
            continue
        buffers = 2 * (query_stages(problem) * block_m * k_width + stages * block_n * (k_width + v_width))
        if buffers < target.shared_memory - 4096:
            yield _hopper(*values)
