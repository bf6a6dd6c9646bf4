"""What the runner asks of a back end: a GPU, the compiler's figures alone, recorded timings, or another machine."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from autotune.tuning.timing import Timing
from autotune_kernels.errors import AutotuneError
from autotune_kernels.op import Config, Resources

HOPELESS_SPILL_BYTES = 512


class Status(StrEnum):
    OK = "ok"
    DOES_NOT_FIT = "does_not_fit"
    SPILLS = "spills"
    WRONG = "wrong"
    ERROR = "error"
    CRASHED = "crashed"
    TIMED_OUT = "timed_out"


EXPECTED = (Status.OK, Status.DOES_NOT_FIT, Status.SPILLS)
"""A search meets these in any sound kernel. The others are worth telling the user."""


def spill_limit(defaults_bytes: int | None) -> int:
    """A config that spills more bytes a thread than this is not worth running."""
    return max(HOPELESS_SPILL_BYTES, 2 * (defaults_bytes or 0))


@dataclass(frozen=True)
class Outcome:
    status: Status = Status.OK
    message: str = ""
    resources: Resources | None = None
    timing: Timing | None = None
    error: float | None = None
    estimate: float | None = None

    @property
    def ok(self) -> bool:
        return self.status is Status.OK


@dataclass(frozen=True)
class Candidate:
    """A config that has compiled."""

    config: Config
    resources: Resources


class ProblemSkippedError(AutotuneError):
    """No config is to blame: the problem's own inputs or reference cannot be made."""


class BackendLostError(AutotuneError):
    """This back end can do no more work, though another may."""


class Compiler(Protocol):
    @property
    def width(self) -> int:
        """How many configs it compiles at once."""

    async def compile(self, problem: Hashable, config: Config) -> Outcome:
        """The resources, or a failure."""

    async def fingerprint(self, problem: Hashable, config: Config) -> str:
        """Of the config's machine code and launches on this very problem. Empty where it cannot be had."""


class Measurer(Protocol):
    """Takes one call at a time."""

    async def screen(self, problem: Hashable, candidate: Candidate, best_us: float) -> Outcome:
        """One check and a brief timing."""

    async def vet(self, problem: Hashable, candidate: Candidate) -> Outcome:
        """Many checks."""

    async def race(self, problem: Hashable, candidates: Sequence[Candidate]) -> list[Outcome]:
        """Careful timings, taken together."""
