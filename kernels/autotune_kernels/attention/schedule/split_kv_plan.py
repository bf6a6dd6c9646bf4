"""The launches of the split-KV schedule, with the staging of K and V before them and the combining after."""

import dataclasses
from typing import Any

from autotune_kernels.arithmetic import ceil_div
from autotune_kernels.attention import operands
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.common import combine
from autotune_kernels.attention.common.arguments import Cache
from autotune_kernels.attention.common.staging import stage_kv
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule import split_kv
from autotune_kernels.attention.schedule.mainloop import launch_of
from autotune_kernels.attention.schedule.tiling import STAGING_TILE, Tiling, staged_tokens
from autotune_kernels.attention.specs import cache_specs
from autotune_kernels.attention.variant import Variant
from autotune_kernels.op import Config, Launch
from autotune_kernels.runtime.targets import Target

_L2_BYTES_PER_SM = 64 * 1024
"""What K and V may fill. An RTX 3060 has 82 KiB, and an H100 388."""
_TILES_TO_END_TOGETHER = 6
"""Where work tiles differ widely, persistent programs end together only if each takes this many from a sorted run."""


def plan_split_kv(
    problem: AttentionProblem,
    variant: Variant,
    config: Config,
    call: AttentionCall,
    arguments: dict[str, Any],
    tiling: Tiling,
    target: Target,
) -> list[Launch]:
    # Not `splits > 1`: a config keeps one binary at every length.
    may_split, staged = config["splits_per_sm"] > 0 or call.num_splits > 1, config.get("staged", False)
    spec = dataclasses.replace(arguments["SPEC"], packed_heads=tiling.packed_heads, staged=staged, may_split=may_split)
    tokens = call.q.shape[0] if call.cu_seqlens_q is not None else problem.q_len
    rows = problem.heads * tokens * (1 if call.cu_seqlens_q is not None else problem.batch)
    partial_rows = rows * tiling.splits if tiling.splits > 1 else 0
    arguments = {
        **arguments,
        "row_tiles": tiling.row_tiles,
        "BLOCK_M": config["block_m"],
        "BLOCK_N": config["block_n"],
        "SPEC": dataclasses.replace(spec, page_run=1) if staged else spec,
    }
    if may_split:
        arguments["outputs"] = operands.with_partials(arguments["outputs"], partial_rows, problem.v_head_dim)
    staging = {**arguments, **_staging_arguments(problem, call, tiling)} if staged else {}
    if staged:
        arguments |= {name: Cache(staging[f"{name}_scratch"], None, None) for name in "kv"}

    launches, heads_each = [], problem.group_size // tiling.packed_heads
    for first in range(0, tiling.kv_heads, tiling.kv_heads_per_launch):
        kv_heads = min(tiling.kv_heads_per_launch, tiling.kv_heads - first)
        if staged:
            launches.append(launch_of(stage_kv, (kv_heads * staging["tiles"],), {**staging, "first_head": first}))
        sections = _sections(problem, config, tiling, target, kv_heads)
        own = {
            "first_head": first * heads_each,
            "sections": sections,
            "section_heads": kv_heads // sections * heads_each,
        }
        grid = (kv_heads * tiling.work_per_kv_head, tiling.splits)
        launches += variant.launches(
            problem, config, Launch(split_kv.split_kv_attention, grid, arguments | own), target
        )
    if tiling.splits > 1:
        launches.append(_combine(problem, arguments, rows, tokens, tiling.splits))
    return launches


def _sections(problem: AttentionProblem, config: Config, tiling: Tiling, target: Target, kv_heads: int) -> int:
    """Into how many equal sections a launch divides its KV heads."""
    if config.get("claims_tiles") and problem.q_len <= config["block_m"]:
        return kv_heads  # each claim looks at all the lengths in its section
    if tiling.row_tiles == 1:
        return 1  # nothing is read twice, so the order is free
    head_bytes = 2 * problem.keys_read * (problem.head_dim + problem.v_head_dim)
    least_heads = max(_L2_BYTES_PER_SM * target.multiprocessors // head_bytes, 1)
    if config.get("persistent") and problem.causal and problem.keys_read < 2 * problem.q_len:
        least_heads = max(
            least_heads, ceil_div(_TILES_TO_END_TOGETHER * target.multiprocessors, tiling.work_per_kv_head)
        )
    return next(count for count in range(max(kv_heads // least_heads, 1), 0, -1) if kv_heads % count == 0)


def _staging_arguments(problem: AttentionProblem, call: AttentionCall, tiling: Tiling) -> dict[str, Any]:
    tokens = staged_tokens(problem)
    return {
        "k_scratch": operands.staging_scratch(tiling.kv_heads_per_launch, tokens, problem.head_dim, call.q.dtype),
        "v_scratch": operands.staging_scratch(tiling.kv_heads_per_launch, tokens, problem.v_head_dim, call.q.dtype),
        "tiles": tokens // STAGING_TILE,
        "BLOCK_N": STAGING_TILE,
        **cache_specs(problem, True, allows_tail=False),
    }


def _combine(problem: AttentionProblem, arguments: dict[str, Any], rows: int, batch_tokens: int, splits: int) -> Launch:
    """With a program for each tile."""
    if splits <= combine.FEW_PIECES.value:
        tile_rows, channels = combine.FEW_PIECES_ROWS.value, split_kv.ROWS_CHANNELS.value
    else:
        tile_rows, channels = (
            1,
            split_kv.ROW_CHANNELS.value // ceil_div(splits * split_kv.ROW_CHANNELS.value, combine.ROUND_VALUES.value),
        )
    own = {"row_count": rows, "batch_tokens": batch_tokens, "head_count": problem.heads, "splits": splits}
    own |= {"DIM": problem.v_head_dim, "DEPENDENT_LAUNCH": arguments["SPEC"].dependent_launch}
    grid = (ceil_div(rows, tile_rows) * ceil_div(problem.v_head_dim, channels),)
    # With no limit, ptxas saves registers by starting some loads only when others have ended.
    return launch_of(split_kv.combine_splits, grid, {**arguments, **own}, num_warps=2, maxnreg=128)
