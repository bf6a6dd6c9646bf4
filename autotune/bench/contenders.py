"""Who is timed on an op's problems: what the dispatcher serves, a given config, and the peers."""

import contextlib
import functools
import pkgutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from autotune import lookup
from autotune.api.warmup import for_each_in_threads
from autotune.bench.runner import Binder, Runner
from autotune.devices import Gpu
from autotune.dispatch.preparing import first_that_launches
from autotune.ops import AnyOp
from autotune.ops.configs import default_configs
from autotune.ops.front import front_of
from autotune.ops.plans import run
from autotune_kernels.errors import AutotuneError, InvalidInputError, UnsupportedError
from autotune_kernels.op import Config
from autotune_kernels.runtime.launching import DoesNotFitError, load_plan


class Contenders:
    """As it stands it serves any op. One with peers or public functions has a subclass, which its `Front` names."""

    def __init__(self, op: AnyOp, gpu: Gpu) -> None:
        self.op, self.gpu = op, gpu

    def peer(self, name: str) -> Sequence[Binder]:
        """The forms of one of the front's `peers`. The fastest counts."""
        raise InvalidInputError(f"op {self.op.name} has no peer {name!r}")

    def peers_problem(self, problem: Any) -> Any:
        """The same work as the peers take it. Problems that agree on it share one timing of the peers."""
        return problem

    def load_library(self, peer: str, path: Path) -> None:
        """Makes a peer's compiled library available."""
        raise InvalidInputError(f"op {self.op.name} has no peer that needs a library: leave {path} out")

    def dispatched(self, problem: Any, inputs: Any) -> Runner:
        return self.with_config(self.dispatchers_choice(problem).config)(problem, inputs)

    def with_config(self, config: Config) -> Binder:
        def bind(problem: Any, inputs: Any) -> Runner:
            return Runner(
                functools.partial(run, self.op.plan(problem, config, inputs, self.gpu.target), self.gpu.target)
            )

        return bind

    def as_called(self, problem: Any) -> Any:
        """The problem that the dispatcher makes of this one's inputs."""
        return problem

    def dispatchers_choice(self, problem: Any) -> lookup.Choice:
        def load(choice: lookup.Choice) -> lookup.Choice:
            self._load(problem, choice.config)
            return choice

        return first_that_launches(self.op, self.as_called(problem), self.gpu, load)

    def first_that_fits(self, problem: Any, configs: Iterable[Config]) -> Config:
        for config in configs:
            with contextlib.suppress(DoesNotFitError):
                self._load(problem, config)
                return config
        raise UnsupportedError(f"no config for {self.op.describe(problem)} fits {self.gpu.device.name}")

    def default_config(self, problem: Any) -> Config:
        return self.first_that_fits(problem, default_configs(self.op, problem, self.gpu))

    def compile_ahead(self, problems: Sequence[Any]) -> None:
        def load(problem: Any) -> None:
            with contextlib.suppress(AutotuneError):  # the problem's row will say it
                self.dispatchers_choice(problem)
                self.default_config(problem)

        for_each_in_threads(problems, self.gpu, load, self.compile_group)

    def compile_group(self, problem: Any) -> object:
        """Equal for problems that share binaries."""
        return str(self.op.kind(problem))

    def _load(self, problem: Any, config: Config) -> None:
        if self.gpu.is_local:  # and not the interpreter, where everything fits
            inputs = self.op.make_inputs(problem, "meta", 0)
            load_plan(self.op.plan(problem, config, inputs, self.gpu.target), self.gpu.target)


def contenders_of(op: AnyOp, gpu: Gpu) -> Contenders:
    contenders: Contenders = pkgutil.resolve_name(front_of(op).contenders)(op, gpu)
    return contenders
