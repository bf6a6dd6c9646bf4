"""The shapes of the service's parameters and answers, from which its OpenAPI description is made."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, create_model

from autotune.lookup import Source
from autotune.ops import DEFAULT_OP
from autotune.ops.front import Front, built_in_flags
from autotune_sweeps import Axes

_flags: dict[str, Any] = {
    name: (str | None, Field(None, description=f"As `--{name.replace('_', '-')}` on the command line."))
    for name in built_in_flags()
}
AxisParameters: Any = create_model(
    "AxisParameters",
    __config__=ConfigDict(extra="forbid"),
    op=(str, Field(DEFAULT_OP, description="An op's name, or a stored kernel's or its package's.")),
    set=(list[str], Field([], description="Any field's values, such as `m=1,8`. Can be repeated.")),
    **_flags,
)


class BestParameters(AxisParameters):  # type: ignore[misc]
    gpu: str = Field(description="An architecture, such as sm86.")
    device: str = Field("", description="The card's name, as torch gives it. Without one, timings are `borrowed`.")


class FilterParameters(AxisParameters):  # type: ignore[misc]
    gpu: str | None = Field(None, description="An architecture, such as sm86.")


class WinnersParameters(FilterParameters):
    offset: int = Field(0, ge=0)
    limit: int = Field(1000, ge=1, le=10_000)


class PullParameters(BaseModel):
    model_config = ConfigDict(extra="forbid")

    gpu: str | None = Field(None, description="An architecture, such as sm86.")
    winners_only: bool = False


class Answer(BaseModel):
    """A row of `autotune query --json --explain`."""

    problem: dict[str, Any]
    config: dict[str, Any]
    source: Source
    stale: bool = Field(description="Judged by the server's Triton and kernels.")
    latency_us: float | None
    device: str
    reason: str
    evidence: dict[str, Any] | None
    op: str = Field("", description="Only of a kernel that is known by its stored results alone.")


class Refusal(BaseModel):
    detail: str


def axes_of(front: Front, parameters: Any) -> Axes:
    return front.axes(parameters.model_dump(include=set(_flags), exclude_none=True), parameters.set)
