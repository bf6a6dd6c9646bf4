"""A sweep's compiler for recorded kernels. Its workers import no library: with no GPU in sight, one may differ."""

import functools
from collections.abc import Hashable

from autotune.capture.compiling import job_pool
from autotune.capture.triton_internals import Job
from autotune.ops import load_op
from autotune.tuning.backend import BackendLostError, Outcome, Status
from autotune.tuning.compiling import Plans
from autotune_kernels.op import Config, Launch
from autotune_kernels.runtime.causes import cause_of
from autotune_kernels.runtime.targets import Target
from autotune_kernels.runtime.triton_internals import compile_for_target


class RecordedCompiler:
    """Workers fill Triton's disk cache, and this process reads the figures from there."""

    def __init__(self, op_reference: str, target: Target, width: int) -> None:
        self.width = width
        self._reference, self._target, self._pool = op_reference, target, job_pool(target, width)

    @functools.cached_property
    def _here(self) -> Plans:
        return Plans(load_op(self._reference), self._target)

    async def compile(self, problem: Hashable, config: Config) -> Outcome:
        try:
            for packed in filter(None, map(self._packed, self._here.plan(problem, config))):
                if not (outcome := await self._pool.compile(packed, {})).ok:
                    return outcome
            return Outcome(resources=self._here.compile(problem, config))
        except BackendLostError:
            raise
        except Exception as error:
            return Outcome(Status.ERROR, f"while compiling: {cause_of(error)}")

    async def fingerprint(self, problem: Hashable, config: Config) -> str:
        is_compiled = (await self.compile(problem, config)).ok
        return self._here.fingerprint(problem, config) if is_compiled else ""

    def close(self) -> None:
        self._pool.close()

    def _packed(self, launch: Launch) -> bytes | None:
        job = Job.of(launch.kernel, lambda jit: compile_for_target(jit, launch.arguments, launch.options, self._target))
        return job.packed() if job else None
