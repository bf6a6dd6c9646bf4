"""Compiling on the spare cores, for a program that goes on meanwhile."""

import asyncio
import os
import threading
from concurrent.futures import Future

from autotune.capture import summary
from autotune.capture.triton_internals import Job
from autotune.tuning.backend import BackendLostError, Outcome, Status
from autotune.tuning.local import CompilePool, compile_width
from autotune_kernels.runtime.causes import cause_of
from autotune_kernels.runtime.targets import Target

IDLE_S = 15.0


def job_pool(target: Target, width: int) -> CompilePool:
    """Its `compile` takes a packed job in place of a problem."""
    return CompilePool("", target, width, factory="autotune.capture.triton_internals:JobCompiler")


class Background:
    """Workers start with the first job, and end once they have been idle for a while, or with this process."""

    def __init__(self, target: Target) -> None:
        self.width = max(1, min(compile_width(reserved_cores=2), len(os.sched_getaffinity(0)) - 1))
        self._target = target
        self._futures: dict[str, Future[Outcome]] = {}
        self._pool: CompilePool | None = None
        self._busy = 0
        self._closing: asyncio.TimerHandle | None = None
        self._loop = asyncio.new_event_loop()
        self._one_at_a_time = asyncio.Lock()
        threading.Thread(target=self._loop.run_forever, name="autotune.compile", daemon=True).start()

    def submit(self, job: Job) -> Future[Outcome]:
        if job.key not in self._futures:
            self._futures[job.key] = asyncio.run_coroutine_threadsafe(self._compile(job, job.packed()), self._loop)
        return self._futures[job.key]

    def outcome(self, job: Job) -> Outcome | None:
        future = self._futures.get(job.key)
        return future.result() if future and future.done() else None

    async def _compile(self, job: Job, packed: bytes | None) -> Outcome:
        self._busy += 1
        if self._closing:
            self._closing.cancel()
        try:
            if packed is not None:
                self._pool = self._pool or job_pool(self._target, self.width)
                return await self._pool.compile(packed, {})
        except (BackendLostError, OSError) as error:
            summary.note("trouble", f"configs were compiled one at a time: {cause_of(error)}")
        finally:
            self._busy -= 1
            if not self._busy:
                self._closing = self._loop.call_later(IDLE_S, self._close)
        return await self._compile_here(job)

    async def _compile_here(self, job: Job) -> Outcome:
        try:
            async with self._one_at_a_time:
                await asyncio.to_thread(job.compile)
        except Exception as error:
            return Outcome(Status.ERROR, f"while compiling: {cause_of(error)}")
        return Outcome()

    def _close(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.close()


_by_process: dict[int, Background] = {}


def background(target: Target) -> Background:
    """A fork has neither its parent's thread nor its workers."""
    if (pid := os.getpid()) not in _by_process:
        _by_process.setdefault(pid, Background(target))
    return _by_process[pid]
