"""What a Hopper program's warpgroups have room for."""

from typing import NamedTuple

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.tiles import padded_width, split_widths

WARPGROUP_ROWS = 64


class Registers(NamedTuple):
    """How a program divides them, for each thread."""

    consumers: int
    producer: int

    @property
    def consumer(self) -> int:
        return ((self.consumers + 1) * starting_registers(self.consumers) - self.producer) // self.consumers // 8 * 8

    @property
    def for_tiles(self) -> int:
        """Of a consumer's. With more, its loop spills."""
        return self.consumer * 5 // 6


def usual_tile(width: int) -> dict[str, int]:
    rows, keys = (128, 128) if width <= 128 else (128, 64) if width <= 256 else (64, 32)
    return {"block_m": rows, "block_n": keys}


def run_widths(problem: AttentionProblem) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of K's and of V's tile and tail. Where two warpgroups divide V's channels, it has no tail."""
    v_dim = problem.v_head_dim
    return split_widths(problem.head_dim, 16), split_widths(v_dim, 16) if v_dim <= 256 else (padded_width(v_dim, 16), 0)


def suits_channels(problem: AttentionProblem, block_m: int) -> bool:
    """Where a row's sums are too many for one warpgroup, two share 64 rows."""
    return (block_m == WARPGROUP_ROWS) == (problem.v_head_dim > 256)


def tile_registers(problem: AttentionProblem, block_n: int) -> int:
    """Of a consumer's thread: its sums, and a tile's scores and weights."""
    return min(sum(run_widths(problem)[1]), 256) // 2 + 3 * block_n // 4


def held_channels(problem: AttentionProblem, block_n: int, registers: int) -> int:
    """Of Q, that fit in so many registers beside the tiles: up to 128, or none."""
    channels = min(sum(run_widths(problem)[0]), 128)
    return channels if tile_registers(problem, block_n) + channels // 4 <= registers else 0


def query_stages(problem: AttentionProblem) -> int:
    """Narrow heads make short work tiles, so the next one's Q has to load early."""
    return 2 if problem.head_dim <= 64 else 1


def starting_registers(consumers: int) -> int:
    """Every warpgroup, the producer's too, starts with an equal share."""
    return 512 // (consumers + 1) // 8 * 8
