"""Our own contenders: the public functions, and a given config."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence

from torch import Tensor

from autotune import lookup
from autotune.api.warmup import for_each_in_threads
from autotune.bench.contender import Binder, Runner
from autotune.bench.public import public_call
from autotune.devices import Gpu
from autotune.dispatch.preparing import first_that_launches
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import AutotuneError, UnsupportedError
from autotune_kernels.op import Config
from autotune_kernels.runtime.launching import DoesNotFitError, load_plan, run_plan


def dispatched(problem: AttentionProblem, call: AttentionCall) -> Runner:
    return Runner(public_call(problem, call))


def with_config(config: Config, gpu: Gpu) -> Binder:
    outputs: dict[AttentionProblem, Tensor] = {}

    def bind(problem: AttentionProblem, call: AttentionCall) -> Runner:
        # One output for all the inputs, which is what the allocator gives those that allocate theirs.
        out = outputs.setdefault(problem, call.out)
        launches = ATTENTION.plan(problem, config, dataclasses.replace(call, out=out), gpu.target)

        def run() -> Tensor:
            run_plan(launches)
            return out

        return Runner(run)

    return bind


def dispatchers_choice(problem: AttentionProblem, gpu: Gpu) -> lookup.Choice:
    def load(choice: lookup.Choice) -> lookup.Choice:
        _load(problem, choice.config, gpu)
        return choice

    return first_that_launches(ATTENTION, problem.replace(mix=None), gpu, load)


def first_that_fits(problem: AttentionProblem, configs: Iterable[Config], gpu: Gpu) -> Config:
    for config in configs:
        with contextlib.suppress(DoesNotFitError):
            _load(problem, config, gpu)
            return config
    raise UnsupportedError(f"no config for {problem.describe()} fits {gpu.device.name}")


def default_config(problem: AttentionProblem, gpu: Gpu) -> Config:
    return first_that_fits(problem, ATTENTION.default_configs(problem, gpu.target), gpu)


def compile_ahead(problems: Sequence[AttentionProblem], gpu: Gpu) -> None:
    def load(problem: AttentionProblem) -> None:
        with contextlib.suppress(AutotuneError):  # the problem's row will say it
            dispatchers_choice(problem, gpu)
            default_config(problem, gpu)

    for_each_in_threads(problems, gpu, load)


def _load(problem: AttentionProblem, config: Config, gpu: Gpu) -> None:
    if gpu.is_local:  # and not the interpreter, where everything fits
        load_plan(ATTENTION.plan(problem, config, ATTENTION.make_inputs(problem, "meta", 0), gpu.target), gpu.target)
