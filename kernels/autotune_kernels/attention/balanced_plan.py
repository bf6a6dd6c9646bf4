"""Turns the launch of a decode, which splits all sequences alike, into one that splits them by their lengths."""

import dataclasses
from typing import Any

import torch

from autotune_kernels.attention import operands
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.attention.tiling import ceil_div, fills_the_card, may_balance
from autotune_kernels.device.balancing import TEAM, Shares
from autotune_kernels.device.combining_pieces import CHANNELS, combine_pieces
from autotune_kernels.op import Config, Launch, Scratch
from autotune_kernels.targets import Target


def applies(problem: AttentionProblem, config: Config, call: AttentionCall) -> bool:
    has_lengths = any(lengths is not None for lengths in (call.seqused_k, call.cu_seqlens_k, call.cache_leftpad))
    return has_lengths and not call.num_splits and may_balance(problem, config)


def launches(
    problem: AttentionProblem,
    config: Config,
    call: AttentionCall,
    target: Target,
    even: Launch,
    kernel: Any,
    options: dict[str, bool],
) -> list[Launch]:
    """`kernel` is the balanced form of `even`'s."""
    splits, dependent_launch = even.grid[1], even.arguments["SPEC"].dependent_launch
    teams = ceil_div(problem.batch, TEAM.value)
    team_size = ceil_div(problem.batch, teams)
    rows = problem.batch * problem.q_len * problem.heads
    shares = Shares(
        Scratch((splits + 1) * rows * problem.v_head_dim, torch.float32),
        Scratch((splits + 1) * rows, torch.float32),
        Scratch(2 * problem.batch, torch.int32),
    )
    spec = dataclasses.replace(
        even.arguments["SPEC"], left_bounded=True, right_bounded=True, may_split=False, dependent_launch=False
    )
    left, right = problem.reach
    attending = {
        **{name: value for name, value in even.arguments.items() if name in kernel.arg_names},
        "outputs": shares,
        "window_left": problem.seqlen if left == UNBOUNDED else left,
        "window_right": problem.q_len if right == UNBOUNDED else right,
        "batch_size": problem.batch,
        "team_size": team_size,
        "splits": splits,
        "SPEC": spec,
        "DEPENDENT_LAUNCH": dependent_launch,
    }
    combining = {
        "shares": shares,
        "outputs": operands.outputs(problem, call, None),
        "cu_seqlens_q": call.cu_seqlens_q,
        "q_len": problem.q_len,
        "head_count": problem.heads,
        "admits_early": int(fills_the_card(problem, config, target)),
        "DIM": problem.v_head_dim,
        "DEPENDENT_LAUNCH": dependent_launch,
    }
    grid = (problem.kv_heads * even.arguments["row_tiles"], teams, team_size * (splits + 1))
    combining_grid = (rows, ceil_div(problem.v_head_dim, CHANNELS.value))
    return [
        Launch(kernel, grid, attending, even.options),
        Launch(combine_pieces, combining_grid, combining, {**options, "num_warps": 1}),
    ]
