"""Which of an op's variants compile here."""

import asyncio
import contextlib
import tempfile

from autotune.ops import load_op
from autotune.ops.front import front_of
from autotune.tuning.backend import Outcome
from autotune.tuning.local import CompilePool, compile_width
from autotune_kernels.runtime.targets import Target


def obstacles_by_variant(op_reference: str, target: Target) -> dict[str, str]:
    """Empty for one that compiles. Triton's cache is neither read nor written."""
    op = load_op(op_reference)
    if not (samples := front_of(op).samples(target)):
        return {}

    async def compile_all(pool: CompilePool) -> list[Outcome]:
        return await asyncio.gather(*(pool.compile(*sample) for sample in samples))

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        width = min(compile_width(0), len(samples))
        with contextlib.closing(CompilePool(op_reference, target, width, cache=cache)) as pool:
            outcomes = asyncio.run(compile_all(pool))
    obstacles = {op.variant(config): "" for _, config in samples}
    for (problem, config), outcome in reversed(list(zip(samples, outcomes, strict=True))):
        if not outcome.ok:
            obstacles[op.variant(config)] = f"{op.describe(problem)}, {outcome.message.splitlines()[0]}"
    return obstacles
