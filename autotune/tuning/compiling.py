"""What runs in a compile worker. It never opens a GPU."""

import functools
import os
from collections.abc import Hashable

from autotune.ops import AnyOp, load_op
from autotune.tuning.measuring import tensors_in
from autotune_kernels.op import Config, Launch, Resources
from autotune_kernels.runtime import triton_internals
from autotune_kernels.runtime.fingerprint import fingerprint
from autotune_kernels.runtime.launching import compile_plan
from autotune_kernels.runtime.targets import Target

NICENESS = 5  # the worker that feeds the GPU must not wait for a core


class Plans:
    """Compiles an op's plans in this process."""

    def __init__(self, op: AnyOp, target: Target) -> None:
        self._op = op
        self._target = target
        self._inputs = functools.lru_cache(64)(lambda problem: self._op.make_inputs(problem, "meta", 0))

    def plan(self, problem: Hashable, config: Config) -> list[Launch]:
        return self._op.plan(problem, config, self._inputs(problem), self._target)

    def compile(self, problem: Hashable, config: Config) -> Resources:
        return compile_plan(self.plan(problem, config), self._target)

    def fingerprint(self, problem: Hashable, config: Config) -> str:
        return fingerprint(self.plan(problem, config), self._target, tensors_in(self._inputs(problem)))


class PlanCompiler(Plans):
    @staticmethod
    def preload() -> None:
        """What every worker would do first. A user's op is left out, since it may not survive a fork."""
        triton_internals.hash_installation()

    def __init__(self, op_reference: str, target: Target) -> None:
        os.nice(NICENESS)
        super().__init__(load_op(op_reference), target)
