"""The launches of stream-K and of claims, whose scratch depends on neither the batch nor the lengths."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from autotune_kernels.arithmetic import ceil_div
from autotune_kernels.attention.operands import with_partials
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.claims import MOST_WAVES, claims_attention
from autotune_kernels.attention.schedule.mainloop import launch_of
from autotune_kernels.attention.schedule.pieces import (
    CHANNELS_FOR_A_PROGRAM,
    HEADER_WORDS,
    ROWS_FOR_A_PROGRAM,
    Partials,
    combine_pieces,
)
from autotune_kernels.attention.schedule.stream_k import stream_k_attention
from autotune_kernels.attention.schedule.tiling import abreast, stream_k_workers
from autotune_kernels.attention.variant import Part
from autotune_kernels.op import Launch, Scratch
from autotune_kernels.runtime.targets import Target

_ALL_ROWS = 2**31 - 1


class _Scratch(NamedTuple):
    partials: Partials
    block_m: int
    combining_programs: int


def plan_pieces(
    problem: AttentionProblem,
    short: Part | None,
    long: Part | None,
    arguments: dict[str, Any],
    target: Target,
    workers: int = 0,
) -> list[Launch]:
    """Either kernel alone takes every sequence. `workers` are stream-K's, if not all that its config asks for."""
    side_by_side = abreast(problem, short[1]) if short else 0
    short_rows = _ALL_ROWS if long is None else side_by_side * short[1]["block_m"] if short else 0
    arguments = {**arguments, "short_rows": short_rows}
    launches: list[Launch] = []

    def add(part: Part, draft: Launch, headers: int, places_each: int) -> _Scratch:
        variant, config = part
        block_m = config["block_m"]
        outputs = with_partials(arguments["outputs"], headers * places_each * block_m, problem.v_head_dim)
        partials = Partials(outputs.partials, outputs.partial_stats, Scratch(headers * HEADER_WORDS.value, torch.int32))
        own = {"outputs": outputs, "headers": partials.headers, "BLOCK_M": block_m, "BLOCK_N": config["block_n"]}
        draft = Launch(draft.kernel, draft.grid, {**arguments, **draft.arguments, **own})
        launches.extend(variant.launches(problem, config, draft, target))
        return _Scratch(partials, block_m, headers * ceil_div(block_m, ROWS_FOR_A_PROGRAM.value))

    of_short = of_long = None
    if long:
        programs = long[1].get("splits_per_sm", 1) * target.multiprocessors
        draft = Launch(claims_attention, (programs,), {"counter": Scratch(1, torch.int64)})
        of_long = add(long, draft, MOST_WAVES.value * programs, places_each=1)
    if short:
        workers = workers or stream_k_workers(problem, short[1], target)
        own = {"follows_long": len(launches), "SPEC": dataclasses.replace(arguments["SPEC"], abreast=side_by_side)}
        draft = Launch(stream_k_attention, (problem.kv_heads * side_by_side, workers), own)
        of_short = add(short, draft, math.prod(draft.grid), places_each=2)
    return [*launches, _combine(problem, of_short, of_long, arguments)]


def _combine(
    problem: AttentionProblem, short: _Scratch | None, long: _Scratch | None, arguments: dict[str, Any]
) -> Launch:
    """A kernel that is left out has no programs, and the other's scratch stands in for its own."""
    either = short or long
    assert either is not None
    short, long = (each or either._replace(combining_programs=0) for each in (short, long))
    own = {
        "short": short.partials,
        "long": long.partials,
        "short_programs": short.combining_programs,
        "short_block_m": short.block_m,
        "long_block_m": long.block_m,
        "group_size": problem.group_size,
        "DIM": problem.v_head_dim,
        "DEPENDENT_LAUNCH": arguments["SPEC"].dependent_launch,
    }
    programs = short.combining_programs + long.combining_programs
    grid = (programs, ceil_div(problem.v_head_dim, CHANNELS_FOR_A_PROGRAM.value))
    return launch_of(combine_pieces, grid, {**arguments, **own}, num_warps=4, maxnreg=96)
