"""Stale winners whose machine code and launches are what they were. Finding them takes the compiler, and no GPU."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta

from autotune.devices import Gpu
from autotune.lookup.answers import is_legal, target_of
from autotune.lookup.tiers import Tuned
from autotune.lookup.toolchain import IN_A_PROGRAM, Stamp, toolchain_of
from autotune.ops import load_op
from autotune.tuning.rig import local_rigs
from autotune_db import Winner

# It was not timed again, so it is later only than its own old copies.
_INSTANT = timedelta(microseconds=1)


async def restamped(op_reference: str, stale: Iterable[Tuned]) -> list[tuple[Tuned, Winner]]:
    """Each winner that has not changed, with its fresh copy. Stores nothing."""
    op, by_gpu = load_op(op_reference), dict[Gpu, list[Tuned]]()
    for tuned in stale:
        stamp, target = Stamp.of(tuned.winner), target_of(tuned.winner.device)
        if stamp.fingerprint not in ("", IN_A_PROGRAM) and target and is_legal(op, tuned):
            gpu = Gpu(tuned.winner.device, target)
            by_gpu.setdefault(gpu, []).append(tuned)
    unchanged = []
    for gpu, own in by_gpu.items():
        with local_rigs(op_reference, [gpu]) as (rig,):
            compiler = rig.lanes[0].binaries.compiler
            found = await asyncio.gather(*(compiler.fingerprint(problem, winner.config) for problem, winner in own))
        for tuned, fingerprint in zip(own, found, strict=True):
            if fingerprint == Stamp.of(winner := tuned.winner).fingerprint:
                toolchain = toolchain_of(op, winner.config, fingerprint)
                unchanged.append((tuned, replace(winner, toolchain=toolchain, date=winner.date + _INSTANT)))
    return unchanged
