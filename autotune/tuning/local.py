"""The back ends on this machine: a pool of compile workers, a measuring worker, and the compiler's figures alone."""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import psutil

from autotune.ops import load_op
from autotune.tuning.backend import BackendLostError, Candidate, Outcome, ProblemSkippedError, Status
from autotune.tuning.health import Watch
from autotune.tuning.processes import Worker, WorkerError
from autotune.tuning.spawning import Forks, Interpreters
from autotune_kernels.op import Config
from autotune_kernels.runtime.targets import Target

COMPILE_TIMEOUT_S = 120.0
RUN_TIMEOUT_S = 60.0
MAX_COMPILE_WORKERS = 32
COMPILE_WORKER_BYTES = 2**30
OWN_BYTES = 2**31  # the search and a measuring worker
# Triton frees neither binaries nor all of its compiler's memory, so workers are renewed.
COMPILES_PER_WORKER = 200
CALLS_PER_MEASURER = 10_000
HOPELESS_FAILURES = 4

_CONTAINER_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TRITON_INTERPRET": None}


def compile_width(reserved_cores: int, cores: int | None = None) -> int:
    """As many workers as the cores and the memory allow."""
    cores = cores or len(os.sched_getaffinity(0))
    by_memory = _spare_bytes() // COMPILE_WORKER_BYTES
    return max(1, min(cores - reserved_cores if cores > 4 else cores, by_memory, MAX_COMPILE_WORKERS))


def _spare_bytes() -> int:
    """In a container psutil sees the host's memory, and going past the container's own limit ends the sweep."""
    spare = int(psutil.virtual_memory().available)
    for path in _CONTAINER_MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            spare = min(spare, int(Path(path).read_text()) - OWN_BYTES)
    return spare


