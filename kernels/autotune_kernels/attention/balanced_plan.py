"""Turns the launch of a decode, which splits all sequences alike, into one that shares out their keys evenly."""

import dataclasses
from typing import Any

import torch

from autotune_kernels.attention import operands
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.attention.tiling import Tiling, ceil_div, fills_the_card, may_leave_whole
from autotune_kernels.device.balancing import Shares
from autotune_kernels.device.combining_pieces import CHANNELS, FEW_PIECES, MANY_ROWS, combine_pieces
from autotune_kernels.op import Config, Launch, Scratch
from autotune_kernels.targets import Target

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
    piece_rows = problem.q_len * problem.heads
    all_rows = (problem.batch + slots) * piece_rows
    shares = Shares(
        Scratch(all_rows * problem.v_head_dim, torch.float32),
        Scratch(all_rows, torch.float32),
        Scratch(2 * problem.batch, torch.int32),
    )
    as_a_window = {"left_bounded": True, "right_bounded": True, "may_split": False, "dependent_launch": False}
    spec = dataclasses.replace(even.arguments["SPEC"], balanced=True, **as_a_window)
    left, right = problem.reach
    outputs = operands.outputs(problem, call, None)
    publishing_slot = _publishing_slot(problem, config, tiling, target)
    grid = (problem.kv_heads * tiling.row_tiles, max(tiling.launched_slots, publishing_slot + 1))
    attending = {
        **even.arguments,
        "outputs": outputs,
        "shares": shares,
        "tradeoff": tiling.tradeoff if may_leave_whole(problem, config) else None,
        "slots": slots,
        "laps": ceil_div(problem.batch, tiling.launched_slots),
        "publishing_slot": publishing_slot,
        # The first wave, if its programs are likely to start at a sequence's first key.
        "prefetching_slots": slots if tiling.stays_whole and left == UNBOUNDED else 0,
        "window_left": problem.seqlen if left == UNBOUNDED else left,
        "window_right": problem.q_len if right == UNBOUNDED else right,
        "batch_size": problem.batch,
        "SPEC": spec,
        "DEPENDENT_LAUNCH": dependent_launch,
    }
    is_large = problem.batch * piece_rows > _MOST_ROWS_ONE_BY_ONE and slots <= FEW_PIECES.value * problem.batch
    rows_each = MANY_ROWS.value if is_large else 1
    combining = {
        "shares": shares,
        "outputs": outputs,
        "cu_seqlens_q": call.cu_seqlens_q,
        "q_len": problem.q_len,
        "head_count": problem.heads,
        "rows_each": rows_each,
        "admits_early": int(fills_the_card(config)),
        "DIM": problem.v_head_dim,
        "DEPENDENT_LAUNCH": dependent_launch,
    }
    combining_grid = (problem.batch * ceil_div(piece_rows, rows_each), ceil_div(problem.v_head_dim, CHANNELS.value))
    return [
        Launch(kernel, grid, {name: attending[name] for name in kernel.arg_names}, even.options),
        Launch(combine_pieces, combining_grid, combining, {**options, "num_warps": 1}),
    ]


def _publishing_slot(problem: AttentionProblem, config: Config, tiling: Tiling, target: Target) -> int:
    """Publishing takes microseconds, so a slot with a whole sequence would end last. A single wave gets one with none.

    Otherwise it is the first wave's last slot, which is the shortest where sequences are divided.
    """
    jobs = problem.kv_heads * tiling.row_tiles
    busy = tiling.slots * jobs
    room = ceil_div(busy, target.multiprocessors) * target.multiprocessors
    busy_stay_even = busy + jobs <= room or busy <= _DEALT_IN_TURN * room
    has_own = may_leave_whole(problem, config) and tiling.launched_slots == tiling.slots and busy_stay_even
    return tiling.slots if has_own else tiling.slots - 1
