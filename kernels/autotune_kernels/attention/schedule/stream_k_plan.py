"""Turns the launch of a decode, which splits all sequences alike, into one that shares out their keys evenly."""

import dataclasses
from typing import Any

import torch

from autotune_kernels.attention import operands
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.common.combine_partials import CHANNELS, FEW_PIECES, MANY_ROWS, combine_pieces
from autotune_kernels.attention.common.partials import Shares
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.attention.schedule.tiling import SLICED, Tiling, ceil_div, fills_the_card, may_leave_whole
from autotune_kernels.attention.schedule.workers import NO_SLOT
from autotune_kernels.op import Config, Launch, Scratch
from autotune_kernels.runtime.targets import Target

_MOST_ROWS_ONE_BY_ONE = 1024
_DEALT_IN_TURN = 0.97
"""Of the programs in whole rounds of the multiprocessors. Where more follow, the rest may be placed unevenly."""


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
    slots, dependent_launch = tiling.slots, even.arguments["SPEC"].dependent_launch
    jobs, all_rows = problem.kv_heads * tiling.row_tiles, (problem.batch + slots) * problem.q_len * problem.heads
    may_merge = _may_merge(problem, config)
    shares = Shares(
        Scratch(all_rows * problem.v_head_dim, torch.float32),
        Scratch(all_rows, torch.float32),
        Scratch(2 * problem.batch, torch.int32),
        Scratch(problem.batch * jobs, torch.int64) if may_merge else None,
    )
    as_a_window = {"left_bounded": True, "right_bounded": True, "may_split": False, "dependent_launch": False}
    spec = dataclasses.replace(even.arguments["SPEC"], balanced=True, **as_a_window)
    left, right = problem.reach
    outputs = operands.outputs(problem, call, None)
    # A second kernel merges sooner than one program does, but costs time even where there is nothing to merge.
    merges = may_merge and tiling.stays_whole
    publishing_slot = NO_SLOT.value if merges else _publishing_slot(problem, config, tiling, jobs, target)
    extra_pieces = problem.batch % slots * (tiling.last_pieces - 1)
    grid = (jobs, max(tiling.launched_slots + extra_pieces, publishing_slot + 1))
    attending = {
        **even.arguments,
        "outputs": outputs,
        "shares": shares,
        "tradeoff": tiling.tradeoff if may_leave_whole(problem, config) else None,
        "slots": slots,
        "laps": ceil_div(problem.batch, tiling.launched_slots),
        "last_pieces": tiling.last_pieces,
        "publishing_slot": publishing_slot,
        # The first wave, if its programs are likely to start at a sequence's first key.
        "prefetching_slots": slots if tiling.stays_whole and left == UNBOUNDED else 0,
        "last_page": call.k.shape[0] - 1 if problem.page_size else 0,
        "window_left": problem.seqlen if left == UNBOUNDED else left,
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
    has_few_pieces = attending["slots"] <= FEW_PIECES.value * problem.batch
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
    return Launch(combine_pieces, grid, arguments, {**options, "num_warps": 1})


def _publishing_slot(problem: AttentionProblem, config: Config, tiling: Tiling, jobs: int, target: Target) -> int:
    """Publishing takes microseconds, so a 16-bit decode gives it a slot with no keys, if that crowds no other.

    Otherwise it is the last slot, which is the shortest.
    """
    busy = tiling.slots * jobs
    room = ceil_div(busy, target.multiprocessors) * target.multiprocessors
    busy_stay_even = busy + jobs <= room or busy <= _DEALT_IN_TURN * room
    return tiling.slots if may_leave_whole(problem, config) and busy_stay_even else tiling.slots - 1
