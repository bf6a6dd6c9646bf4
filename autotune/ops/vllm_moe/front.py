"""Expert layers on the command line, in the report and in the service."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from autotune.ops.front import Advice, Export, Flag, Front, Serving
from autotune.ops.vllm_moe import models
from autotune.ops.vllm_moe.op import VLLM_MOE
from autotune.ops.vllm_moe.problem import REQUIRED, SCALE_BLOCKS, TOKEN_COUNTS, MoeProblem, parse_field
from autotune_db import Winner
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps import Axes, Workload
from autotune_sweeps.axes import refuse_thousands
from autotune_sweeps.expanding import count_calls
from autotune_sweeps.grid import Grid, Reading
from autotune_sweeps.profiles.categories import MOE
from autotune_sweeps.profiles.summary import Profile
from autotune_sweeps.readers.any_op import read_problems
from autotune_sweeps.schema import Schema

_FLAGS = {
    "experts": Flag("LIST", "Routed experts in a layer, on all ranks."),
    "intermediate": Flag("LIST", "An expert's intermediate size, which --tp divides."),
    "hidden": Flag("LIST", "The hidden size."),
    "top_k": Flag("LIST", "Experts for each token."),
    "tokens": Flag("LIST", "Tokens in a step. By default the 18 counts in vLLM's files."),
    "ep": Flag("LIST", "Ranks that the experts are dealt out to."),
    "dtype": Flag("LIST", "bf16, fp16, fp8 or fp8_block."),
}
_KERNEL = "fused_moe_kernel"
_PROJECTION = re.compile(rf"{_KERNEL}|gem[mv]|matmul|marlin|wna16|group(ed)?_?(mm|problem)", re.IGNORECASE)
_ROUTING = re.compile(r"router|gating|finalize|expandinputrows|doactivation|strides|starts", re.IGNORECASE)
_ALL_COUNTS = Grid({"tokens": tuple({"tokens": tokens} for tokens in TOKEN_COUNTS)})


class _MoeSchema(Schema):
    def axes(self, given: Mapping[str, Any]) -> Axes:
        for name in given.keys() & {"intermediate", "hidden", "tokens"}:
            refuse_thousands(name, given[name] if isinstance(given[name], str) else "")
        return super().axes(given)

    def fields(self, problem: MoeProblem) -> Json:
        return dataclasses.asdict(problem)


class _MoeFront(Front):
    flags = _FLAGS
    formats = ("vllm", "sglang")

    def workload(self, sources: Sequence[str], axes: Axes, serving: Serving) -> Workload:
        if serving.context or serving.engine:
            raise InvalidInputError("--context and --engine shape attention, not experts: for those, use --tokens")
        readings = {source: self.read(source, serving) for source in sources} or {"": Reading([Grid({})])}
        for reading in readings.values():
            reading.grids = [dataclasses.replace(grid, axes=_with_tokens(grid.axes)) for grid in reading.grids]
        calls = count_calls(readings, axes, lambda row, override: _sharded(row | override, serving.tp))
        return Workload.of(calls, readings)

    def read(self, source: str, serving: Serving) -> Reading:
        return read_problems(source, self.schema, models.read_config)

    def names_problems(self, axes: Axes) -> bool:
        return {*axes, "tokens"} >= set(REQUIRED)

    def x_axis(self, problems: Sequence[MoeProblem]) -> str:
        return "tokens"

    def curve(self, problem: MoeProblem, x_axis: str) -> tuple[str, str]:
        return problem.describe_layer(), ""

    def advice(self, profile: Profile, file: str) -> Advice | None:
        """Only the projections: no config changes the time that routing takes."""
        kernels = [
            kernel
            for kernel in profile.kernels
            if kernel.category == MOE and _PROJECTION.search(kernel.name) and not _ROUTING.search(kernel.name)
        ]
        remark = f"Then `autotune db export FOLDER --format {'|'.join(self.formats)}`."
        if any(kernel.name != _KERNEL for kernel in kernels):
            remark += (
                f" The files serve only {_KERNEL}, for 16-bit and fp8 weights, and this run used another kernel: "
                "switch the engine to its Triton back end, and compare."
            )
        return Advice("experts", kernels, f"autotune sweep MODEL --op {self.op.name}", remark) if kernels else None

    def export(self, format: str, winners: Sequence[tuple[MoeProblem, Winner]]) -> Export:
        from autotune.ops.vllm_moe.export import export  # lookup, which it needs, imports the fronts

        return export(format, winners)


def _with_tokens(axes: Axes) -> Axes:
    return axes if "tokens" in axes else axes | _ALL_COUNTS.axes


def _sharded(fields: Json, tp: int) -> MoeProblem:
    """Of the `tp` ranks, `ep` groups each get whole experts, which the ranks of a group then slice."""
    ep = parse_field("ep", fields.get("ep", 1))
    if tp % ep and ep % tp:
        raise InvalidInputError(f"neither of --tp {tp} and --ep {ep} divides the other")
    least = fields.pop(models.LEAST_SLICE, 1)
    if (slices := max(1, tp // ep)) > 1 and "intermediate" in fields:
        share, rest = divmod(whole := parse_field("intermediate", fields["intermediate"]), slices)
        if rest:
            raise InvalidInputError(f"--tp {tp} does not divide an expert's intermediate size of {whole}")
        fields["intermediate"] = share if ep > 1 else _padded(max(share, least), whole, fields)
    return MoeProblem.from_fields(fields)


def _padded(share: int, whole: int, fields: Json) -> int:
    """Where no finer block of fp8 scales fits a slice, vLLM's Triton back end pads it to the checkpoint's blocks."""
    if parse_field("dtype", fields.get("dtype", "bf16")) != "fp8_block":
        return share
    block: int = parse_field("block", fields.get("block", 0)) or SCALE_BLOCKS[-1]
    is_aligned = whole % block == 0 and parse_field("hidden", fields.get("hidden", 1)) % block == 0
    return share + -share % block if is_aligned and share % SCALE_BLOCKS[0] else share


FRONT = _MoeFront(_MoeSchema(VLLM_MOE))
