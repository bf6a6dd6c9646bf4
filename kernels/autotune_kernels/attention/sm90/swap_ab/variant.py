"""`sm90_swap_ab`: a chunk of queries against a quantized cache on Hopper, with no scratch for K and V."""

from collections.abc import Iterator

from autotune_kernels.attention.estimate import Traits
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import Schedule
from autotune_kernels.attention.sm90.sizes import starting_registers
from autotune_kernels.attention.tiles import has_few_rows, plain_caches, query_rows
from autotune_kernels.attention.variant import Choices, Variant, combinations
from autotune_kernels.op import Config, Launch
from autotune_kernels.runtime.targets import Target

_TILE = {"block_m": 128, "block_n": 64, "stages": 3}


class Sm90SwapAB(Variant):
    name = "sm90_swap_ab"
    schedules = (Schedule.SPLIT_KV,)

    def choices(self, problem: AttentionProblem) -> Choices:
        return {
            **{key: (value,) for key, value in _TILE.items()},
            "splits_per_sm": (0, 1, 2, 4),
            "fills_waves": (True, False),
        }

    def can_run(self, problem: AttentionProblem, config: Config, target: Target) -> bool:
        suits_caches = plain_caches(problem) == 0 and {problem.head_dim, problem.v_head_dim} <= {128, 256}
        return target.capability == 90 and suits_caches and problem.bias != "mask"

    def launches(self, problem: AttentionProblem, config: Config, draft: Launch, target: Target) -> list[Launch]:
        from autotune_kernels.attention.sm90.swap_ab.launch import launch

        return [launch(problem, draft, self.register_limit(problem, config))]

    def space(self, problem: AttentionProblem, target: Target) -> Iterator[Config]:
        if not has_few_rows(problem):
            yield from combinations(**self.choices(problem))

    def defaults(self, problem: AttentionProblem, target: Target) -> Iterator[Config]:
        """Staging costs the same however few rows read it. Score terms would need a new maximum at every tile."""
        rows, dim = query_rows(problem), min(problem.head_dim, problem.v_head_dim)
        if (
            64 < rows <= dim**2 // 64
            and problem.keys_read >= 8 * rows
            and problem.bias == "none"
            and not problem.softcap
        ):
            yield {**_TILE, "splits_per_sm": 1, "fills_waves": True}

    def register_limit(self, problem: AttentionProblem, config: Config) -> int:
        return starting_registers(_consumers(problem))

    def traits(self, problem: AttentionProblem, config: Config) -> Traits:
        return Traits(4 * _consumers(problem), config["block_m"], config["stages"] - 1, is_warp_specialized=True)


def _consumers(problem: AttentionProblem) -> int:
    return 1 + problem.v_head_dim // 128
