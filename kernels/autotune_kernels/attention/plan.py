"""The launches that solve an attention problem under a config."""

import functools
from typing import Any

from autotune_kernels.attention import operands
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.attention.tiling import (
    STAGING_TILE,
    Tiling,
    ceil_div,
    narrowest_tile,
    padded_width,
    split_widths,
    staged_tokens,
)
from autotune_kernels.device import results
from autotune_kernels.device.arguments import AttentionSpec, Cache, CacheSpec, Outputs
from autotune_kernels.device.numerics import INTERPRETED
from autotune_kernels.device.staging import stage_kv
from autotune_kernels.device.tiled import tiled_attention
from autotune_kernels.kv.formats import KV_FORMATS, UNQUANTIZED
from autotune_kernels.op import Config, Launch
from autotune_kernels.targets import Target

_L2_BYTES_PER_MULTIPROCESSOR = 96 * 1024
"""What K and V may fill. Cards from the RTX 3060 to the H100 have between 0.8 and 6 times as much."""


def plan_attention(problem: AttentionProblem, config: Config, call: AttentionCall, target: Target) -> list[Launch]:
    tiling = Tiling.of(problem, config, target, call.num_splits)
    spec = _attention_spec(problem, config, call, target)
    options = {"launch_pdl": True} if spec.dependent_launch else {}
    rows = problem.heads * (call.q.shape[0] if call.cu_seqlens_q is not None else problem.batch * problem.q_len)
    # A config that may split always gets the binary that can, so that one binary serves every length.
    partial_rows = rows * tiling.splits if tiling.splits > 1 else int(config["splits_per_sm"] > 0)
    outputs = operands.outputs(problem, call, partial_rows)

    k, v = operands.cache(call.k, problem.interleaved), operands.cache(call.v, problem.interleaved)
    sequences = {
        "lengths": operands.lengths(call),
        "q_len": problem.q_len,
        "seqlen": problem.seqlen,
        "appended": call.appended,
        "window_left": problem.reach[0],
        "table_stride": 0 if call.block_table is None else call.block_table.stride(0),
        "kv_heads": problem.kv_heads,
        "SPEC": spec,
    }
    staging: dict[str, Any] = {}
    k_quant, v_quant = problem.k_quant, problem.v_quant
    if spec.staged:
        staging = {**sequences, **_staging_arguments(problem, call, tiling), "k": k, "v": v}
        k, v = Cache(staging["k_scratch"], None, None), Cache(staging["v_scratch"], None, None)
        k_quant = v_quant = UNQUANTIZED
    attention = {
        **sequences,
        "q": operands.token_rows(call.q, problem.interleaved),
        "k": k,
        "v": v,
        "outputs": outputs,
        "terms": operands.score_terms(call),
        "softmax_scale": float(call.softmax_scale),
        "window_right": problem.reach[1],
        "row_tiles": tiling.row_tiles,
        "heads_together": _heads_together(problem, tiling, target),
        "BLOCK_M": config["block_m"],
        "BLOCK_N": config["block_n"],
        "UNMASKED_LOOP": config["unmasked_loop"],
        "K": _cache_spec(k_quant, problem.head_dim, narrowest_tile(problem, k_quant), True),
        "V": _cache_spec(v_quant, problem.v_head_dim, narrowest_tile(problem, v_quant), False),
    }
    tuning = {**options, "num_warps": config["warps"], "num_stages": config["stages"]}

    launches = []
    for first_head in range(0, tiling.heads, tiling.heads_per_launch):
        heads = min(tiling.heads_per_launch, tiling.heads - first_head)
        if staging:
            launches.append(
                Launch(stage_kv, (heads * staging["tiles"],), {**staging, "first_head": first_head}, options)
            )
        arguments = {**attention, "first_head": first_head, "head_count": heads}
        launches.append(Launch(tiled_attention, (heads * tiling.row_tiles, tiling.splits), arguments, tuning))
    if tiling.splits > 1:
        batch_tokens = rows // problem.heads if call.cu_seqlens_q is not None else problem.q_len
        launches.append(_combine(problem, outputs, rows, batch_tokens, tiling.splits, options))
    return launches


def _attention_spec(problem: AttentionProblem, config: Config, call: AttentionCall, target: Target) -> AttentionSpec:
    left, right = problem.reach
    return AttentionSpec(
        group_size=problem.group_size,
        page_size=problem.page_size or 0,
        left_bounded=left != UNBOUNDED,
        right_bounded=right != UNBOUNDED,
        top_left=call.top_left,
        scale_first=problem.softcap or problem.bias != "none" or call.softmax_scale <= 0,
        staged=config["staged"],
        dependent_launch=target.capability >= 90 and not INTERPRETED,
    )


@functools.cache
def _cache_spec(kv_quant: str, dim: int, narrowest: int, may_split: bool) -> CacheSpec:
    width, tail_width = split_widths(dim, narrowest) if may_split else (padded_width(dim, narrowest), 0)
    return CacheSpec(kv_quant, dim, width, tail_width, KV_FORMATS[kv_quant].planes)


def _heads_together(problem: AttentionProblem, tiling: Tiling, target: Target) -> int:
    head_bytes = 2 * problem.keys_read * (problem.head_dim + problem.v_head_dim)
    return max(min(_L2_BYTES_PER_MULTIPROCESSOR * target.multiprocessors // head_bytes, tiling.heads_per_launch), 1)


def _staging_arguments(problem: AttentionProblem, call: AttentionCall, tiling: Tiling) -> dict[str, Any]:
    tokens = staged_tokens(problem)
    return {
        "k_scratch": operands.staging_scratch(tiling.heads_per_launch, tokens, problem.head_dim, call.q.dtype),
        "v_scratch": operands.staging_scratch(tiling.heads_per_launch, tokens, problem.v_head_dim, call.q.dtype),
        "tiles": tokens // STAGING_TILE,
        "BLOCK_N": STAGING_TILE,
        "K": _cache_spec(problem.k_quant, problem.head_dim, narrowest_tile(problem, problem.k_quant), False),
        "V": _cache_spec(problem.v_quant, problem.v_head_dim, narrowest_tile(problem, problem.v_quant), False),
    }


def _combine(
    problem: AttentionProblem, outputs: Outputs, rows: int, batch_tokens: int, splits: int, options: dict[str, bool]
) -> Launch:
    tile = results.FEW_SPLITS_TILE if splits <= results.FEW_SPLITS.value else results.MANY_SPLITS_TILE
    rows_each, _, channels_each = tile.value
    arguments = {
        "outputs": outputs,
        "row_count": rows,
        "batch_tokens": batch_tokens,
        "head_count": problem.heads,
        "splits": splits,
        "DIM": problem.v_head_dim,
        "DEPENDENT_LAUNCH": bool(options),
    }
    grid = (ceil_div(rows, rows_each), ceil_div(problem.v_head_dim, channels_each))
    return Launch(results.combine_splits, grid, arguments, options)
