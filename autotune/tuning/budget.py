"""How much searching a sweep may do, and how much of that one problem gets."""

import math
import re
from dataclasses import dataclass, replace

from autotune_kernels.errors import InvalidInputError


@dataclass(frozen=True)
class Quota:
    """Compiling a binary takes a hundred times as long as timing one, so each has its own limit."""

    trials: float
    """Distinct configs in all, those of earlier sweeps included."""
    shared_binaries: int = 0
    """It may compile until its space has so many binaries, from any problem."""
    own_binaries: float = math.inf
    """It may compile so many in any case."""
    retune: bool = False
    """Stored trials do not count."""
    recheck: bool = False
    """Only the stored winner, its runners-up and the default are tried."""

    @property
    def is_exhaustive(self) -> bool:
        return self.trials == math.inf

    def fitted(self, space_size: int, has_neighbour: bool) -> "Quota":
        """Less is spent where less is needed: on a small space, and beside a size that is tuned already."""
        if not self.shared_binaries:  # the trials were asked for by number
            return self
        trials = min(self.trials, max(space_size // 2, self.shared_binaries))
        return replace(self, trials=trials, shared_binaries=self.shared_binaries // (2 if has_neighbour else 1))


MEASURED = Quota(trials=40, shared_binaries=20, own_binaries=5)
COMPILE_ONLY = Quota(trials=40, shared_binaries=8, own_binaries=1)
COVER = Quota(trials=4, shared_binaries=2, own_binaries=0)
RECHECK = Quota(trials=5, retune=True, recheck=True)
REFINE_TRIALS = 16
REFINE_BINARIES = 6


@dataclass(frozen=True)
class Budget:
    trials: int | None = None
    seconds: float | None = None
    exhaustive: bool = False
    retune: bool = False

    def __post_init__(self) -> None:
        if self.exhaustive and (self.trials or self.seconds):
            raise InvalidInputError("--exhaustive tries every config, so it goes with neither --trials nor --time")

    def first_quota(self, is_timed: bool) -> Quota:
        if self.exhaustive:
            return Quota(math.inf, retune=self.retune)
        if self.trials and not self.seconds:
            return Quota(self.trials, retune=self.retune)
        quota = COVER if self.seconds else MEASURED if is_timed else COMPILE_ONLY
        return replace(quota, trials=min(quota.trials, self.trials or math.inf), retune=self.retune)

    def further_quota(self, tried: int) -> Quota | None:
        """A time budget goes back to problems for as long as it lasts."""
        trials = min(tried + REFINE_TRIALS, self.trials or math.inf)
        return Quota(trials, own_binaries=REFINE_BINARIES) if self.seconds and trials > tried else None


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `90s`, `10m` or `1h30m`."""
    number = r"(\d+(?:\.\d+)?)"
    match = re.fullmatch(rf"(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s)?|{number}", text.lower().replace(" ", ""))
    seconds = (
        sum(float(n or 0) * unit for n, unit in zip(match.groups(), (3600, 60, 1, 1), strict=True)) if match else 0
    )
    if not seconds:
        raise InvalidInputError(f"--time must be a duration above zero, such as 90s, 10m or 1h30m, not {text!r}")
    return seconds
