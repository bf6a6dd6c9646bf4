"""Recorded timings of whole spaces, on which the search runs with no GPU.

A recording holds its own configs, defaults and compile keys, so it stays valid when the op's space changes.
"""

import asyncio
import json
import math
import tempfile
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

from autotune.devices import Gpu
from autotune.lookup.answers import target_of
from autotune.ops import AnyOp, load_op
from autotune.tuning.backend import Candidate, Outcome, Status
from autotune.tuning.budget import Budget
from autotune.tuning.lane import Binaries, Lane
from autotune.tuning.local import Estimator
from autotune.tuning.search import Search, Strategy
from autotune.tuning.sweep import Sweep
from autotune.tuning.timing import Timing
from autotune_db import Device, Measurement, Store, canonical
from autotune_kernels.op import Config, Resources
from autotune_kernels.runtime.targets import Target


@dataclass(frozen=True)
class Recorded:
    config: Config
    binary: int
    """Equal for configs with one compile key, throughout a recording."""
    outcome: Outcome


class Recording:
    """At once an op, a compiler and a measurer. What it does not hold of the op, it takes from today's."""

    width = 1
    name = "replay"  # so that the op's shipped tables give the search no hints

    def __init__(self, op_reference: str, gpu: Gpu, triton: str) -> None:
        self.op_reference, self.gpu, self.triton = op_reference, gpu, triton
        self.spaces: dict[Hashable, dict[str, Recorded]] = {}
        """By problem, and then by canonical config. The default comes first."""
        self._binaries: dict[Hashable, int] = {}
        self._op = load_op(op_reference)

    def add(self, problem: Hashable, trials: Iterable[Measurement]) -> None:
        by_config = {canonical(trial.config): trial for trial in trials}
        defaults = [by_config.get(canonical(config)) for config in self._op.default_configs(problem, self.gpu.target)]
        space = self.spaces[problem] = {}
        for trial in [default for default in defaults if default and default.ok][:1] + list(by_config.values()):
            binary = self._binaries.setdefault(self._op.compile_key(problem, trial.config), len(self._binaries))
            figures = (trial.shared_memory, trial.registers, trial.spill_bytes)
            space[canonical(trial.config)] = _recorded(trial.config, binary, *figures, trial.latency_us or trial.status)

    def save(self, path: Path) -> None:
        """JSON Lines: a heading, and then a line for each problem."""
        lines: list[Any] = [{"op": self.op_reference, "device": asdict(self.gpu.device), "triton": self.triton}]
        for problem, space in self.spaces.items():
            names = sorted({name for each in space.values() for name in each.config})
            rows = [[*map(each.config.get, names), each.binary, *_figures(each.outcome)] for each in space.values()]
            columns = [*names, "binary", "shared_memory", "registers", "spill_bytes", "latency_us"]
            lines.append({"problem": self._op.problem_to_json(problem), "columns": columns, "rows": rows})
        path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))

    @classmethod
    def load(cls, path: Path) -> "Recording":
        heading, *lines = [json.loads(line) for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        device = Device(**heading["device"])
        recording = cls(heading["op"], Gpu(device, cast(Target, target_of(device))), heading["triton"])
        for line in lines:
            names, space = line["columns"][:-5], {}
            for row in line["rows"]:
                config = {name: value for name, value in zip(names, row, strict=False) if value is not None}
                space[canonical(config)] = _recorded(config, *row[-5:])
            recording.spaces[recording._op.problem_from_json(line["problem"])] = space
        return recording

    def slowdown(self, problem: Hashable, config: Config) -> float:
        """A config's latency over the best."""
        timings = {name: each.outcome.timing for name, each in self.spaces[problem].items()}
        latencies = {name: timing.latency_us for name, timing in timings.items() if timing}
        return latencies.get(canonical(config), math.inf) / min(latencies.values())

    @property
    def op(self) -> AnyOp:
        return cast(AnyOp, self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    def space(self, problem: Hashable, target: Target) -> list[Config]:
        return [each.config for each in self.spaces[problem].values()]

    def is_legal(self, problem: Hashable, config: Config, target: Target) -> bool:
        return canonical(config) in self.spaces[problem]

    def default_configs(self, problem: Hashable, target: Target) -> list[Config]:
        return self.space(problem, target)[:1]

    def compile_key(self, problem: Hashable, config: Config) -> Hashable:
        recorded = self.spaces[problem].get(canonical(config))
        return recorded and recorded.binary

    def source_hash(self, config: Config) -> str:
        return "recorded"

    def ragged_twin(self, problem: Hashable) -> Hashable:
        return problem

    async def compile(self, problem: Hashable, config: Config) -> Outcome:
        outcome = self.spaces[problem][canonical(config)].outcome
        return Outcome(resources=outcome.resources) if outcome.resources else outcome

    async def fingerprint(self, problem: Hashable, config: Config) -> str:
        return ""  # a recording holds no machine code

    async def screen(self, problem: Hashable, candidate: Candidate, best_us: float) -> Outcome:
        return self.spaces[problem][canonical(candidate.config)].outcome

    async def vet(self, problem: Hashable, candidate: Candidate) -> Outcome:
        return Outcome()

    async def race(self, problem: Hashable, candidates: Sequence[Candidate]) -> list[Outcome]:
        return [self.spaces[problem][canonical(candidate.config)].outcome for candidate in candidates]


def _recorded(
    config: Config, binary: int, shared: int | None, registers: int | None, spills: int | None, result: float | str
) -> Recorded:
    resources = None if shared is None else Resources(shared, registers or 0, spills or 0)
    if isinstance(result, str):
        return Recorded(config, binary, Outcome(Status(result), "as recorded", resources))
    return Recorded(config, binary, Outcome(resources=resources, timing=Timing(result)))


def _figures(outcome: Outcome) -> list[Any]:
    resources = list(asdict(outcome.resources).values()) if outcome.resources else [None] * 3
    return [*resources, round(outcome.timing.latency_us, 2) if outcome.timing else outcome.status.value]


def replay(
    recording: Recording,
    problem: Hashable,
    budget: Budget,
    *,
    seed: int = 0,
    strategy: Strategy = Search,
    is_timed: bool = True,
) -> float:
    """Sweeps one problem with nothing stored, and returns its winner's slowdown."""
    target = recording.gpu.target
    gpu = recording.gpu if is_timed else Gpu.compile_only(target)
    lane = Lane(Binaries(recording), recording if is_timed else Estimator(recording.op_reference, target))
    with tempfile.TemporaryDirectory() as empty:
        store = Store(Path(empty, "none.db"))
        sweep = Sweep(
            recording.op, gpu, store, [lane], {problem: 1.0}, budget, writes=False, strategy=strategy, seed=seed
        )
        asyncio.run(sweep.run())
    winner = sweep.results[problem].winner
    return recording.slowdown(problem, winner.config) if winner else math.inf
