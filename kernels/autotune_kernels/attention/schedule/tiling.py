"""How a config cuts a problem into programs, outside steps. Planning and the compile-only estimate both go by this."""

from dataclasses import dataclass
from enum import Enum, auto

from autotune_kernels.arithmetic import ceil_div
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.tiles import is_chunk, query_rows
from autotune_kernels.op import Config
from autotune_kernels.runtime.targets import Target

MAX_SPLITS = 256
ROUND_SPLITS = 64
STAGING_BYTES = 256 * 2**20
"""Dequantized K and V take at most this much scratch, or one head's worth where that is more."""
STAGING_TILE = 32
PARTIALS_BYTES = 256 * 2**20
"""Partial results take at most this much, unless the caller chooses `num_splits`."""
FEWEST_KEYS_FOR_STREAM_K = 1500
"""In a default. With fewer, the longest sequence holds the others up by little more than stream-K costs."""
_MOST_KEYS_FOR_STREAM_K = 2**34
"""In a batch. Its tiles are counted in 32 bits."""
_MOST_WAVES = 4
"""Of split work tiles. This bounds the loss on a cache that is far from full."""


class Schedule(Enum):
    SPLIT_KV = auto()
    STREAM_K = auto()
    CLAIMS = auto()


def schedule_of(problem: AttentionProblem, config: Config) -> Schedule:
    """One sequence needs no stream-K: its splits are equal stretches already."""
    row_tiles = ceil_div(problem.q_len * problem.group_size, config["block_m"])
    is_countable = problem.batch * row_tiles * problem.keys_read < _MOST_KEYS_FOR_STREAM_K
    is_asked_for = config.get("stream_k") and config["splits_per_sm"]
    return Schedule.STREAM_K if is_asked_for and problem.batch > 1 and is_countable else Schedule.SPLIT_KV


def gains_from_stream_k(problem: AttentionProblem) -> bool:
    """As far as a default can tell. A mask's sequences are all of one length."""
    is_long = problem.keys_read >= FEWEST_KEYS_FOR_STREAM_K
    return problem.phase == "decode" and problem.batch > 1 and is_long and problem.bias != "mask"


@dataclass(frozen=True)
class Tiling:
    """KV heads are counted through the whole batch."""

    batch: int
    kv_heads: int
    kv_heads_per_launch: int
    packed_heads: int
    """The query heads that share a tile: a whole group, or 1."""
    row_tiles: int
    work_per_kv_head: int
    splits: int
    workers: int
    """Under stream-K, whose tiles of rows share these in place of having `splits` each. Otherwise 0."""
    abreast: int

    @property
    def shares(self) -> float:
        """Into how many programs' work the keys of an average tile of rows are divided."""
        return self.workers * self.abreast / (self.batch * self.row_tiles) if self.workers else self.splits

    @property
    def pieces(self) -> float:
        """The partial results for each row. Workers straddle sequences."""
        return self.shares + 1 if self.workers else self.splits

    @property
    def programs(self) -> int:
        """Of one launch, if each takes one work tile or one of `workers`."""
        return round(self.kv_heads_per_launch * self.work_per_kv_head * self.shares)

    @classmethod
    def of(
        cls, problem: AttentionProblem, config: Config, target: Target, row_run: int = 1, num_splits: int = 0
    ) -> "Tiling":
        """`row_run` is the variant's. The caller's `num_splits` overrides the config's splits, and stream-K."""
        kv_heads = per_launch = problem.batch * problem.kv_heads
        if config.get("staged"):
            head_bytes = 2 * staged_tokens(problem) * (problem.head_dim + problem.v_head_dim)
            per_launch = ceil_div(kv_heads, ceil_div(kv_heads, max(STAGING_BYTES // head_bytes, 1)))
        packed = problem.group_size if config.get("pack_gqa", True) else 1
        row_tiles = ceil_div(ceil_div(problem.q_len, row_run) * row_run * packed, config["block_m"])
        work_tiles = row_tiles * problem.group_size // packed

        to_fill = config["splits_per_sm"] * target.multiprocessors // (per_launch * work_tiles)
        # With fewer keys than this, a split's partial results cost more to move than its keys.
        fewest_keys = 4 * min(problem.q_len * packed, config["block_m"])
        # Staging takes turns with its scratch, but the partial results of all launches wait for one combine.
        most_splits = PARTIALS_BYTES // partial_bytes(problem)
        wanted = max(min(to_fill, problem.keys_read // fewest_keys, most_splits), 1)
        if config["splits_per_sm"] and config.get("fills_waves") and (problem.phase == "decode" or is_chunk(problem)):
            work_cost = problem.keys_read / fewest_keys
            wanted = _splits_to_fill_waves(wanted, most_splits, per_launch * work_tiles, work_cost, target)
        tiles = ceil_div(problem.keys_read, config["block_n"])
        splits = max(min(num_splits or _without_spare_splits(wanted, tiles), tiles, MAX_SPLITS), 1)
        workers = 0
        if not num_splits and schedule_of(problem, config) is Schedule.STREAM_K:
            most_pieces = max(min(tiles, problem.keys_read // fewest_keys), 1)
            workers = min(
                stream_k_workers(problem, config, target),
                problem.batch * row_tiles // abreast(problem, config) * most_pieces,
            )
        return cls(
            problem.batch,
            kv_heads,
            per_launch,
            packed,
            row_tiles,
            work_tiles,
            splits,
            workers,
            abreast(problem, config),
        )


def abreast(problem: AttentionProblem, config: Config) -> int:
    """The tiles of rows that a stream-K worker takes side by side."""
    return ceil_div(query_rows(problem), config["block_m"]) if problem.latent else 1


def stream_k_workers(problem: AttentionProblem, config: Config, target: Target) -> int:
    """Each has a program for every KV head and tile `abreast`, and each program two tiles of partial results."""
    most_programs = PARTIALS_BYTES // (2 * config["block_m"] * _row_bytes(problem))
    programs = min(config["splits_per_sm"] * target.multiprocessors, most_programs)
    return int(max(programs // (problem.kv_heads * abreast(problem, config)), 1))


def partial_bytes(problem: AttentionProblem) -> int:
    """Of one split."""
    return problem.batch * problem.q_len * problem.heads * _row_bytes(problem)


def staged_tokens(problem: AttentionProblem) -> int:
    return ceil_div(problem.keys_read, STAGING_TILE) * STAGING_TILE


def _row_bytes(problem: AttentionProblem) -> int:
    """A partial result's sums, maximum and total weight, in fp32."""
    return 4 * (problem.v_head_dim + 2)


def _without_spare_splits(splits: int, tiles: int) -> int:
    """A few splits over a round number only slow the combining, unless they shorten the longest."""
    left_over = splits % ROUND_SPLITS
    are_spare = 32 * left_over <= splits and ceil_div(tiles, splits - left_over) == ceil_div(tiles, splits)
    return splits - left_over if are_spare else splits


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
