"""One problem on one lane: what its search and its finals both work with."""

import asyncio
import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from autotune.devices import Gpu
from autotune.ops import AnyOp
from autotune.tuning.backend import Outcome
from autotune.tuning.lane import Lane
from autotune.tuning.ledger import Ledger
from autotune_kernels.op import Config


@dataclass(frozen=True)
class Task:
    op: AnyOp
    gpu: Gpu
    problem: Hashable
    lane: Lane
    ledger: Ledger
    deadline: float = math.inf
    """On the monotonic clock. Past it, nothing is waited for but the finals."""

    @property
    def is_late(self) -> bool:
        return time.monotonic() >= self.deadline

    def request(self, problem: Hashable, config: Config) -> asyncio.Task[Outcome]:
        return self.lane.binaries.request(self.op.compile_key(problem, config), problem, config)

    async def compiled(self, requests: Sequence[asyncio.Task[Outcome]]) -> list[Outcome | None]:
        """None for each that the deadline overtakes."""
        if waiting := [request for request in requests if not request.done()]:
            await asyncio.wait(waiting, timeout=None if self.deadline == math.inf else self.deadline - time.monotonic())
        return [request.result() if request.done() else None for request in requests]
