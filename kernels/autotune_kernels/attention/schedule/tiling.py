"""How a config cuts a problem into programs. Planning and the compile-only estimate both go by this."""

from dataclasses import dataclass

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.whole_sequences import (
    ALWAYS_DIVIDE,
    MOST_WORKERS,
    Programs,
    Tradeoff,
    Workers,
    plan_workers,
)
from autotune_kernels.op import Config
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.runtime.targets import Target

TILED, HOPPER, TRANSPOSED, HOPPER_TRANSPOSED = "tiled", "hopper", "transposed", "hopper_transposed"
SLICED = "sliced"
STREAMING = (TRANSPOSED, SLICED)
"""The decode variants in Gluon, which copy tiles alike."""
MAX_SPLITS = 256
ROUND_SPLITS = 64
STAGING_BYTES = 256 * 2**20
"""Dequantized K and V take at most this much scratch, or one head's worth where that is more."""
STAGING_TILE = 32
WARPGROUP_ROWS = 64
WARPS_TO_FILL = 8
"""As many as an SM has room for at 255 registers."""
PARTIALS_BYTES = 256 * 2**20
"""The splits' results take at most this much, unless the caller chooses `num_splits`."""
FEWEST_KEYS_FOR_STREAM_K = 1500
"""With fewer, the longest sequence holds the others up by little more than balancing costs."""
FEWEST_KEYS_FOR_EACH_LENGTH = 2.5
"""Every stream-K program reads all the lengths. In 16 bits, a large batch of shorter sequences does better in waves."""
_MOST_KEYS_FOR_STREAM_K = 2**34
"""In a batch. Its tiles are counted in 32 bits."""
_MOST_WAVES = 4
"""Of split work tiles. This bounds the loss on a cache that is far from full."""
_FULL_ENOUGH = 0.9
"""Of a stream-K decode's waves."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def has_few_rows(problem: AttentionProblem) -> bool:
    """So few for each KV head that the problem is bound by memory."""
    return problem.q_len * problem.group_size <= 32


def narrowest_tile(problem: AttentionProblem, kv_quant: str) -> int:
    """A matmul needs an inner size of 16 in each plane, or 32 in int8."""
    return 32 if problem.dtype == "int8" else 16 * KV_FORMATS[kv_quant].planes


def padded_width(dim: int, narrowest: int) -> int:
    return max(next_power_of_two(dim), narrowest)


def split_widths(dim: int, narrowest: int) -> tuple[int, int]:
    """Two tile widths that cover `dim` with less padding than one, such as 128 and 64 for 192; or one, and 0."""
    whole = padded_width(dim, narrowest)
    tail = padded_width(dim - whole // 2, narrowest)
    return (whole // 2, tail) if tail < whole // 2 else (whole, 0)


def tile_widths(problem: AttentionProblem) -> tuple[int, int]:
    """The channels of K and of V that a tile holds, padding included."""
    k_widths = split_widths(problem.head_dim, narrowest_tile(problem, problem.k_quant))
    return sum(k_widths), padded_width(problem.v_head_dim, narrowest_tile(problem, problem.v_quant))


def buffer_bytes(problem: AttentionProblem, config: Config) -> int:
    """The shared memory for a tiled config's Q, K and V. Only the compiler knows the rest."""
    widths = tile_widths(problem)
    plain_bits = 8 if problem.dtype == "int8" else 16
    bits = [
        plain_bits if config["staged"] else min(KV_FORMATS[name].code_bits, plain_bits)
        for name in (problem.k_quant, problem.v_quant)
    ]
    key_bits = sum(width * bit for width, bit in zip(widths, bits, strict=True))
    return int((config["stages"] - 1) * config["block_n"] * key_bits + config["block_m"] * widths[0] * plain_bits) // 8


def streaming_buffer_bytes(problem: AttentionProblem, config: Config) -> int:
    """The shared memory for a streaming config's K and V, all of which is being loaded at any time."""
    k_format, v_format = KV_FORMATS[problem.k_quant], KV_FORMATS[problem.v_quant]
    row_bytes = k_format.row_bytes(problem.head_dim) + v_format.row_bytes(problem.v_head_dim)
    return int(config["stages"] * config["block_n"] * row_bytes)


def fills_the_card(config: Config) -> bool:
    """Whether a decode is known to ask for as many programs as each SM has room for, at 255 registers.

    Twelve at 168 fill it too, but lose up to 15% on an H100 if the next kernel is let in early.
    """
    return bool(config["variant"] == TRANSPOSED and config["splits_per_sm"] % WARPS_TO_FILL == 0)


