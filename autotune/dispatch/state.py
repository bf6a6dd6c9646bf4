"""All that the dispatcher remembers between calls. Nothing here takes a lock."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

from autotune import lookup

FALLBACKS = ("reference", "pytorch")
MAX_WARM_CALLS = 2048


class WarmCalls:
    """What to run for each call signature seen lately. Read `entries` directly."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Any] = {}

    def add(self, signature: Hashable, make: Callable[[], Any]) -> Any:
        """Keeps and returns what `make` returns. Nothing is kept where that, or the signature, is None."""
        entries = self.entries  # if reload() comes between, what was made from the old database goes with this dict
        entry = make()
        if signature is None or entry is None:
            return entry
        if len(entries) >= MAX_WARM_CALLS:
            entries.clear()  # signatures still in use come back at the cost of one miss each; hits keep no books
        entries[signature] = entry
        return entry


warm_calls = WarmCalls()
call_counts = dict.fromkeys((*lookup.SOURCES, *FALLBACKS), 0)
failed_compiles: set[Hashable] = set()
_warned: set[Hashable] = set()


def stats() -> dict[str, int]:
    """This process's calls so far, by the source of their config, and by fallback.

    `reference` counts calls on CPU tensors, and `pytorch` those that `scaled_dot_product_attention` handed on.
    Replays of a CUDA graph are not calls.
    """
    return dict(call_counts)


def reload() -> None:
    """Makes later calls read the database again, to pick up a sweep's results. Safe while other threads call."""
    lookup.reload()
    failed_compiles.clear()
    _warned.clear()
    warm_calls.entries = {}


def warn_once(message: str, topic: Hashable = None) -> None:
    """One warning for each topic, which is by default the message."""
    if (topic or message) not in _warned:
        _warned.add(topic or message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
