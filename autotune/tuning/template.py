"""`python -m autotune.tuning.template FACTORY FD` imports what a worker needs, and forks one for each request."""

import contextlib
import os
import pkgutil
import signal
import socket
import sys
import threading

from autotune.tuning.startup import importing_for_good
from autotune.tuning.worker import die_with_parent, serve


def main(factory: str, descriptor: int) -> None:
    die_with_parent(descriptor)
    with importing_for_good(), contextlib.suppress(Exception):  # the workers meet the same error, and can report it
        pkgutil.resolve_name(factory).preload()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    requests = socket.socket(fileno=descriptor)
    while descriptors := socket.recv_fds(requests, 1, 3)[1]:
        if os.fork() == 0:
            requests.close()
            return _supervise(*descriptors)
        for each in descriptors:
            os.close(each)


def _supervise(connection: int, output: int, lifeline: int) -> None:
    """Runs a worker in a process group that ends when the lifeline closes, as it does however the sweep ends."""
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    if (worker := os.fork()) == 0:
        os.close(lifeline)
        os.set_inheritable(connection, False)
        return serve(connection)
    os.close(connection)
    threading.Thread(target=_report_exit, args=(worker, lifeline)).start()
    with contextlib.suppress(ConnectionError):
        os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _report_exit(worker: int, lifeline: int) -> None:
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    with contextlib.suppress(ConnectionError):
        os.write(lifeline, str(code).encode())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
