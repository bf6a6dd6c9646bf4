"""Which of attention's variants compile here."""

import asyncio
import contextlib
import tempfile

from autotune.ops import ATTENTION_OP
from autotune.tuning.backend import Outcome
from autotune.tuning.local import CompilePool, compile_width
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.samples import sample_defaults
from autotune_kernels.runtime.targets import Target


def obstacles_by_variant(target: Target) -> dict[str, str]:
    """Empty for one that compiles. Triton's cache is neither read nor written."""
    samples = sample_defaults(target)

    async def compile_all(pool: CompilePool) -> list[Outcome]:
        return await asyncio.gather(*(pool.compile(*sample) for sample in samples))

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        width = min(compile_width(0), len(samples))
        with contextlib.closing(CompilePool(ATTENTION_OP, target, width, cache=cache)) as pool:
            outcomes = asyncio.run(compile_all(pool))
    obstacles = {ATTENTION.variant(config): "" for _, config in samples}
    for (problem, config), outcome in reversed(list(zip(samples, outcomes, strict=True))):
        if not outcome.ok:
            obstacles[ATTENTION.variant(config)] = f"{problem.describe()}, {outcome.message.splitlines()[0]}"
    return obstacles
