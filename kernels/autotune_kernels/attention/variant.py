"""The seam between one kernel and the op that searches, plans and estimates. Imports neither torch nor Triton."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from autotune_kernels.attention.estimate import Traits
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import Schedule, schedule_of
from autotune_kernels.op import Config, Launch
from autotune_kernels.runtime.targets import Target

Choices: TypeAlias = Mapping[str, Sequence[Any]]
SM_REGISTERS, MOST_REGISTERS = 65_536, 255


class Variant(ABC):
    """Its configs come without `variant` and `stream_k`, which the op adds. Those that it cannot run are skipped."""

    name: str
    schedules: tuple[Schedule, ...] = (Schedule.SPLIT_KV, Schedule.STREAM_K)
    row_run = 1
    """A tile's rows come in runs of so many tokens of one head."""
    reads_latent_once = False
    fewest_registers = 128
    """For each thread. With fewer it would spill."""

    @abstractmethod
    def choices(self, problem: AttentionProblem) -> Choices:
        """Its keys and their legal values. The schedules and the methods below read those of `tile`."""

    @abstractmethod
    def launches(self, problem: AttentionProblem, config: Config, draft: Launch, target: Target) -> list[Launch]:
        """Completes a schedule's launch, most simply by `with_mainloop`. Only this may import torch or Triton."""

    def can_run(self, problem: AttentionProblem, config: Config, target: Target) -> bool:
        """Of a config whose values are among the choices."""
        return True

    def space(self, problem: AttentionProblem, target: Target) -> Iterable[Config]:
        """The configs worth searching, outside steps."""
        return combinations(**self.choices(problem))

    def defaults(self, problem: AttentionProblem, target: Target) -> Iterable[Config]:
        """Where it is likely to beat the variants after it in the registry. The first that it can run counts."""
        return ()

    def step_configs(self, problem: AttentionProblem, schedule: Schedule, target: Target) -> Iterable[Config]:
        """Those worth searching for a step's short or long sequences, the likely best first."""
        return ()

    def register_limit(self, problem: AttentionProblem, config: Config) -> int | None:
        """Programs that stay to the end should all run at once. None leaves it to ptxas."""
        is_persistent = problem.is_step or schedule_of(problem, config) is Schedule.STREAM_K
        return self.registers_to_run_at_once(config) if is_persistent else None

    def registers_to_run_at_once(self, config: Config) -> int:
        """Where those are too few, the programs take all that they like, and run in waves."""
        registers: int = SM_REGISTERS // (32 * config["warps"] * max(config["splits_per_sm"], 1)) // 8 * 8
        return registers if self.fewest_registers <= registers < MOST_REGISTERS else MOST_REGISTERS

    def traits(self, problem: AttentionProblem, config: Config) -> Traits:
        return Traits(config["warps"], max(config["block_m"], 16), max(config["stages"] - 1, 1))


Part: TypeAlias = tuple[Variant, Config]
"""One of a step's two kernels."""


def combinations(**choices: Iterable[Any]) -> Iterator[Config]:
    return (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))


def tile(block_m: int, block_n: int, warps: int, stages: int, splits_per_sm: int) -> Config:
    return {"block_m": block_m, "block_n": block_n, "warps": warps, "stages": stages, "splits_per_sm": splits_per_sm}


def has_choices(config: Mapping[str, Any], choices: Choices) -> bool:
    return config.keys() == choices.keys() and all(
        type(config[key]) is type(values[0]) and config[key] in values for key, values in choices.items()
    )
