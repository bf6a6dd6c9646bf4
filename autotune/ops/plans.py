"""Running a plan, of which a launch may know better than `kernel[grid]` how it is done."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from autotune_kernels.op import Launch
from autotune_kernels.runtime.launching import run_plan
from autotune_kernels.runtime.targets import Target


@dataclass(frozen=True)
class OwnLaunch(Launch):
    """One that a hook must precede, or that takes descriptors. It compiles as any other, but cannot be bound."""

    run: Callable[[Target], object] = field(kw_only=True)


def can_be_bound(plan: Sequence[Launch]) -> bool:
    return not any(isinstance(launch, OwnLaunch) for launch in plan)


def run(plan: Sequence[Launch], target: Target) -> None:
    if can_be_bound(plan):
        return run_plan(plan)
    for launch in plan:
        launch.run(target) if isinstance(launch, OwnLaunch) else run_plan([launch])
    return None
