"""A worker process: `python -m autotune.tuning.worker FD` builds one object, and serves calls to its methods."""

import os
import pkgutil
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

from autotune.tuning.startup import importing_for_good
from autotune_kernels.runtime.causes import cause_of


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
            connection.send((False, f"{cause_of(error)}\n{traceback.format_exc()}"))
        else:
            connection.send((True, result))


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
