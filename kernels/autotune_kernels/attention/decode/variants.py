"""`swap_ab` and `warp_split`: Gluon for a few rows, on every architecture. They copy their tiles alike."""

from collections.abc import Hashable, Iterator

from autotune_kernels.attention.estimate import Traits
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import ROUND_SPLITS, Schedule, gains_from_stream_k
from autotune_kernels.attention.tiles import has_few_rows, has_small_pages, plain_caches, query_rows, tile_widths
from autotune_kernels.attention.variant import Choices, Variant, combinations, tile
from autotune_kernels.op import Config, Launch
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.runtime.targets import Target

_WARPS_TO_FILL = 8
"""As many as an SM has room for at 255 registers."""
_FEWEST_KEYS = 256
"""For a 16-bit default. With fewer, a program's start takes much of its time."""


class GluonMainloop(Variant):
    """Its `attend_NAME` loads by `kv_copy`."""

    module: str
    fewest_registers = 168

    def launches(self, problem: AttentionProblem, config: Config, draft: Launch, target: Target) -> list[Launch]:
        from autotune_kernels.attention.decode.launch import launch

        registers = self.register_limit(problem, config)
        return [launch(self.module, self.name, problem, config, draft, self.loop(config), registers)]

    def loop(self, config: Config) -> Hashable:
        """What it gets as LOOP."""
        return int(config["stages"])

    def register_limit(self, problem: AttentionProblem, config: Config) -> int:
        """Left to itself, ptxas may take 170, or spill."""
        return self.registers_to_run_at_once(config)

    def traits(self, problem: AttentionProblem, config: Config) -> Traits:
        return Traits(config["warps"], config["block_m"], config["stages"])


