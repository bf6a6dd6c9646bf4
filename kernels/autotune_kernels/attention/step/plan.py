"""A step's launches: at most four, with scratch that depends on neither the batch nor the lengths."""

import dataclasses
from typing import Any

import torch
import triton.language as tl

from autotune_kernels.attention import operands
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.common.combine_partials import CHANNELS
from autotune_kernels.attention.common.partials import Shares
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import STAGING_BYTES, ceil_div, held_channels, query_stages
from autotune_kernels.attention.schedule.whole_sequences import START_TILES
from autotune_kernels.attention.specs import (
    attention_spec,
    cache_specs,
    gluon_kernel,
    is_dependent,
    require_async_copies,
)
from autotune_kernels.attention.step.claims import MOST_WAVES, SCHEDULE_WORDS, schedule_step
from autotune_kernels.attention.step.combine import ROWS_FOR_A_PROGRAM, combine_step
from autotune_kernels.attention.step.mix import sizes_of
from autotune_kernels.attention.step.portable import portable_step_attention
from autotune_kernels.attention.step.space import NONE, PORTABLE, WARP_SPLIT, part
from autotune_kernels.attention.step.staging import Staging
from autotune_kernels.attention.step.work import HEADER_WORDS
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.op import Config, Launch, Scratch, Size
from autotune_kernels.runtime.targets import Target

_SECTION_BYTES_PER_SM = 128 * 1024
"""Of K and V. Programs go through those side by side, so the L2 cache need not hold them all at once."""
_ROOM_FOR_TILES = 192
"""Of a consumer's registers."""
_STAGERS_PER_SM = 4
_ALL_ROWS = 2**31 - 1


