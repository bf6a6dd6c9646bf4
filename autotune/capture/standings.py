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
    other_camps: list[dict[str, float]] = field(default_factory=list)
    _is_settled: bool = False

    def drop(self, names: Iterable[str]) -> None:
        gone = set(names)
        self.waiting = [name for name in self.waiting if name not in gone]

    def scale(self, anchor_us: float) -> float:
        """What a time must be multiplied by, on a call where the anchor takes this long."""
        return self.camp.setdefault(self.anchor, anchor_us) / anchor_us

    def close_camp(self) -> None:
        """Comes when none is waiting. Afterwards some are again, if they could outnumber every camp so far."""
        if self._is_settled or not self.camp:
            return
        camps = [*self.other_camps, self.camp]
        largest = max(camps, key=len)
        if len(self.dissenters) > len(largest):
            self.anchor, *self.waiting = self.dissenters
            self.other_camps, self.camp, self.dissenters = camps, {}, {}
        else:
            self.anchor = self.anchor if largest is self.camp else next(iter(largest))
            self.other_camps, self.camp = [camp for camp in camps if camp is not largest], largest
            self._is_settled = True

    def finalists(self) -> list[str]:
        ranking = sorted(self.camp, key=self.camp.__getitem__)[:FINALISTS]
        return [name for name in ranking if self.camp[name] <= CONTENTION * self.camp[ranking[0]]]

    def rejected(self) -> list[str]:
        return [*(name for camp in self.other_camps for name in camp), *self.dissenters]
