"""Keeping the garbage collector away from what a sweep's processes import."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """All that exists after this block is never searched for cycles.

    Searching torch's objects takes over a second between its import and the exit, and makes a fork copy their pages.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
