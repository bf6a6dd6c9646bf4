"""`mla` and `sm90_mla`."""

from collections.abc import Iterator
from dataclasses import dataclass

from autotune_kernels.attention.decode.variants import GluonMainloop
from autotune_kernels.attention.estimate import Traits
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import Schedule
from autotune_kernels.attention.sm90.sizes import WARPGROUP_ROWS, starting_registers
from autotune_kernels.attention.tiles import query_rows
from autotune_kernels.attention.variant import Choices, combinations, tile
from autotune_kernels.op import Config
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.runtime.targets import Target

_FEW_ROWS = 16


class Mla(GluonMainloop):
    name, module = "mla", "mla.few_rows"
    reads_latent_once = True

    def choices(self, problem: AttentionProblem) -> Choices:
        sides = {"block_m": (8, 16), "block_n": (32, 64, 128)}
        return {**sides, "warps": (2, 4, 8), "stages": (1, 2, 3, 4), "splits_per_sm": (1, 2, 3, 4)}

    def can_run(self, problem: AttentionProblem, config: Config, target: Target) -> bool:
        """Each warp takes 16 keys, and then at least 16 words of their values."""
        words = problem.v_head_dim // KV_FORMATS[problem.v_quant].planes
        return _has_two_runs(problem) and bool(16 * config["warps"] == config["block_n"] <= words)

    def space(self, problem: AttentionProblem, target: Target) -> Iterator[Config]:
        """Those whose programs all run at once, and have a tile loading while another is in use."""
        rows = 8 if query_rows(problem) <= 8 else _FEW_ROWS
        for config in combinations(**{**self.choices(problem), "block_m": (rows,)}):
            programs = config["splits_per_sm"]
            fits = programs * _shared_bytes(problem, config) <= target.shared_memory and programs * config["warps"] <= 8
            if fits and programs * config["stages"] > 1 and self.can_run(problem, config, target):
                yield config

    def defaults(self, problem: AttentionProblem, target: Target) -> list[Config]:
        """Two stages, which overlap loading, and then the most warps, in programs of four where those fit."""

        def rank(config: Config) -> tuple[int, ...]:
            warps = config["warps"]
            return config["stages"] != 2, -warps * config["splits_per_sm"], abs(warps - 4)

        return sorted(self.space(problem, target), key=rank) if problem.phase != "prefill" else []

    def step_configs(self, problem: AttentionProblem, schedule: Schedule, target: Target) -> list[Config]:
        return self.defaults(problem, target)[:4] if schedule is Schedule.STREAM_K else []


@dataclass(frozen=True)
class Warpgroups:
    qk_registers: int
    loader: bool


class Sm90Mla(GluonMainloop):
    name, module = "sm90_mla", "mla.sm90"
    schedules = tuple(Schedule)
    reads_latent_once = True

    def choices(self, problem: AttentionProblem) -> Choices:
        config = tile(WARPGROUP_ROWS, 64, 8, 2, 1)
        own = {"qk_registers": (136, 152), "loader": (False,) if problem.is_quantized else (False, True)}
        return {**{key: (value,) for key, value in config.items()}, **own}

    def loop(self, config: Config) -> Warpgroups:
        return Warpgroups(config["qk_registers"], config["loader"])

    def can_run(self, problem: AttentionProblem, config: Config, target: Target) -> bool:
        """A tile's weights take the place of its tail."""
        has_room = problem.head_dim - problem.v_head_dim == config["block_n"]
        return target.capability == 90 and _has_two_runs(problem) and has_room

    def register_limit(self, problem: AttentionProblem, config: Config) -> int:
        return starting_registers(2 + config["loader"])

    def defaults(self, problem: AttentionProblem, target: Target) -> Iterator[Config]:
        if query_rows(problem) > _FEW_ROWS:
            yield from combinations(**self.choices(problem))

    def step_configs(self, problem: AttentionProblem, schedule: Schedule, target: Target) -> Iterator[Config]:
        if schedule is Schedule.CLAIMS or query_rows(problem) > _FEW_ROWS:
            yield from combinations(**self.choices(problem))

    def traits(self, problem: AttentionProblem, config: Config) -> Traits:
        return Traits(config["warps"], config["block_m"], 1, is_warp_specialized=True, hides_softmax=True)


def _has_two_runs(problem: AttentionProblem) -> bool:
    """A tail's block scales are copied two at a time."""
    tails = (64,) if KV_FORMATS[problem.k_quant].has_blocks else (32, 64)
    suits_channels = problem.v_head_dim in (256, 512) and problem.head_dim - problem.v_head_dim in tails
    return problem.latent and suits_channels and problem.bias != "mask"


def _shared_bytes(problem: AttentionProblem, config: Config) -> int:
    """The tiles, the queries, the scores that warps exchange, and the driver's KiB."""
    tiles = config["stages"] * config["block_n"] * KV_FORMATS[problem.k_quant].row_bytes(problem.head_dim)
    return int(tiles + config["block_m"] * (2 * problem.head_dim + 4 * config["block_n"])) + 1024
