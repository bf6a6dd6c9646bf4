"""Rechecking winners that an upgrade or an edit has made stale."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Literal

from autotune.lookup import staleness
from autotune.lookup.answers import is_legal
from autotune.lookup.tiers import Tuned, usable
from autotune.lookup.toolchain import IN_A_PROGRAM, Stamp
from autotune.ops import AnyOp
from autotune.tuning.ledger import cost_of, preferring_this_triton
from autotune.tuning.sweep import Result
from autotune_db import Device, Winner

SLIP = 1.05


def stale_winners(op: AnyOp, winners: Iterable[Winner]) -> list[Tuned]:
    """One for each problem and device that has no fresh winner. A config that is no longer legal is stale too."""
    rivals: dict[tuple[Hashable, Device], list[Tuned]] = {}
    for tuned in usable(op, preferring_this_triton(winners)):
        rivals.setdefault((tuned.problem, tuned.winner.device), []).append(tuned)
    stale = []
    for own in reversed(rivals.values()):
        legal = [tuned for tuned in own if is_legal(op, tuned)]
        if all(staleness(op, tuned.winner) for tuned in legal):
            stale.append((legal or own)[0])
    return stale


@dataclass(frozen=True)
class Verdict:
    state: Literal["unchanged", "holds", "slower", "beaten", "fails", "unchecked"]
    detail: str = ""

    @property
    def has_slipped(self) -> bool:
        return self.state in ("slower", "beaten", "fails")

    @classmethod
    def of(cls, before: Winner, recheck: Result) -> "Verdict":
        now, best = recheck.incumbent, recheck.winner
        if recheck.state in ("skipped", "unreached"):
            return cls("unchecked", recheck.reason.partition("\n")[0])
        if now is None or now.config != before.config:
            return cls("fails", "its config is no longer legal")
        if not now.ok:
            return cls("fails", now.message.partition("\n")[0])
        if now.latency_us and before.latency_us and Stamp.of(before).fingerprint != IN_A_PROGRAM:
            noise = 2 * max(now.spread or 0.0, before.spread or 0.0)
            if now.latency_us > max(SLIP, 1 + noise) * before.latency_us:
                return cls("slower", f"by {now.latency_us / before.latency_us - 1:.0%}")
        if best and cost_of(now) > SLIP * cost_of(best):
            return cls("beaten", f"by {cost_of(now) / cost_of(best) - 1:.0%}")
        return cls("holds")
