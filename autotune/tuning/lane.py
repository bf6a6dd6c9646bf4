"""Sharing a back end among problems: each binary is compiled once, and one problem at a time is measured."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Hashable

from autotune.tuning.backend import Compiler, Measurer, Outcome
from autotune_kernels.op import Config


class Binaries:
    """Compilations by compile key, under way or done."""

    def __init__(self, compiler: Compiler) -> None:
        self.width = compiler.width
        self.compiler = compiler
        self._tasks: dict[Hashable, asyncio.Task[Outcome]] = {}
        self.cached: set[Hashable] = set()
        """Keys that cost next to nothing: asked for already, or by an earlier sweep and so in Triton's disk cache."""

    def __len__(self) -> int:
        return sum(task.done() for task in self._tasks.values())

    def request(self, key: Hashable, problem: Hashable, config: Config) -> asyncio.Task[Outcome]:
        if key not in self._tasks:
            self.cached.add(key)
            self._tasks[key] = asyncio.create_task(self.compiler.compile(problem, config))
        return self._tasks[key]

    async def cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        self._tasks = {key: task for key, task in self._tasks.items() if not task.cancelled()}


class Lane:
    """One measurer, and the binaries that it can load."""

    def __init__(self, binaries: Binaries, measurer: Measurer) -> None:
        self.binaries = binaries
        self.busy_seconds = 0.0
        self._measurer = measurer
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[Measurer]:
        async with self._lock:
            start = time.monotonic()
            try:
                yield self._measurer
            finally:
                self.busy_seconds += time.monotonic() - start
