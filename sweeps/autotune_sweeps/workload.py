"""Attention's workloads: how overrides, `--tp`, `--context` and `--engine` change the problems that were read."""

import os
from collections.abc import Iterator, Sequence

from autotune_kernels.attention.problem import AttentionProblem, phase_of
from autotune_kernels.attention.step.mix import parse_mix
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps.axes import LENGTHS, Axes
from autotune_sweeps.engines import check_engine, steps_of
from autotune_sweeps.expanding import Workload, count_calls
from autotune_sweeps.grid import Grid, Reading
from autotune_sweeps.limits import require_problems
from autotune_sweeps.models import DECOMPRESSED
from autotune_sweeps.preset_models import as_a_model
from autotune_sweeps.readers.hugging_face import Tracer
from autotune_sweeps.sources import preset_names, read_source


def load_workload(
    sources: Sequence[str | os.PathLike[str]] = (),
    axes: Axes | None = None,
    *,
    tp: int = 1,
    context: int | None = None,
    engine: str | None = None,
    tracer: Tracer | None = None,
) -> Workload:
    """A source is a preset's name, a file, or a model's folder or id. `axes` override the sources' own values.

    With no source, axes that include head_dim, and seqlen or mix, are the workload, and any others override `default`.
    """
    check_engine(engine)
    axes = axes or {}
    if not sources and "head_dim" in axes and axes.keys() & {"seqlen", "mix"}:
        readings = {"": Reading([Grid({})])}
    else:
        names = [os.fspath(each) for each in sources] or ["default"]
        readings = {name: read_source(name, context, tracer) for name in names}
    for name in readings.keys() & preset_names():
        readings[name] = as_a_model(name, readings[name], context, may_lengthen="seqlen" not in axes)
    notes: dict[str, None] = {}
    decompressed: set[AttentionProblem] = set()

    def problem_of(row: Json, override: Json) -> AttentionProblem:
        fields = _overridden(row, override)
        if is_decompressed := fields.pop(DECOMPRESSED, False):
            fields |= {"k_quant": None, "v_quant": None}
        if fields.get("mix") and fields.get("phase") not in (None, "step"):
            raise InvalidInputError(f"only a step has a mix, and the phase is {fields['phase']}: leave one out")
        notes.update(dict.fromkeys(_window_notes(fields)))
        problem = _shortened(_sharded(AttentionProblem.from_fields(fields), tp), context)
        if is_decompressed:
            decompressed.add(problem)
        return problem

    calls = count_calls(readings, axes, problem_of, _with_overrides)
    if engine:
        calls = steps_of(calls, axes.keys(), decompressed)
        require_problems(len(calls))
    return Workload.of(calls, readings, notes)


def _with_overrides(grids: list[Grid], overrides: Axes) -> Iterator[tuple[Grid, Grid]]:
    """Pairs each grid, less the overridden fields, with its overrides.

    A phase picks the grids of that phase, since its sizes are its own. Only where there are none does it convert.
    """
    names = {name for values in overrides.values() for name in values[0]} - {"mix"}  # which also gives the sizes
    if "phase" not in overrides:
        yield from ((grid.without(names), Grid(overrides)) for grid in grids)
    for phase in overrides.get("phase", ()):
        for grid in [grid for grid in grids if phase["phase"] in _phases(grid)] or grids:
            yield grid.without(names), Grid(overrides | {"phase": (phase,)})


def _phases(grid: Grid) -> set[str]:
    if any(fields["mix"] for fields in grid.axes.get("mix", ())):
        return {"step"}
    if "phase" in grid.axes:
        return {fields["phase"] for fields in grid.axes["phase"]}
    if "q_len" in grid.axes:
        return {phase_of(fields["q_len"]) for fields in grid.axes["q_len"]}
    return {"prefill"}


def _overridden(row: Json, override: Json) -> Json:
    """The row's own phase and lengths give way where they would contradict the override."""
    row = dict(row)
    if override.get("mix"):
        return {name: value for name, value in row.items() if name not in ("phase", "batch", *LENGTHS)} | override
    if row.get("mix"):
        sizes = _sizes_of(row["mix"])
        if (
            override.keys() & {"mix", "batch", "q_len"}
            or override.get("phase", "step") != "step"
            or override.get("seqlen", sizes["seqlen"]) < sizes["seqlen"]
        ):
            row = sizes | row | {"mix": None} | ({} if "phase" in override else {"phase": "step"})
    if override.get("phase") in ("prefill", "decode") and row.get("page_size"):
        row.pop("varlen", None)  # together they make a step
    if row.get("mix") or "step" in (row.get("phase"), override.get("phase")):  # which takes any lengths
        return row | override
    if "q_len" in override:
        row.pop("phase", None)
    if "q_len" in row and override.get("phase") not in (None, phase_of(row["q_len"])):
        del row["q_len"]
    if "seqlen" in override:
        row |= {
            name: override["seqlen"] for name in ("q_len", "min_seqlen") if (row.get(name) or 0) > override["seqlen"]
        }
        if "q_len" in row or row.get("phase") == "prefill":
            row.pop("phase", None)
    return row | override


def _sizes_of(mix: str) -> Json:
    queries, keys = zip(*parse_mix(mix), strict=True)
    return {"batch": len(keys), "q_len": max(queries), "seqlen": max(keys)}


def _window_notes(fields: Json) -> Iterator[str]:
    """`255,1023` is one window, though it looks like a list of two."""
    left, right = fields.get("window") or (0, 0)
    if right > 0 and fields.get("causal") is not False:
        yield (
            f"window {left}/{right} is taken as {left}/0, since causal is true. "
            f"For two windows, write {left}/0,{right}/0"
        )


def _sharded(problem: AttentionProblem, tp: int) -> AttentionProblem:
    """One rank's share. With fewer KV heads than ranks, each rank holds a copy of one."""
    if tp == 1:
        return problem
    if problem.heads % tp or (problem.kv_heads % tp and tp % problem.kv_heads):
        raise InvalidInputError(f"--tp {tp} does not divide {problem.heads}/{problem.kv_heads} heads")
    return problem.replace(heads=problem.heads // tp, kv_heads=max(1, problem.kv_heads // tp))


def _shortened(problem: AttentionProblem, context: int | None) -> AttentionProblem:
    if context is None or problem.seqlen <= context:
        return problem
    if problem.mix and _sizes_of(problem.mix)["seqlen"] <= context:
        return problem.replace(seqlen=context)
    min_seqlen = problem.min_seqlen and min(problem.min_seqlen, context)
    return problem.replace(seqlen=context, q_len=min(problem.q_len, context), min_seqlen=min_seqlen, mix=None)
