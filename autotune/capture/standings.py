"""Where the search of one problem stands. It knows configs by name only.

Configs are checked against an anchor, and those that agree with it form a camp. If more disagree than that, one of
them anchors the next camp. The largest camp is taken to be right, and among equals the earliest.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

FINALISTS = 4
CONTENTION = 1.15


@dataclass
class Standings:
    anchor: str
    waiting: list[str]
    camp: dict[str, float] = field(default_factory=dict)
    """Microseconds, on the scale of the call on which the anchor was first timed: later calls may have other sizes."""
    dissenters: dict[str, float] = field(default_factory=dict)
    """How far each is from the anchor."""
    earlier_camps: list[dict[str, float]] = field(default_factory=list)

    def drop(self, names: Iterable[str]) -> None:
        gone = set(names)
        self.waiting = [name for name in self.waiting if name not in gone]

    def scale(self, anchor_us: float) -> float:
        """What a time must be multiplied by, on a call where the anchor takes this long."""
        return self.camp.setdefault(self.anchor, anchor_us) / anchor_us

    def close_camp(self) -> None:
        """Comes when none is waiting. Afterwards some are again, if they could outnumber every camp so far."""
        if not self.camp:  # the anchor has not been timed yet
            return
        if len(self.dissenters) > len(largest := self._largest()):
            self.earlier_camps.append(self.camp)
            self.anchor, *self.waiting = self.dissenters
            self.camp, self.dissenters = {}, {}
        elif largest is not self.camp:
            self.earlier_camps = [camp for camp in (*self.earlier_camps, self.camp) if camp is not largest]
            self.anchor, self.camp = next(iter(largest)), largest

    def _largest(self) -> dict[str, float]:
        return max((*self.earlier_camps, self.camp), key=len)

    def finalists(self) -> list[str]:
        ranking = sorted(self.camp, key=self.camp.__getitem__)[:FINALISTS]
        return [name for name in ranking if self.camp[name] <= CONTENTION * self.camp[ranking[0]]]

    def rejected(self) -> list[str]:
        return [*(name for camp in self.earlier_camps for name in camp), *self.dissenters]
