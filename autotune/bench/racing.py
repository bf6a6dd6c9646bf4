"""Checks contenders, and times those that are right in one shuffled run."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from autotune.bench.runner import Binder
from autotune.devices import Gpu
from autotune.ops import AnyOp
from autotune.tuning.measuring import bytes_in, reset_outputs, rotation_of
from autotune.tuning.timing import Call, Clock, CudaClock, are_precise, time_together
from autotune_kernels.errors import AutotuneError
from autotune_kernels.op import Check

Lineup: TypeAlias = Mapping[Any, Mapping[str, Sequence[Binder]]]
"""For each problem, its contenders by name. A contender may have several forms, and its fastest counts."""

_LONGEST_REASON = 200


@dataclass(frozen=True)
class Track:
    """Where and how contenders are timed."""

    gpu: Gpu
    device: torch.device
    clock: Clock
    l2_bytes: int
    free_bytes: int
    rounds: int
    """At most: quiet timings need fewer."""

    @classmethod
    def on_card(cls, gpu: Gpu, rounds: int) -> "Track":
        device = torch.device(f"cuda:{gpu.index}")
        torch.cuda.set_device(device)
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        return cls(gpu, device, CudaClock(), l2_bytes, torch.cuda.mem_get_info(device)[0], rounds)

    def time(self, rotations: Sequence[Sequence[Call]]) -> list[tuple[float, float]]:
        timings = time_together(rotations, self.clock, max_rounds=self.rounds, until=are_precise)
        return [(timing.latency_us, timing.spread) for timing in timings]


@dataclass(frozen=True)
class Result:
    latency_us: float | None = None
    spread: float | None = None
    extra_bytes: int | None = None
    """The most GPU memory that a call held, beside its output."""
    reason: str | None = None
    """Why it has no time."""


@dataclass(frozen=True)
class _Entrant:
    problem: Any
    name: str
    rotation: list[Call]
    extra_bytes: int | None


def held_bytes(op: AnyOp, problem: Any) -> int:
    return bytes_in(op.make_inputs(problem, "meta", 0))


def race(
    op: AnyOp, lineup: Lineup, track: Track, make_inputs: Callable[[Any, str, int], Any] | None = None
) -> dict[Any, dict[str, Result]]:
    """A contender that fails or is wrong gets a reason in place of a time."""
    results: dict[Any, dict[str, Result]] = {problem: {} for problem in lineup}
    entrants: list[_Entrant] = []
    for problem, contenders in lineup.items():
        first = (make_inputs or op.make_inputs)(problem, str(track.device), 0)
        check = op.checker(problem, first)
        inputs = rotation_of(op, problem, first, track.l2_bytes, track.free_bytes // (3 * len(lineup)))
        for name, forms in contenders.items():
            for bind in forms:
                try:
                    entrants.append(_enter(op, problem, name, bind, inputs, check, track.device.type == "cuda"))
                except Exception as error:  # peers raise whatever they like
                    results[problem].setdefault(name, Result(reason=reason_for(error)))

    try:
        times = track.time([entrant.rotation for entrant in entrants]) if entrants else []
    except RuntimeError:
        entrants = [entrant for entrant in entrants if _can_be_captured(entrant, track, results[entrant.problem])]
        times = track.time([entrant.rotation for entrant in entrants]) if entrants else []
    # Slowest first, so that each contender is left with its fastest form.
    for (latency_us, spread), entrant in sorted(zip(times, entrants, strict=True), key=lambda pair: -pair[0][0]):
        results[entrant.problem][entrant.name] = Result(latency_us, spread, entrant.extra_bytes)
    return {problem: {name: results[problem][name] for name in lineup[problem]} for problem in lineup}


def reason_for(error: Exception) -> str:
    first_line = (str(error).strip().splitlines() or [""])[0]
    reason = first_line if isinstance(error, AutotuneError) else f"{type(error).__name__}: {first_line}"
    return reason[:_LONGEST_REASON]


def _enter(
    op: AnyOp, problem: Any, name: str, bind: Binder, inputs: list[Any], check: Callable[[], Check], is_cuda: bool
) -> _Entrant:
    first, outputs = bind(problem, inputs[0]), op.outputs(inputs[0])
    # Neither an output nor the freed block that a contender is about to be given may hold the last one's answer.
    reset_outputs(op, inputs[0])
    for output in outputs:
        output.clone()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # SDPA says why each back end but the pinned one is off
        if (returned := first.run()) is not None:
            outputs[0].copy_(first.unpack(returned))
    del returned
    verdict = check()
    if not (verdict := Check(verdict.error, verdict.tolerance * first.coarseness)).passed:
        raise AutotuneError(f"wrong: error {verdict.error:.3g}, against a tolerance of {verdict.tolerance:.3g}")
    extra_bytes = _extra_bytes(first.run) if is_cuda else None
    others = [bind(problem, call).run for call in inputs[1:]]
    return _Entrant(problem, name, [first.run, *others], extra_bytes)


def _extra_bytes(run: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    out = run()
    memory = torch.cuda.memory_stats()
    del out
    return int(memory["requested_bytes.all.peak"] - memory["requested_bytes.all.current"])


def _can_be_captured(entrant: _Entrant, track: Track, results: dict[str, Result]) -> bool:
    try:
        track.clock.capture(entrant.rotation)
    except RuntimeError as error:
        results.setdefault(entrant.name, Result(reason=f"not in a CUDA graph: {reason_for(error)}"))
        return False
    return True