def plan_step(problem: AttentionProblem, config: Config, call: AttentionCall, target: Target) -> list[Launch]:
    short, long = part(config, "short"), part(config, "long")
    common = _common_arguments(problem, call, target)
    common["short_rows"] = _ALL_ROWS if long["kernel"] == NONE else short.get("m", 0)
    launches: list[Launch] = []
    kinds = {}
    if long["kernel"] != NONE:
        programs = long.get("per_sm", 1) * target.multiprocessors
        kinds["long"] = _Kind(problem, long["m"], MOST_WAVES.value * programs, places_each=1)
        arguments = {
            **common,
            "schedule": Scratch(SCHEDULE_WORDS.value, torch.int32),
            "shares": kinds["long"].shares,
        }
        attend = _attend(problem, long, (programs,), arguments)
        launches += [_schedule(problem, attend, target), attend]
    if short["kernel"] != NONE:
        workers = max(short["per_sm"] * target.multiprocessors // problem.kv_heads, 1)
        kinds["short"] = _Kind(problem, short["m"], problem.kv_heads * workers, places_each=2)
        arguments = {**common, "follows_long": len(launches), "shares": kinds["short"].shares}
        launches.append(_attend(problem, short, (problem.kv_heads, workers), arguments))
    launches.append(_combine(problem, kinds, common))
    if not is_dependent(target):
        return launches
    return [dataclasses.replace(launch, options={**launch.options, "launch_pdl": True}) for launch in launches]


class _Kind:
    """The scratch of the short or of the long sequences."""

    def __init__(self, problem: AttentionProblem, block_m: int, headers: int, places_each: int) -> None:
        self.block_m, self.programs = block_m, headers * ceil_div(block_m, ROWS_FOR_A_PROGRAM.value)
        rows = headers * places_each * block_m
        values, lse = Scratch(rows * problem.v_head_dim, torch.float32), Scratch(rows, torch.float32)
        self.shares = Shares(values, lse, Scratch(headers * HEADER_WORDS.value, torch.int32), None)


def _common_arguments(problem: AttentionProblem, call: AttentionCall, target: Target) -> dict[str, Any]:
    table = call.block_table
    assert table is not None
    lse_stride = 0 if call.lse is None else call.lse.stride(0)
    sizes = sizes_of(table.shape[0], table.shape[1], call.k.shape[1], table.stride(0), lse_stride)
    batch, capacity, table_stride, head_stride = (Size(value, index) for index, value in enumerate(sizes))
    outputs = operands.outputs(problem, call, None)
    return {
        "q": operands.token_rows(call.q),
        "k": operands.cache(call.k, interleaved=False),
        "v": operands.cache(call.v, interleaved=False),
        "outputs": outputs._replace(lse=outputs.lse and outputs.lse._replace(head_stride=head_stride)),
        "lengths": operands.lengths(call),
        "terms": operands.score_terms(call),
        "softmax_scale": float(call.softmax_scale),
        "capacity": capacity,
        "window_left": problem.reach[0],
        "window_right": problem.reach[1],
        "table_stride": table_stride,
        "kv_heads": problem.kv_heads,
        "batch_size": batch,
        "start_tiles": START_TILES,
        "follows_long": 0,
        "schedule": None,
        "SPEC": attention_spec(problem, call),
        "DEPENDENT_LAUNCH": is_dependent(target),
    }


def _attend(problem: AttentionProblem, kernel: Config, grid: tuple[int, ...], arguments: dict[str, Any]) -> Launch:
    is_portable = kernel["kernel"] == PORTABLE
    arguments = {**arguments, "BLOCK_M": kernel["m"], "BLOCK_N": kernel["n"], **cache_specs(problem, is_portable)}
    if is_portable:
        # It looks up each key's page, and so need not start at a run of one.
        arguments["SPEC"] = dataclasses.replace(arguments["SPEC"], page_run=1)
        return _launch(portable_step_attention, grid, arguments, {**_occupancy(kernel), "num_stages": kernel["stages"]})
    arguments["STAGES"] = kernel["stages"]
    require_async_copies(kernel["kernel"], arguments["k"], arguments["v"])
    if "warps" in kernel:
        arguments["SPLITS_WARPS"] = kernel["kernel"] == WARP_SPLIT
        return _launch(gluon_kernel("step.decode", "decode_step_attention"), grid, arguments, _occupancy(kernel))
    if not operands.suits_tma(arguments["q"]._replace(token_stride=1)):
        raise UnsupportedError("the sm90 kernel needs q in contiguous rows that are aligned to 16 bytes")
    if not problem.is_quantized:  # a thread's keys are then constant offsets apart, which need no instructions
        arguments |= {name: operands.with_constant_token_stride(arguments[name]) for name in "kv"}
    arguments |= {
        "staging": _staging(problem, kernel["n"], arguments["q"].data.dtype) if kernel["staged"] else None,
        "Q_STAGES": query_stages(problem),
        "Q_HELD": held_channels(problem, kernel["n"], _ROOM_FOR_TILES),
        "PRODUCER_REGISTERS": 56 if problem.is_quantized else 40,
    }
    return _launch(gluon_kernel("step.sm90", "sm90_step_attention"), grid, arguments, {"num_warps": 4, "maxnreg": 168})


def _staging(problem: AttentionProblem, block_n: int, dtype: torch.dtype) -> Staging:
    dtype = torch.float16 if problem.is_quantized else dtype
    tiles = STAGING_BYTES // (2 * block_n * (problem.head_dim + problem.v_head_dim))
    k, v = (Scratch(tiles * block_n * dim, dtype) for dim in (problem.head_dim, problem.v_head_dim))
    return Staging(k, v, tl.constexpr(tiles))


def _occupancy(kernel: Config) -> dict[str, int]:
    """Few enough registers for all of an SM's programs to run at once."""
    threads = 32 * kernel["warps"] * kernel["per_sm"]
    return {"num_warps": kernel["warps"], "maxnreg": min(max(65_536 // threads // 8 * 8, 128), 255)}


def _launch(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any], options: dict[str, int]) -> Launch:
    return Launch(kernel, grid, {name: arguments[name] for name in kernel.arg_names}, options)


def _schedule(problem: AttentionProblem, attend: Launch, target: Target) -> Launch:
    tile_bytes = 2 * attend.arguments["BLOCK_N"] * (problem.head_dim + problem.v_head_dim)
    own = {
        "headers": attend.arguments["shares"].places,
        "programs": attend.grid[0],
        "section_tiles": _SECTION_BYTES_PER_SM * target.multiprocessors // tile_bytes,
    }
    arguments = {**attend.arguments, **own}
    if arguments.get("staging"):
        grid = (_STAGERS_PER_SM * target.multiprocessors,)
        return _launch(schedule_step, grid, arguments, {"num_warps": 4, "maxnreg": 512 // _STAGERS_PER_SM})
    # It then reads no cache, and so has one binary for every format.
    return _launch(schedule_step, (1,), arguments | dict.fromkeys(("k", "v", "staging", "K", "V")), {"num_warps": 4})


def _combine(problem: AttentionProblem, kinds: dict[str, _Kind], common: dict[str, Any]) -> Launch:
    """A kind that is left out has no programs, and the other's scratch stands in for its own."""
    short, long = kinds.get("short") or kinds["long"], kinds.get("long") or kinds["short"]
    own = {
        "short": short.shares,
        "long": long.shares,
        "short_programs": short.programs if "short" in kinds else 0,
        "short_block_m": short.block_m,
        "long_block_m": long.block_m,
        "group_size": problem.group_size,
        "DIM": problem.v_head_dim,
    }
    grid = (sum(kind.programs for kind in kinds.values()), ceil_div(problem.v_head_dim, CHANNELS.value))
    return _launch(combine_step, grid, {**common, **own}, {"num_warps": 1})