class CompilePool:
    def __init__(
        self,
        op_reference: str,
        target: Target,
        width: int,
        *,
        factory: str = "autotune.tuning.compiling:PlanCompiler",
        timeout_s: float = COMPILE_TIMEOUT_S,
        cache: str | None = None,
    ) -> None:
        # Under an override the binary depends on the real card too. Asking for its capability makes no context.
        hidden = {} if os.environ.get("TRITON_OVERRIDE_ARCH") else {"CUDA_VISIBLE_DEVICES": ""}
        self.width = width
        self._timeout_s = timeout_s
        self._forks = Forks(_ONE_THREAD | hidden | ({"TRITON_CACHE_DIR": cache} if cache else {}), factory)
        self._workers = [Worker(factory, (op_reference, target), self._forks) for _ in range(width)]
        self._compiling = asyncio.Semaphore(width)  # compiles queue here, so a winner's fingerprint overtakes them
        self._idle: asyncio.Queue[Worker] = asyncio.Queue()
        for worker in self._workers:
            self._idle.put_nowait(worker)

    async def compile(self, problem: Hashable, config: Config) -> Outcome:
        try:
            async with self._compiling:
                return Outcome(resources=await self._call("compile", problem, config))
        except WorkerError as error:
            return Outcome(error.outcome.status, f"while compiling: {error}")

    async def fingerprint(self, problem: Hashable, config: Config) -> str:
        try:
            return str(await self._call("fingerprint", problem, config))
        except WorkerError:
            return ""

    async def _call(self, method: str, problem: Hashable, config: Config) -> Any:
        worker = await self._idle.get()
        try:
            if worker.calls >= COMPILES_PER_WORKER:
                worker.replace()
            return await worker.call(method, problem, config, timeout_s=self._timeout_s)
        finally:
            self._idle.put_nowait(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._forks.close()


class CardMeasurer:
    """Measures in a worker that is replaced after any failure, since a CUDA error spoils its process for good."""

    def __init__(
        self,
        op_reference: str,
        target: Target,
        index: int,
        watch: Watch,
        *,
        factory: str = "autotune.tuning.measuring:CudaBench",
        timeout_s: float = RUN_TIMEOUT_S,
    ) -> None:
        self._worker = Worker(factory, (op_reference, target, index), Interpreters({"TRITON_INTERPRET": None}))
        self._watch = watch
        self._timeout_s = timeout_s
        self._has_begun = False
        self._failures_before_any_result: int | None = 0
        self._peak_bytes = 0

    @property
    def peak_bytes(self) -> int:
        """NVML also sees the CUDA context, but only now and then."""
        return max(self._peak_bytes, self._watch.peak_bytes)

    @property
    def troubles(self) -> set[str]:
        return self._watch.troubles

    async def screen(self, problem: Hashable, candidate: Candidate, best_us: float) -> Outcome:
        try:
            outcome: Outcome = await self._call("screen", problem, candidate.config, best_us)
        except WorkerError as error:
            self._give_up_if_hopeless(error)
            return error.outcome
        self._failures_before_any_result = None
        return outcome

    async def vet(self, problem: Hashable, candidate: Candidate) -> Outcome:
        try:
            outcome: Outcome = await self._call("vet", problem, candidate.config, patience=3)
        except WorkerError as error:
            return error.outcome
        return outcome

    async def race(self, problem: Hashable, candidates: Sequence[Candidate]) -> list[Outcome]:
        try:
            outcomes = await self._call("race", problem, [candidate.config for candidate in candidates], patience=5)
            peak_bytes = await self._worker.call("peak_bytes", timeout_s=self._timeout_s)
        except WorkerError as error:
            return [error.outcome] * len(candidates)
        self._peak_bytes = max(self._peak_bytes, peak_bytes)
        trouble = self._watch.look_under_load()
        if self._worker.calls >= CALLS_PER_MEASURER:
            self._worker.replace()
        return [dataclasses.replace(outcome, message=trouble) for outcome in outcomes]

    def close(self) -> None:
        self._worker.close()
        self._watch.close()

    async def _call(self, method: str, problem: Hashable, *arguments: Any, patience: int = 1) -> Any:
        if not self._has_begun:
            self._has_begun = True
            await self._worker.ready()
            self._watch.look_while_idle()
        try:
            obstacle = await self._call_worker("prepare", problem, patience=5)
        except WorkerError as error:
            self._give_up_if_hopeless(error)
            raise ProblemSkippedError(f"its inputs or its reference cannot be made: {error}") from None
        if obstacle:
            raise ProblemSkippedError(obstacle)
        return await self._call_worker(method, problem, *arguments, patience=patience)

    async def _call_worker(self, method: str, *arguments: Any, patience: int) -> Any:
        try:
            return await self._worker.call(method, *arguments, timeout_s=patience * self._timeout_s)
        except WorkerError as error:
            if error.outcome.status is Status.ERROR:
                self._worker.replace()
            raise

    def _give_up_if_hopeless(self, error: WorkerError) -> None:
        """Each failure costs seconds, and a broken installation would fail thousands of times."""
        if self._failures_before_any_result is not None:
            self._failures_before_any_result += 1
            if self._failures_before_any_result >= HOPELESS_FAILURES:
                raise BackendLostError(
                    f"the first {HOPELESS_FAILURES} launches all failed (`autotune doctor` may say why): {error}"
                )


class Estimator:
    """Ranks on the compiler's figures. It runs nothing, so it has no timing and no error to give."""

    def __init__(self, op_reference: str, target: Target) -> None:
        self._op_reference = op_reference
        self._target = target

    async def screen(self, problem: Hashable, candidate: Candidate, best_us: float) -> Outcome:
        return self._estimate(problem, candidate)

    async def vet(self, problem: Hashable, candidate: Candidate) -> Outcome:
        return Outcome()

    async def race(self, problem: Hashable, candidates: Sequence[Candidate]) -> list[Outcome]:
        return [self._estimate(problem, candidate) for candidate in candidates]

    def _estimate(self, problem: Hashable, candidate: Candidate) -> Outcome:
        op = load_op(self._op_reference)
        return Outcome(estimate=op.estimate(problem, candidate.config, self._target, candidate.resources))