def register_limit(problem: AttentionProblem, config: Config) -> int | None:
    """So that a config's warps run at once, or in whole waves. Left to itself, ptxas may take 170, or spill."""
    if config["variant"] in STREAMING:
        if (config["splits_per_sm"], config["warps"]) == (8, 2) and not uses_stream_k(problem, config):
            return 128
        return 168 if config["splits_per_sm"] * config["warps"] == 12 else 255
    if not uses_stream_k(problem, config):
        return None
    warps = config["splits_per_sm"] * config["warps"]
    sums_per_thread = matmul_rows(config) * tile_widths(problem)[1] // (32 * config["warps"])
    if config["warps"] == 16:
        return 128
    if warps <= WARPS_TO_FILL or sums_per_thread >= 64:  # such a tile would spill in its loop
        return 255
    return 168 if warps % 3 == 0 else 128 if config["block_m"] <= 8 else 255


def matmul_rows(config: Config) -> int:
    """Tensor cores multiply 16 rows, however few the tile has, or 8 as their right operand."""
    return max(int(config["block_m"]), 8 if config["variant"] == TRANSPOSED else 16)


def math_warpgroups(problem: AttentionProblem, config: Config) -> int:
    """Of the two variants for Hopper."""
    if config["variant"] == HOPPER_TRANSPOSED:
        return 1 + problem.v_head_dim // 128
    # One for each 64 rows, or two that share 64 rows and divide V's channels.
    return max(int(config["block_m"]) // WARPGROUP_ROWS, 2)


def math_warps(problem: AttentionProblem, config: Config) -> int:
    if config["variant"] in (HOPPER, HOPPER_TRANSPOSED):
        return 4 * math_warpgroups(problem, config)
    return int(config["warps"])


def tile_registers(problem: AttentionProblem, block_n: int) -> int:
    """Of a Hopper consumer's thread: its sums, a tile's scores, and the weights of this tile and the last."""
    return min(padded_width(problem.v_head_dim, 16), 256) // 2 + block_n


def held_channels(problem: AttentionProblem, block_n: int, registers: int) -> int:
    """Of Q, that fit in so many registers beside the tiles: up to 128, or none."""
    channels = min(padded_width(problem.head_dim, 16), 128)
    return channels if tile_registers(problem, block_n) + channels // 4 <= registers else 0


def room_for_tiles(block_m: int) -> int:
    """Of the registers of a consumer in the `hopper` variant."""
    return 128 if block_m == 3 * WARPGROUP_ROWS else 208


def query_stages(problem: AttentionProblem) -> int:
    """The Hopper variant's buffers for Q. Narrow heads make short work tiles, so the next one's Q has to load early."""
    return 2 if problem.head_dim <= 64 else 1


@dataclass(frozen=True)
class Tiling:
    """KV heads are counted through the whole batch."""

    batch: int
    kv_heads: int
    kv_heads_per_launch: int
    packed_heads: int
    """The query heads that share a tile: a whole group, or 1. Only `hopper` has the choice."""
    row_tiles: int
    work_per_kv_head: int
    splits: int
    workers: int
    """Of a stream-K decode, whose sequences share these in place of having `splits` each. Otherwise 0."""
    launched_workers: int
    """Those beyond `workers` have work only if the sequences stay whole."""
    tradeoff: Tradeoff
    stays_whole: bool
    """Whether a sequence that fills the cache is left undivided, unless it is in a thin last wave."""
    last_pieces: int
    """The most that each of those is cut into, in workers beyond `launched_workers`. 1 leaves them whole."""

    @property
    def shares(self) -> float:
        """Into how many programs' work the keys of an average sequence are divided."""
        return self.workers / self.batch if self.workers else self.splits

    @property
    def pieces(self) -> float:
        """The partial results for each sequence. Workers that straddle sequences need room for one more."""
        return self.shares + 1 if self.workers else self.splits

    @property
    def programs(self) -> int:
        """Of one launch, if each takes one work tile or one of `workers`."""
        return round(self.kv_heads_per_launch * self.work_per_kv_head * self.shares)

    @classmethod
    def of(cls, problem: AttentionProblem, config: Config, target: Target, num_splits: int = 0) -> "Tiling":
        kv_heads = per_launch = problem.batch * problem.kv_heads
        if config["staged"]:
            head_bytes = 2 * staged_tokens(problem) * (problem.head_dim + problem.v_head_dim)
            per_launch = ceil_div(kv_heads, ceil_div(kv_heads, max(STAGING_BYTES // head_bytes, 1)))
        packed = problem.group_size if config.get("packs_heads", True) else 1
        rows = problem.q_len * packed
        run = WARPGROUP_ROWS if config["variant"] == HOPPER else 1  # a warpgroup's rows are all of one head
        row_tiles = ceil_div(ceil_div(problem.q_len, run) * run * packed, config["block_m"])
        work_tiles = row_tiles * problem.group_size // packed

        to_fill = config["splits_per_sm"] * target.multiprocessors // (per_launch * work_tiles)
        # With fewer keys than this, a split's partial results cost more to move than its keys.
        fewest_keys = 4 * min(rows, config["block_m"])
        # Staging takes turns with its scratch, but the partial results of all launches wait for one combine.
        most_splits = PARTIALS_BYTES // partial_bytes(problem)
        wanted = max(min(to_fill, problem.keys_read // fewest_keys, most_splits), 1)
        if config["splits_per_sm"] and _runs_in_waves(problem, config):
            work_cost = problem.keys_read / fewest_keys
            wanted = _splits_to_fill_waves(wanted, most_splits, per_launch * work_tiles, work_cost, target)
        tiles = ceil_div(problem.keys_read, config["block_n"])
        splits = max(min(num_splits or _without_spare_splits(wanted, tiles), tiles, MAX_SPLITS), 1)
        workers = Workers(0, 0, ALWAYS_DIVIDE, splits == 1)
        if not num_splits and uses_stream_k(problem, config):
            most_splits = min(most_splits - 1, problem.keys_read // max(fewest_keys, config["block_n"]), MAX_SPLITS)
            most_workers = min(problem.batch * max(most_splits, 1), MOST_WORKERS)
            workers = _workers(problem, config, row_tiles, most_workers, target)
        return cls(problem.batch, kv_heads, per_launch, packed, row_tiles, work_tiles, splits, *workers)


def partial_bytes(problem: AttentionProblem) -> int:
    """Of one split: each row's sums, maximum and total weight, in fp32."""
    return 4 * problem.batch * problem.q_len * problem.heads * (problem.v_head_dim + 2)


def uses_stream_k(problem: AttentionProblem, config: Config) -> bool:
    """Whether the batch's keys are shared out evenly, unless the caller splits. That takes room for one split more."""
    if problem.phase != "decode" or problem.dtype == "int8" or problem.bias == "mask":
        return False
    if may_leave_whole(problem, config) and problem.keys_read < FEWEST_KEYS_FOR_EACH_LENGTH * problem.batch:
        return False
    is_worth_it = (
        problem.batch > 1 and FEWEST_KEYS_FOR_STREAM_K <= problem.keys_read < _MOST_KEYS_FOR_STREAM_K / problem.batch
    )
    can_split = config["variant"] in (TILED, *STREAMING) and config["splits_per_sm"] > 0
    return is_worth_it and can_split and 2 * partial_bytes(problem) <= PARTIALS_BYTES


def may_leave_whole(problem: AttentionProblem, config: Config) -> bool:
    """Whether a decode can keep up with memory on fewer programs. One that dequantizes needs them all."""
    return bool(config["variant"] in STREAMING and not problem.is_quantized)


def _without_spare_splits(splits: int, tiles: int) -> int:
    """A few splits over a round number only slow the combining, unless they shorten the longest."""
    left_over = splits % ROUND_SPLITS
    are_spare = 32 * left_over <= splits and ceil_div(tiles, splits - left_over) == ceil_div(tiles, splits)
    return splits - left_over if are_spare else splits


def _runs_in_waves(problem: AttentionProblem, config: Config) -> bool:
    """A Hopper program has an SM to itself, and a chunk's work tiles all read about as many keys."""
    return config["variant"] in (HOPPER, HOPPER_TRANSPOSED) and problem.keys_read >= 4 * problem.q_len


def _splits_to_fill_waves(splits: int, most_splits: int, work_tiles: int, work_cost: float, target: Target) -> int:
    """Splits further where that saves 7%. `work_cost` is in units of what a split's partial results cost."""

    def cost(count: int) -> float:
        waves = ceil_div(work_tiles, target.multiprocessors // count)
        return waves * (work_cost / count + (count > 1))

    most_splits = min(most_splits, _MOST_WAVES * target.multiprocessors // max(work_tiles, _MOST_WAVES))
    for count in range(splits + 1, most_splits + 1):
        if cost(count) < 0.93 * cost(splits):
            splits = count
    return splits


def _workers(problem: AttentionProblem, config: Config, row_tiles: int, most_workers: int, target: Target) -> Workers:
    work_tiles = problem.kv_heads * row_tiles
    workers = min(_workers_to_fill(problem, config, work_tiles, target), most_workers)
    if row_tiles > 1 or not may_leave_whole(problem, config):
        return Workers(workers, workers, ALWAYS_DIVIDE, False)
    tile_bytes = streaming_buffer_bytes(problem, config) // config["stages"]
    programs = Programs(workers, work_tiles, tile_bytes, config["stages"], target)
    return plan_workers(problem.batch, ceil_div(problem.keys_read, config["block_n"]), programs)


def _workers_to_fill(problem: AttentionProblem, config: Config, work_tiles: int, target: Target) -> int:
    """The fewest that leave few of the config's programs idle. `work_tiles` is the programs of one worker."""
    wave = int(config["splits_per_sm"]) * target.multiprocessors
    # Many rows are bound by arithmetic, and a large batch of them gains from every program that there is room for.
    waves = 1 if has_few_rows(problem) else ceil_div(problem.batch * work_tiles, wave)
    while waves * wave // work_tiles * work_tiles < _FULL_ENOUGH * waves * wave:
        waves += 1
    return waves * wave // work_tiles


def staged_tokens(problem: AttentionProblem) -> int:
    return ceil_div(problem.keys_read, STAGING_TILE) * STAGING_TILE
