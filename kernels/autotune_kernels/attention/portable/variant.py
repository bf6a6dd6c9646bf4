"""`portable`: plain Triton, for every problem on every architecture."""

from collections.abc import Iterator

from autotune_kernels.arithmetic import next_power_of_two
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import Schedule, Tiling, gains_from_stream_k
from autotune_kernels.attention.tiles import has_few_rows, needs_gathering, query_rows, tile_widths
from autotune_kernels.attention.variant import Choices, Variant, combinations, tile
from autotune_kernels.op import Config, Launch
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.runtime.targets import Target

_BOOL = (False, True)
_SPLITS_PER_SM = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_TILE: Choices = {
    "block_m": (4, 8, 16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "warps": (1, 2, 4, 8, 16),
    "stages": (1, 2, 3, 4, 5),
}
_ONE_LOOP = {"unmasked_loop": False, "staged": False}
_AMPLE_STEP = 32 * 1024


class Portable(Variant):
    name = "portable"
    schedules = tuple(Schedule)

    def choices(self, problem: AttentionProblem) -> Choices:
        if problem.is_step:
            return {**_TILE, "splits_per_sm": _SPLITS_PER_SM}
        staging = _BOOL if needs_gathering(problem) and problem.phase == "prefill" else (False,)
        choices = {**_TILE, "splits_per_sm": (0, *_SPLITS_PER_SM), "unmasked_loop": _BOOL, "staged": staging}
        return {**choices, "integer_values": _BOOL} if problem.dtype == "int8" else choices

    def can_run(self, problem: AttentionProblem, config: Config, target: Target) -> bool:
        return problem.dtype != "int8" or bool(config["block_n"] >= 32)

    def launches(self, problem: AttentionProblem, config: Config, draft: Launch, target: Target) -> list[Launch]:
        from autotune_kernels.attention.portable.launch import launch

        return [launch(problem, config, draft, self.register_limit(problem, config))]

    def space(self, problem: AttentionProblem, target: Target) -> Iterator[Config]:
        for config in (_for_few_rows if has_few_rows(problem) else _for_many_rows)(problem, target):
            if _may_fit(problem, config, target):
                yield from (
                    [config | {"integer_values": each} for each in _BOOL] if problem.dtype == "int8" else [config]
                )

    def defaults(self, problem: AttentionProblem, target: Target) -> list[Config]:
        """Ever smaller, down to one that fits any card."""
        configs = [_likely_best(problem, target)]
        if problem.dtype == "int8":
            # Hopper's matmul cannot read int8 values as they lie, and turning them round costs more than it saves.
            configs[0]["integer_values"] = target.capability != 90
        narrowest = 32 if problem.dtype == "int8" else 16
        for key, least in (("stages", 2), ("block_n", 32), ("block_m", 32), ("block_n", narrowest), ("block_m", 16)):
            while configs[-1][key] > least:
                configs.append({**configs[-1], key: configs[-1][key] - 1 if key == "stages" else configs[-1][key] // 2})
        return [*(config for config in configs if _may_fit(problem, config, target)), {**configs[-1], "stages": 1}]

    def step_configs(self, problem: AttentionProblem, schedule: Schedule, target: Target) -> list[Config]:
        width = max(tile_widths(problem))
        if schedule is Schedule.STREAM_K:
            rows = min(max(next_power_of_two(query_rows(problem)), 4), 64)
            keys = min(next_power_of_two(max(8192 // width, 16)), 128)
            per_sm = 3 if problem.is_quantized and rows <= 16 and keys >= 32 else 2
            return [tile(rows, keys, 4, 3, per_sm), tile(rows, max(keys // 2, 16), 4, 3, 3), tile(rows, keys, 4, 2, 2)]
        if width <= 128:
            return [tile(64, 64, 4, 3, 2), tile(128, 64, 8, 3, 1), tile(128, 32, 4, 2, 2), tile(64, 32, 4, 2, 3)]
        if width <= 256:
            return [tile(64, 32, 4, 2, 2), tile(128, 32, 8, 2, 1), tile(64, 16, 4, 2, 2)]
        smallest = tile(32, 16, 8, 2, 1)
        has_room = width <= 512 or target.shared_memory >= 128 * 1024
        return [_for_widest_heads(target), smallest] if has_room else [smallest]


def _likely_best(problem: AttentionProblem, target: Target) -> Config:
    rows, width = query_rows(problem), max(tile_widths(problem))
    if has_few_rows(problem) and problem.phase == "decode":
        # Dequantizing needs more programs to hide it, and a large batch gains from more again.
        is_crowded = problem.batch * problem.kv_heads > target.multiprocessors
        splits_per_sm = (8 if is_crowded else 3) if problem.is_quantized else 2
        # Stream-K has two programs, however large the batch, and with narrow tiles Hopper's memory would idle.
        is_narrow = (
            width <= 64 and not problem.is_quantized and target.capability == 90 and gains_from_stream_k(problem)
        )
        keys = 128 if is_narrow else 64 if width <= 128 else 32
        return tile(max(next_power_of_two(rows), 4), keys, 4, 3, splits_per_sm) | _ONE_LOOP
    if width <= 128:
        config = tile(64, 64, 4, 3, 2 if problem.phase == "decode" else 1)
    else:
        config = tile(64, 32, 4, 2, 1) if width <= 256 else _for_widest_heads(target)
    return config | _ONE_LOOP | {"staged": problem.is_quantized and problem.phase == "prefill" and rows > 256}


def _for_widest_heads(target: Target) -> Config:
    return tile(64 if target.shared_memory > 200_000 else 32, 32, 8, 2, 1)


def _may_fit(problem: AttentionProblem, config: Config, target: Target) -> bool:
    """By the shared memory for Q, K and V. Only the compiler knows the rest."""
    widths, plain_bits = tile_widths(problem), 8 if problem.dtype == "int8" else 16
    formats = (KV_FORMATS[name] for name in (problem.k_quant, problem.v_quant))
    bits = [plain_bits if config["staged"] else min(each.code_bits, plain_bits) for each in formats]
    key_bits = sum(width * bit for width, bit in zip(widths, bits, strict=True))
    all_bits = (config["stages"] - 1) * config["block_n"] * key_bits + config["block_m"] * widths[0] * plain_bits
    return bool(all_bits // 8 <= target.shared_memory)


def _for_few_rows(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    rows, (k_width, v_width) = next_power_of_two(query_rows(problem)), tile_widths(problem)

    def step_values(config: Config) -> float:
        """Of K and V in a tile of every program, for each SM."""
        programs = Tiling.of(problem, config, target).programs
        return float(programs * config["block_n"] * (k_width + v_width) / target.multiprocessors)

    # On Hopper, small steps keep up with memory only at full clocks: they tie in a sweep, and lose 11% on a busy card.
    least_step = 0.75 * min(step_values(_likely_best(problem, target)), _AMPLE_STEP) * (target.capability == 90)
    sides = {"block_m": sorted({max(rows, 4), max(rows, 16)}), "block_n": (16, 32, 64, 128)}
    for config in combinations(**sides, warps=(1, 2, 4, 8), stages=(2, 3, 4), splits_per_sm=_SPLITS_PER_SM):
        values_per_thread = config["block_n"] * (k_width + v_width) // (32 * config["warps"])
        sums_per_thread = max(config["block_m"], 16) * v_width // (32 * config["warps"])
        is_busy = config["block_n"] >= 8 * config["warps"] and values_per_thread >= min(64, k_width)
        if is_busy and values_per_thread <= 288 and sums_per_thread <= 128 and step_values(config) >= least_step:
            yield config | _ONE_LOOP


def _for_many_rows(problem: AttentionProblem, target: Target) -> Iterator[Config]:
    rows, (k_width, v_width) = next_power_of_two(query_rows(problem)), tile_widths(problem)
    is_wide = max(k_width, v_width) > 128
    sides = (16, 32, 64, 128) if is_wide else (32, 64, 128)
    splits = (1, 2, 4, 8) if problem.phase == "decode" else (0, 1, 2, 4)
    loops = {"splits_per_sm": splits, "unmasked_loop": _BOOL, "staged": _BOOL}
    for config in combinations(block_m=sides, block_n=sides, warps=(2, 4, 8), stages=(2, 3, 4), **loops):
        block_m, warps = config["block_m"], config["warps"]
        sums_per_thread = block_m * (v_width + config["block_n"]) // (32 * warps)
        # Warps share rows only where a row's channels are too many for one.
        suits_warps = 16 <= block_m // warps <= 32 or (is_wide and block_m // warps < 16 and warps > 2)
        suits_rows = min(rows // 8, 32) <= block_m <= rows or max(k_width, v_width) > 256
        if suits_rows and suits_warps and min(32, v_width) <= sums_per_thread <= 192:
            yield config
