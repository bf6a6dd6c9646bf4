"""Eight processes create and write the database named on the command line, while eight read it."""

import multiprocessing
import sys

import alembic.command  # noqa: F401  (imported once here, not in each writer)

from autotune_db import Store
from tests.store.factories import measurement, winner

WRITERS = READERS = 8
BATCHES = 10


def write(start, location, number):
    start.wait()
    store = Store(location, writable=True)
    for size in range(number * BATCHES, (number + 1) * BATCHES):
        store.add([measurement(size, 16), measurement(size, 32), winner(size)])
        store.set_winner(winner(-1, tile=size))


def read(start, location, _):
    start.wait()
    for _ in range(BATCHES):
        records = [record for record in Store(location).contents() if record.problem["size"] >= 0]
        assert len(records) == 3 * len({record.problem["size"] for record in records}), "saw part of a batch"


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    start = context.Barrier(WRITERS + READERS)
    jobs = [write] * WRITERS + [read] * READERS
    processes = [context.Process(target=job, args=(start, sys.argv[1], number)) for number, job in enumerate(jobs)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