class _Decode(GluonMainloop):
    head_dims: set[int]

    def can_run(self, problem: AttentionProblem, config: Config, target: Target) -> bool:
        if problem.dtype == "int8" or problem.bias == "mask" or {problem.head_dim, problem.v_head_dim} - self.head_dims:
            return False
        # Dequantizing hides best behind warps that never wait for each other. 16-bit tiles are too large for one.
        suits_warps = plain_caches(problem) == (0 if config["warps"] == 1 else 2)
        return suits_warps and bool(16 <= config["block_n"] // config["warps"] <= 64)


class WarpSplit(_Decode):
    name, module = "warp_split", "decode.warp_split"
    head_dims = {64, 128}  # noqa: RUF012 (a warp has no registers for wider sums and queries)

    def choices(self, problem: AttentionProblem) -> Choices:
        sides = {"block_m": (16,), "block_n": (32, 64, 128)}
        return {**sides, "warps": (2, 4), "stages": (1, 2, 3), "splits_per_sm": (1, 2, 3, 4)}

    def space(self, problem: AttentionProblem, target: Target) -> Iterator[Config]:
        for config in combinations(**self.choices(problem)) if has_few_rows(problem) else ():
            if _suits_several_warps(problem, config, 2 * problem.head_dim, target):
                yield config

    def defaults(self, problem: AttentionProblem, target: Target) -> Iterator[Config]:
        """With 8 rows, `swap_ab` has half the matmuls, but stream-K's two programs gain more from the shorter loop."""
        if query_rows(problem) > 8 or gains_from_stream_k(problem):
            yield from _defaults_for_16_bits(problem, 16, target)

    def step_configs(self, problem: AttentionProblem, schedule: Schedule, target: Target) -> Iterator[Config]:
        if query_rows(problem) <= 16:
            yield from (tile(16, _small_tile_keys(problem), 2, 2, programs) for programs in (2, 4))


class SwapAB(_Decode):
    name, module = "swap_ab", "decode.swap_ab"
    head_dims = {64, 128, 256}  # noqa: RUF012

    def choices(self, problem: AttentionProblem) -> Choices:
        sides = {"block_m": (8, 16), "block_n": (16, 32, 64, 128)}
        return {**sides, "warps": (1, 2, 4), "stages": (1, 2, 3), "splits_per_sm": (1, 2, 3, 4, 6, 8, 12, 16, 32)}

    def space(self, problem: AttentionProblem, target: Target) -> Iterator[Config]:
        rows, fewest_programs = _tile_rows(problem), _WARPS_TO_FILL // 2
        for config in combinations(**{**self.choices(problem), "block_m": (rows,)}) if has_few_rows(problem) else ():
            if not problem.is_quantized:
                # With 16 rows, repeating the softmax in every warp is slower than `warp_split`.
                if rows == 8 and _suits_several_warps(problem, config, 4 * config["block_n"], target):
                    yield config
            elif (
                _keys_per_sm(problem, target) >= 16 * _WARPS_TO_FILL
                and config["splits_per_sm"] >= fewest_programs
                and _suits_a_warp(problem, config, fewest_programs, target)
            ):
                yield config

    def defaults(self, problem: AttentionProblem, target: Target) -> Iterator[Config]:
        if not problem.is_quantized:
            yield from _defaults_for_16_bits(problem, 8, target)
            return
        kv_heads, rows = problem.batch * problem.kv_heads, _tile_rows(problem)
        needs_many_splits = kv_heads * ROUND_SPLITS < _WARPS_TO_FILL * target.multiprocessors
        if query_rows(problem) > rows or needs_many_splits or _keys_per_sm(problem, target) < 32 * _WARPS_TO_FILL:
            return
        # Without stream-K, a large batch needs more programs, for them to end together.
        is_crowded = kv_heads > target.multiprocessors and not gains_from_stream_k(problem)
        configs = (tile(rows, keys, 1, 1, _WARPS_TO_FILL * (1 + is_crowded)) for keys in (64, 32, 16))
        yield from (config for config in configs if _suits_a_warp(problem, config, _WARPS_TO_FILL, target))

    def step_configs(self, problem: AttentionProblem, schedule: Schedule, target: Target) -> list[Config]:
        rows = _tile_rows(problem)
        if not problem.is_quantized:
            return [tile(8, 64, 4, 1, 2), tile(8, 2 * _small_tile_keys(problem), 2, 1, 4)] * (query_rows(problem) <= 8)
        keys = min(_most_values(problem, rows) // (2 * max(tile_widths(problem))), 64)
        configs = [tile(rows, keys, 1, 1, 8), tile(rows, keys // 2, 1, 1, 12), tile(rows, keys // 2, 1, 2, 8)]
        # A page for each key takes registers too.
        return configs[:: -1 if has_small_pages(problem) else 1] * (query_rows(problem) <= 2 * rows)


def _defaults_for_16_bits(problem: AttentionProblem, rows: int, target: Target) -> Iterator[Config]:
    """Only Hopper has been timed. The fewer programs there are, the more loads each must have under way."""
    if target.capability != 90 or problem.phase != "decode" or query_rows(problem) > rows:
        return
    keys, crowding = _small_tile_keys(problem), problem.batch * problem.kv_heads / target.multiprocessors
    if gains_from_stream_k(problem):
        yield tile(rows, keys, 2, 2, 2) if keys >= 32 else tile(rows, 64, 4, 1, 2)
    elif keys < 32:  # such wide heads are as fast in plain Triton
        return
    elif 0.5 < crowding <= 1:  # each sequence has an SM to itself
        yield tile(rows, 2 * keys, 4, 2, 1)
    elif crowding > 4 and problem.keys_read >= _FEWEST_KEYS:  # a second wave of small programs would end unevenly
        yield tile(rows, 2 * keys, 4, 2, 2)
    elif crowding > 1 or problem.keys_read >= _FEWEST_KEYS:
        yield tile(rows, keys, 2, 2, 2)


def _small_tile_keys(problem: AttentionProblem) -> int:
    """For 16 KiB of K and V."""
    return 4096 // max(tile_widths(problem))


def _keys_per_sm(problem: AttentionProblem, target: Target) -> int:
    return problem.batch * problem.kv_heads * problem.keys_read // target.multiprocessors


def _tile_rows(problem: AttentionProblem) -> int:
    """A warp has registers for 16 rows of up to 128 channels."""
    return 16 if query_rows(problem) > 8 and max(problem.head_dim, problem.v_head_dim) <= 128 else 8


def _most_values(problem: AttentionProblem, rows: int) -> int:
    """Of a quantized tile of K and V, for which one warp has registers."""
    has_fifth_bits = 5 in {KV_FORMATS[name].code_bits for name in (problem.k_quant, problem.v_quant)}
    return 16384 if rows == 8 and not has_fifth_bits else 8192


def _values_a_warp(problem: AttentionProblem, config: Config) -> int:
    return int(config["block_n"] * (problem.head_dim + problem.v_head_dim) // config["warps"])


def _suits_a_warp(problem: AttentionProblem, config: Config, programs: int, target: Target) -> bool:
    fits_registers = _values_a_warp(problem, config) <= _most_values(problem, config["block_m"])
    return fits_registers and programs * _shared_bytes(problem, config) <= target.shared_memory


def _suits_several_warps(problem: AttentionProblem, config: Config, exchanged_row_bytes: int, target: Target) -> bool:
    """With fewer values the warps meet too often, and more do not fit in registers."""
    programs, shared = config["splits_per_sm"], _shared_bytes(problem, config) + config["block_m"] * exchanged_row_bytes
    run_at_once = programs * config["warps"] <= _WARPS_TO_FILL and programs * shared <= target.shared_memory
    return run_at_once and 4096 <= _values_a_warp(problem, config) <= 8192


def _shared_bytes(problem: AttentionProblem, config: Config) -> int:
    """A program's buffers, and the driver's KiB."""
    row_bytes = KV_FORMATS[problem.k_quant].row_bytes(problem.head_dim) + KV_FORMATS[problem.v_quant].row_bytes(
        problem.v_head_dim
    )
    return int(config["stages"] * config["block_n"] * row_bytes) + 1024
