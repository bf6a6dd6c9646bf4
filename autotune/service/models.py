"""The shapes of the service's parameters and answers, from which its OpenAPI description is made."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, create_model

from autotune.lookup import Source
from autotune_sweeps import Axes, parse_axes
from autotune_sweeps.axes import AXIS_NAMES

_axis_fields: dict[str, Any] = {
    name: (str | None, Field(None, description=f"As `--{name.replace('_', '-')}` on the command line."))
    for name in AXIS_NAMES
}
AxisParameters: Any = create_model("AxisParameters", __config__=ConfigDict(extra="forbid"), **_axis_fields)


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


class Refusal(BaseModel):
    detail: str


def axes_of(parameters: BaseModel) -> Axes:
    return parse_axes(parameters.model_dump(include=set(AXIS_NAMES)))
