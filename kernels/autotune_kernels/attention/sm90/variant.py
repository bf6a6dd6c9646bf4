"""`sm90`: prefill on Hopper, from 16-bit K and V that TMA can read. Others are staged first."""

from collections.abc import Iterator

from autotune_kernels.attention.estimate import Traits
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import Schedule
from autotune_kernels.attention.sm90.sizes import (
    WARPGROUP_ROWS,
    Registers,
    held_channels,
    query_stages,
    run_widths,
    starting_registers,
    suits_channels,
    tile_registers,
    usual_tile,
)
from autotune_kernels.attention.tiles import needs_gathering
from autotune_kernels.attention.variant import Choices, Variant, combinations
from autotune_kernels.op import Config, Launch
from autotune_kernels.runtime.targets import Target

_BOOL = (True, False)


class Sm90(Variant):
    name = "sm90"
    schedules = (Schedule.SPLIT_KV,)
    row_run = WARPGROUP_ROWS

    def choices(self, problem: AttentionProblem) -> Choices:
        return {
            "block_m": (64, 128, 192, 256),
            "block_n": (32, 64, 128),
            "stages": (2, 3),
            "splits_per_sm": (0, 1),
            "staged": (needs_gathering(problem),),
            **dict.fromkeys(("hold_queries", "persistent", "claims_tiles", "pack_gqa", "fills_waves"), _BOOL),
        }

    def can_run(self, problem: AttentionProblem, config: Config, target: Target) -> bool:
        if target.capability != 90 or problem.phase != "prefill" or problem.dtype == "int8" or problem.bias == "mask":
            return False
        suits_tma = problem.head_dim <= 512 and problem.head_dim % 8 == problem.v_head_dim % 8 == 0
        return (
            suits_tma
            and suits_channels(problem, config["block_m"])
            and (config["persistent"] or not config["claims_tiles"])
        )

    def launches(self, problem: AttentionProblem, config: Config, draft: Launch, target: Target) -> list[Launch]:
        from autotune_kernels.attention.sm90.launch import launches

        held = _held_channels(problem, config) * config["hold_queries"]
        return launches(problem, config, draft, held, _registers(config), target)

    def space(self, problem: AttentionProblem, target: Target) -> Iterator[Config]:
        k_width, v_width = map(sum, run_widths(problem))
        for config in combinations(**self.choices(problem)):
            is_moot = (
                (config["pack_gqa"] and not _can_pack(problem, config))
                or (config["claims_tiles"] and not _has_uneven_work(problem))
                or (config["hold_queries"] and not _held_channels(problem, config))
                or (config["block_n"] == 32 and max(k_width, v_width) <= 256)
            )
            values = query_stages(problem) * config["block_m"] * k_width + config["stages"] * config["block_n"] * (
                k_width + v_width
            )
            spills = tile_registers(problem, config["block_n"]) > _registers(config).for_tiles
            if not (is_moot or spills) and 2 * values < target.shared_memory - 4096:
                yield config

    def defaults(self, problem: AttentionProblem, target: Target) -> Iterator[Config]:
        """It starts slowly, so it needs long work tiles, and enough of them."""
        k_width, v_width = map(sum, run_widths(problem))
        width = max(k_width, v_width)
        if width >= 64 and problem.keys_read >= (1024 if width <= 256 else 256) and problem.q_len >= 128:
            sides = usual_tile(v_width if k_width <= 192 else width)  # such keys leave room for the longer tile
            yield {
                **sides,
                "stages": 2,
                # A whole prompt has work tiles enough, and a binary that may split is a little slower.
                "splits_per_sm": int(problem.q_len < problem.seqlen),
                "staged": needs_gathering(problem),
                "hold_queries": v_width <= 128 and _held_channels(problem, sides) > 0,
                "persistent": True,
                "claims_tiles": _has_uneven_work(problem),
                "pack_gqa": _can_pack(problem, sides),
                "fills_waves": True,
            }

    def register_limit(self, problem: AttentionProblem, config: Config) -> int:
        return starting_registers(_consumers(config))

    def traits(self, problem: AttentionProblem, config: Config) -> Traits:
        warps, tiles_ahead = 4 * _consumers(config), config["stages"] - 1
        return Traits(warps, config["block_m"], tiles_ahead, is_warp_specialized=True, hides_softmax=True)


def _consumers(config: Config) -> int:
    return max(int(config["block_m"]) // WARPGROUP_ROWS, 2)


def _registers(config: Config) -> Registers:
    """Two consumers leave the loaders no more than the least."""
    return Registers(_consumers(config), 24 if _consumers(config) == 2 else 32)


def _held_channels(problem: AttentionProblem, config: Config) -> int:
    return held_channels(problem, config["block_n"], _registers(config).for_tiles)


def _can_pack(problem: AttentionProblem, config: Config) -> bool:
    return problem.group_size > 1 and bool(config["block_m"] > WARPGROUP_ROWS)


def _has_uneven_work(problem: AttentionProblem) -> bool:
    """Whether lengths may differ, which no order fixed on the host can balance."""
    return problem.batch > 1 and (problem.varlen or problem.min_seqlen is not None or problem.q_len < problem.seqlen)
