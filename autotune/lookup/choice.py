from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from autotune_db import Winner
from autotune_kernels.op import Config

Source: TypeAlias = Literal["measured", "nearest", "borrowed", "compiled", "default"]
SOURCES: tuple[Source, ...] = get_args(Source)


@dataclass(frozen=True)
class Choice:
    """A config for a problem, and where it comes from."""

    config: Config
    source: Source
    stale: bool
    """Tuned under another Triton, or before the kernel last changed."""
    latency_us: float | None
    """None unless this very problem was timed, on this card or on the one that it is borrowed from."""
    reason: str
    _winner: Winner | None = field(default=None, repr=False, compare=False)
