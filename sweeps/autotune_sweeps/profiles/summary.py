"""GPU time by kernel, category and step."""

from dataclasses import dataclass, field

from autotune_sweeps.profiles.categories import CATEGORIES, category_of


@dataclass(frozen=True)
class Kernel:
    name: str
    calls: int
    time_us: float

    @property
    def category(self) -> str:
        return category_of(self.name)


@dataclass(frozen=True)
class Step:
    name: str
    time_us: dict[str, float]
    """By category."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    kernels: list[Kernel]
    """Each stretch of GPU work is in exactly one."""
    unlisted_us: float = 0.0
    """What a table's total holds beyond its rows."""
    step_count: int = 0
    steps: list[Step] = field(default_factory=list)
    """A table counts its steps, but only a trace tells them apart."""
    why_no_shapes: str | None
    """None where a sweep can read its attention calls."""
    notes: list[str] = field(default_factory=list)

    @property
    def has_shapes(self) -> bool:
        return self.why_no_shapes is None

    @property
    def total_us(self) -> float:
        return sum(kernel.time_us for kernel in self.kernels) + self.unlisted_us

    def categories(self) -> list[Kernel]:
        """Each category that has kernels, as if it were one kernel of that name. The longest first."""
        members: dict[str, list[Kernel]] = {category: [] for category in CATEGORIES}
        for kernel in self.kernels:
            members[kernel.category].append(kernel)
        totals = (
            Kernel(category, sum(each.calls for each in kernels), sum(each.time_us for each in kernels))
            for category, kernels in members.items()
            if kernels
        )
        return sorted(totals, key=lambda total: -total.time_us)
