"""What everything that is timed has in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import UnsupportedError


@dataclass(frozen=True)
class Runner:
    """A contender on one set of inputs."""

    run: Callable[[], Tensor]
    """All that is timed."""
    unpack: Callable[[Tensor], Tensor] = lambda out: out
    """From what `run` returns to the layout of `call.out`."""
    coarseness: float = 1.0
    """Its rounding step over that of the problem's dtype, where it multiplies in a narrower type."""


Binder: TypeAlias = Callable[[AttentionProblem, AttentionCall], Runner]
"""Does whatever a caller could do ahead, such as padding. Raises if the contender cannot run the problem."""


def refuse(problem: AttentionProblem, *features: str) -> None:
    """Raises if the problem has one of these: softcap, sinks, alibi or mask."""
    for feature in features:
        if problem.bias == feature or getattr(problem, feature, False):
            raise UnsupportedError(f"it takes no {feature}")


def plain_tensors(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
    if call.block_table is not None:
        raise UnsupportedError("it takes no pages")
    assert isinstance(call.k, Tensor)
    assert isinstance(call.v, Tensor)
    return call.q, call.k, call.v
