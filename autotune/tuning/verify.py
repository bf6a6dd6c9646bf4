"""Rechecking winners that an upgrade or an edit has made stale."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from autotune.devices import Gpu
from autotune.lookup import staleness
from autotune.lookup.tiers import usable
from autotune.ops import AnyOp
from autotune.tuning.ledger import cost_of
from autotune.tuning.sweep import Result
from autotune_db import Store, Winner

SLIP = 1.05


def stale_winners(store: Store, op: AnyOp, gpu: Gpu) -> dict[Hashable, Winner]:
    """The latest winner of each problem that has no fresh one. A config that is no longer legal is stale too."""
    latest: dict[Hashable, Winner] = {}
    fresh = set()
    for problem, winner in usable(op, store.winners(op=op.name, device=gpu.device)):
        latest.setdefault(problem, winner)
        if op.is_legal(problem, winner.config, gpu.target) and not staleness(op, winner):
            fresh.add(problem)
    return {problem: winner for problem, winner in reversed(latest.items()) if problem not in fresh}


@dataclass(frozen=True)
class Verdict:
    state: Literal["holds", "slower", "beaten", "fails", "unchecked"]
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
        if now.latency_us and before.latency_us:
            noise = 2 * max(now.spread or 0.0, before.spread or 0.0)
            if now.latency_us > max(SLIP, 1 + noise) * before.latency_us:
                return cls("slower", f"by {now.latency_us / before.latency_us - 1:.0%}")
        if best and cost_of(now) > SLIP * cost_of(best):
            return cls("beaten", f"by {cost_of(now) / cost_of(best) - 1:.0%}")
        return cls("holds")
