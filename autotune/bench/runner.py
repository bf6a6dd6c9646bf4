"""What everything that is timed has in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor


@dataclass(frozen=True)
class Runner:
    """A contender on one set of inputs."""

    run: Callable[[], Tensor | None]
    """All that is timed. It returns the op's first output, or writes the outputs itself and returns None."""
    unpack: Callable[[Tensor], Tensor] = lambda out: out
    """From what `run` returns to the layout of that output."""
    coarseness: float = 1.0
    """Its rounding step over that of the problem's dtype, where it multiplies in a narrower type."""


Binder: TypeAlias = Callable[[Any, Any], Runner]
"""Takes a problem and its inputs, and does whatever a caller could do ahead. Raises if it cannot run the problem."""
