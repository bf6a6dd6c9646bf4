"""`sm90_paged`: a step's long sequences on Hopper."""

from collections.abc import Iterator

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import Schedule
from autotune_kernels.attention.sm90.sizes import suits_channels, usual_tile
from autotune_kernels.attention.tiles import has_small_pages, plain_caches, tile_widths
from autotune_kernels.attention.variant import Choices, Variant
from autotune_kernels.op import Config, Launch
from autotune_kernels.runtime.targets import Target

_FEWEST_ROWS_TO_STAGE = 2048


class Sm90Paged(Variant):
    name = "sm90_paged"
    schedules = (Schedule.CLAIMS,)

    def choices(self, problem: AttentionProblem) -> Choices:
        """Keys that `staged_reads` tiles of rows will read are staged. With 0, none are."""
        return {"block_m": (64, 128), "block_n": (32, 64, 128), "stages": (2, 3, 4), "staged_reads": (0, 4, 8, 12)}

    def can_run(self, problem: AttentionProblem, config: Config, target: Target) -> bool:
        suits_caches = plain_caches(problem) != 1 and {problem.head_dim, problem.v_head_dim} <= {64, 128, 256, 512}
        return target.capability == 90 and suits_caches and suits_channels(problem, config["block_m"])

    def launches(self, problem: AttentionProblem, config: Config, draft: Launch, target: Target) -> list[Launch]:
        from autotune_kernels.attention.sm90.paged.launch import launches

        return launches(problem, config, draft, target)

    def step_configs(self, problem: AttentionProblem, schedule: Schedule, target: Target) -> Iterator[Config]:
        width = max(tile_widths(problem))
        is_slow_to_read = problem.is_quantized or has_small_pages(problem)
        may_stage = is_slow_to_read and problem.q_len * problem.group_size >= _FEWEST_ROWS_TO_STAGE
        for reads in (8, 0) if may_stage else (0,):
            yield {**usual_tile(width), "stages": 2 + (width <= 64), "staged_reads": reads}
