"""Two ways to get a worker's process: a new interpreter, or a fork of one that has done its imports."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Protocol, TypeAlias

Environment: TypeAlias = Mapping[str, str | None]
"""Changes to this process's variables. None unsets one."""

EXIT_TIMEOUT_S = 5.0


class Process(Protocol):
    def kill(self) -> None:
        """Ends it and all that it started, without waiting for them."""

    def close(self) -> None:
        """Comes after `kill`."""

    def exit_code(self) -> int | None:
        """Waits a little for it. Negative for a signal."""


class Spawner(Protocol):
    def spawn(self, connection: int, output: int) -> Process:
        """A process that serves calls on one descriptor, and prints to the other."""


class Interpreters:
    def __init__(self, environment: Environment, module: str = "autotune.tuning.worker", *arguments: str) -> None:
        # A worker finds modules where this process does, and only there.
        variables = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._environment = {name: value for name, value in variables.items() if value is not None}
        self._command = [sys.executable, "-P", "-X", "faulthandler", "-m", module, *arguments]

    def spawn(self, connection: int, output: int) -> Process:
        popen = subprocess.Popen(
            [*self._command, str(connection)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[connection],
            env=self._environment,
            start_new_session=True,
        )
        return _Interpreter(popen)


class _Interpreter:
    def __init__(self, popen: subprocess.Popen[bytes]) -> None:
        self._popen = popen

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._popen.pid, signal.SIGKILL)

    def close(self) -> None:
        self._popen.communicate()

    def exit_code(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(EXIT_TIMEOUT_S)
        return self._popen.returncode


class Forks:
    """Importing torch takes seconds, and longer on every core at once. So one template imports what `factory` needs."""

    def __init__(self, environment: Environment, factory: str) -> None:
        self._templates = Interpreters(environment, "autotune.tuning.template", factory)
        self._start_template()

    def _start_template(self) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._template = self._templates.spawn(theirs.fileno(), subprocess.DEVNULL)

    def spawn(self, connection: int, output: int) -> Process:
        """Does not wait for the template."""
        lifeline, theirs = socket.socketpair()
        with theirs:
            request = ([b"+"], [connection, output, theirs.fileno()])
            try:
                socket.send_fds(self._requests, *request)
            except ConnectionError:  # the template has been killed
                self.close()
                self._start_template()
                socket.send_fds(self._requests, *request)
        return _Fork(lifeline, self._template)

    def close(self) -> None:
        self._template.kill()
        self._template.close()
        self._requests.close()


class _Fork:
    """It lives until its lifeline closes. Its exit code comes back along that."""

    def __init__(self, lifeline: socket.socket, template: Process) -> None:
        self._lifeline, self._template = lifeline, template

    def kill(self) -> None:
        self._lifeline.close()

    def close(self) -> None:
        pass

    def exit_code(self) -> int | None:
        self._lifeline.settimeout(EXIT_TIMEOUT_S)
        try:
            code = self._lifeline.recv(16)
        except OSError:
            return None
        return int(code) if code else self._template.exit_code()
