"""A worker process: `python -m autotune.tuning.worker FD` builds one object, and serves calls to its methods."""

import os
import pkgutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from autotune.tuning.startup import importing_for_good
from autotune_kernels.errors import AutotuneError


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    served: Any = None
    while True:
        try:
            name, arguments = connection.recv()
        except EOFError:
            return
        try:
            if served is None:
                with importing_for_good():
                    served, result = pkgutil.resolve_name(name)(*arguments), None
            else:
                result = getattr(served, name)(*arguments)
        except Exception as error:
            connection.send((False, _describe(error)))
        else:
            connection.send((True, result))


def _describe(error: Exception) -> str:
    """The cause on the first line, and the traceback below."""
    cause = error
    while isinstance(cause.__cause__, Exception) and not isinstance(cause, AutotuneError):
        cause = cause.__cause__
    # Triton's compilation errors quote the source before they say what is wrong with it.
    lines = str(getattr(cause, "error_message", None) or cause).strip().splitlines()
    return f"{type(cause).__name__}: {lines[0] if lines else ''}\n{traceback.format_exc()}"


def die_with_parent(descriptor: int) -> None:
    """Standard input closes however the parent ends. A process watches it, since a stuck kernel may hold the GIL."""
    os.set_inheritable(descriptor, False)
    if os.fork() == 0:
        os.close(descriptor)
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    die_with_parent(int(sys.argv[1]))
    serve(int(sys.argv[1]))
