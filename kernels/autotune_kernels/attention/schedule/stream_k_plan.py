"""Turns the launch of a decode, which splits all sequences alike, into one that shares out their keys evenly."""

import dataclasses
from typing import Any

import torch

from autotune_kernels.attention import operands
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.common.combine_partials import CHANNELS, FEW_PIECES, MANY_ROWS, combine_partials
from autotune_kernels.attention.common.partials import Shares
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.attention.schedule.tiling import SLICED, Tiling, ceil_div, fills_the_card, may_leave_whole
from autotune_kernels.attention.schedule.workers import NO_WORKER
from autotune_kernels.op import Config, Launch, Scratch
from autotune_kernels.runtime.targets import Target

_MOST_ROWS_ONE_BY_ONE = 1024
_DEALT_IN_TURN = 0.97
"""Of the programs in whole rounds of the SMs. Where more follow, the rest may be placed unevenly."""


def launches(
    problem: AttentionProblem,
    config: Config,
    call: AttentionCall,
    tiling: Tiling,
    even: Launch,
    kernel: Any,
    options: dict[str, bool],
    target: Target,
) -> list[Launch]:
    """`kernel` is the balanced form of `even`'s."""
    workers, dependent_launch = tiling.workers, even.arguments["SPEC"].dependent_launch
    work_tiles, all_rows = (
        problem.kv_heads * tiling.row_tiles,
        (problem.batch + workers) * problem.q_len * problem.heads,
    )
    may_merge = _may_merge(problem, config)
    shares = Shares(
        Scratch(all_rows * problem.v_head_dim, torch.float32),
        Scratch(all_rows, torch.float32),
        Scratch(2 * problem.batch, torch.int32),
        Scratch(problem.batch * work_tiles, torch.int64) if may_merge else None,
    )
    as_a_window = {"left_bounded": True, "right_bounded": True, "may_split": False, "dependent_launch": False}
    spec = dataclasses.replace(even.arguments["SPEC"], stream_k=True, **as_a_window)
    left, right = problem.reach
    outputs = operands.outputs(problem, call, None)
    # A second kernel merges sooner than one program does, but costs time even where there is nothing to merge.
    merges = may_merge and tiling.stays_whole
    publishing_worker = NO_WORKER.value if merges else _publishing_worker(problem, config, tiling, work_tiles, target)
    extra_pieces = problem.batch % workers * (tiling.last_pieces - 1)
    grid = (work_tiles, max(tiling.launched_workers + extra_pieces, publishing_worker + 1))
    attending = {
        **even.arguments,
        "outputs": outputs,
        "shares": shares,
        "tradeoff": tiling.tradeoff if may_leave_whole(problem, config) else None,
        "workers": workers,
        "laps": ceil_div(problem.batch, tiling.launched_workers),
        "last_pieces": tiling.last_pieces,
        "publishing_worker": publishing_worker,
        # The first wave, if its programs are likely to start at a sequence's first key.
        "prefetching_workers": workers if tiling.stays_whole and left == UNBOUNDED else 0,
        "last_page": call.k.shape[0] - 1 if problem.page_size else 0,
        "window_left": even.arguments["seqlen"] if left == UNBOUNDED else left,
        "window_right": problem.q_len if right == UNBOUNDED else right,
        "batch_size": problem.batch,
        "SPEC": spec,
        "DEPENDENT_LAUNCH": dependent_launch,
        "SLICED": config["variant"] == SLICED,
    }
    attend = Launch(kernel, grid, {name: attending[name] for name in kernel.arg_names}, even.options)
    return [attend] if merges else [attend, _combine(problem, config, attending, options)]


def _may_merge(problem: AttentionProblem, config: Config) -> bool:
    """Whether the binary has the code for it. Other decodes always divide their sequences."""
    return may_leave_whole(problem, config)


def _combine(problem: AttentionProblem, config: Config, attending: dict[str, Any], options: dict[str, bool]) -> Launch:
    piece_rows = problem.q_len * problem.heads
    has_few_pieces = attending["workers"] <= FEW_PIECES.value * problem.batch
    rows_each = MANY_ROWS.value if problem.batch * piece_rows > _MOST_ROWS_ONE_BY_ONE and has_few_pieces else 1
    arguments = {
        **{name: attending[name] for name in ("shares", "outputs", "q_len", "DEPENDENT_LAUNCH")},
        "cu_seqlens_q": attending["lengths"].cu_seqlens_q,
        "head_count": problem.heads,
        "rows_each": rows_each,
        "admits_early": int(fills_the_card(config)),
        "DIM": problem.v_head_dim,
    }
    grid = (problem.batch * ceil_div(piece_rows, rows_each), ceil_div(problem.v_head_dim, CHANNELS.value))
    return Launch(combine_partials, grid, arguments, {**options, "num_warps": 1})


def _publishing_worker(
    problem: AttentionProblem, config: Config, tiling: Tiling, work_tiles: int, target: Target
) -> int:
    """Publishing takes microseconds, so a 16-bit decode gives it a worker with no keys, if that crowds no other.

    Otherwise it is the last worker, which is the shortest.
    """
    busy = tiling.workers * work_tiles
    room = ceil_div(busy, target.multiprocessors) * target.multiprocessors
    busy_stay_even = busy + work_tiles <= room or busy <= _DEALT_IN_TURN * room
    return tiling.workers if may_leave_whole(problem, config) and busy_stay_even else tiling.workers - 1
