"""An object that lives in a process of its own, which is replaced whenever a call to it goes wrong."""

import asyncio
import contextlib
import os
import signal
import tempfile
from multiprocessing import Pipe
from typing import Any

from autotune.tuning.backend import BackendLostError, Outcome, Status
from autotune.tuning.spawning import Spawner

START_TIMEOUT_S = 300.0
OUTPUT_TAIL_BYTES = 2000
MESSAGE_LIMIT = 6000


class WorkerError(Exception):
    def __init__(self, status: Status, message: str) -> None:
        if len(message) > MESSAGE_LIMIT:
            message = f"{message[: MESSAGE_LIMIT // 3]}\n...\n{message[-MESSAGE_LIMIT * 2 // 3 :]}"
        super().__init__(message)
        self.outcome = Outcome(status, message)


class Worker:
    """Starts at once, since importing torch takes seconds. Takes one call at a time.

    `factory` is a `module:name`, called with `arguments`.
    """

    def __init__(self, factory: str, arguments: tuple[Any, ...], spawner: Spawner) -> None:
        self._first_request = (factory, arguments)
        self._spawner = spawner
        self._start()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        self._connection.send(self._first_request)
        with theirs:
            self._process = self._spawner.spawn(theirs.fileno(), self._output.fileno())
        self._is_ready = False
        self.calls = 0

    def close(self) -> None:
        if self._connection.closed:
            return
        self._process.kill()
        self._connection.close()
        self._output.close()
        self._process.close()

    def replace(self) -> None:
        self.close()
        self._start()

    async def ready(self) -> None:
        if self._connection.closed:
            self._start()
        if not self._is_ready:
            try:
                await self._reply(START_TIMEOUT_S)
            except WorkerError as error:
                self.close()
                raise BackendLostError(f"a worker process cannot start: {error}") from None
            self._is_ready = True

    async def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        """Raises WorkerError. After an exception in the method the process lives on, and after any other it is new."""
        await self.ready()
        if self._has_ended():  # while idle, so through no fault of this call
            self.replace()
            await self.ready()
        self.calls += 1
        try:
            with contextlib.suppress(ConnectionError):  # the missing reply says more
                self._connection.send((method, arguments))
            return await self._reply(timeout_s)
        except WorkerError as error:
            if error.outcome.status is not Status.ERROR:
                self.replace()
            raise
        except asyncio.CancelledError:
            self.close()  # its reply would be taken for the next call's
            raise

    def _has_ended(self) -> bool:
        return self._connection.poll()

    async def _reply(self, timeout_s: float) -> Any:
        loop, descriptor, readable = asyncio.get_running_loop(), self._connection.fileno(), asyncio.Event()
        loop.add_reader(descriptor, readable.set)
        try:
            async with asyncio.timeout(timeout_s):
                await readable.wait()
        except TimeoutError:
            if not self._connection.poll():
                raise WorkerError(Status.TIMED_OUT, f"no result within {timeout_s:g} s") from None
        finally:
            loop.remove_reader(descriptor)
        try:
            succeeded, result = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(Status.CRASHED, self._last_words()) from None
        if not succeeded:
            raise WorkerError(Status.ERROR, result)
        return result

    def _last_words(self) -> str:
        code = self._process.exit_code()
        cause = signal.strsignal(-code) if code and code < 0 else f"exit status {code}"
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), OUTPUT_TAIL_BYTES, max(0, size - OUTPUT_TAIL_BYTES))
        return f"the worker process ended ({cause})\n{tail.decode(errors='replace')}".strip()
