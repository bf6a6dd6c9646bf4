"""The launches that solve an attention problem under a config."""

import dataclasses
from typing import Any

import torch

from autotune_kernels.attention import operands
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.common import combine_splits
from autotune_kernels.attention.common.arguments import AttentionSpec, Cache, Outputs
from autotune_kernels.attention.common.staging import stage_kv
from autotune_kernels.attention.overruns import overrun_attention
from autotune_kernels.attention.portable.kernel import portable_attention
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.attention.schedule import stream_k_plan
from autotune_kernels.attention.schedule.stream_k import stream_k_portable_attention
from autotune_kernels.attention.schedule.tiling import (
    HOPPER,
    HOPPER_TRANSPOSED,
    SLICED,
    STAGING_TILE,
    STREAMING,
    TILED,
    TRANSPOSED,
    Tiling,
    ceil_div,
    held_channels,
    math_warpgroups,
    query_stages,
    register_limit,
    room_for_tiles,
    staged_tokens,
)
from autotune_kernels.attention.specs import (
    attention_spec,
    cache_specs,
    gluon_kernel,
    is_dependent,
    require_async_copies,
)
from autotune_kernels.attention.step.plan import plan_step
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.op import Config, Launch, Scratch
from autotune_kernels.runtime.targets import Target

_L2_BYTES_PER_SM = 64 * 1024
"""What K and V may fill. An RTX 3060 has 82 KiB, and an H100 388."""
_LAPS_TO_BALANCE = 6
"""Where work tiles differ widely, persistent programs end together only if each takes this many from a sorted run."""
_GLUON_KERNELS = {
    HOPPER: ("sm90.prefill", "sm90_attention"),
    HOPPER_TRANSPOSED: ("sm90.swap_ab.kernel", "sm90_swap_ab_attention"),
    TRANSPOSED: ("decode.swap_ab", "swap_ab_attention"),
    SLICED: ("decode.warp_split", "warp_split_attention"),
}
_STREAM_K_KERNEL = ("decode.stream_k", "stream_k_decode_attention")


def plan_attention(problem: AttentionProblem, config: Config, call: AttentionCall, target: Target) -> list[Launch]:
    if problem.is_step:
        launches = plan_step(problem, config, call, target)
    else:
        launches = [*_launches(problem, config, call, target), *_overruns(problem, config, call, target)]
    # Triton 3.9 warns where this is left to its default, which is to change.
    return [dataclasses.replace(each, options={**each.options, "enable_fp_fusion": True}) for each in launches]


def _launches(problem: AttentionProblem, config: Config, call: AttentionCall, target: Target) -> list[Launch]:
    tiling = Tiling.of(problem, config, target, call.num_splits)
    spec = _attention_spec(problem, config, call, tiling, target)
    options = {"launch_pdl": True} if spec.dependent_launch else {}
    rows = problem.heads * (call.q.shape[0] if call.cu_seqlens_q is not None else problem.batch * problem.q_len)
    partial_rows = rows * tiling.splits if tiling.splits > 1 else 0
    outputs = operands.outputs(problem, call, partial_rows if spec.may_split else None)

    k, v = operands.cache(call.k, problem.interleaved), operands.cache(call.v, problem.interleaved)
    common = {**_sizes(problem, config, call), "SPEC": spec}
    staging: dict[str, Any] = {}
    if spec.staged:
        staging = {**common, **_staging_arguments(problem, call, tiling), "k": k, "v": v}
        k, v = Cache(staging["k_scratch"], None, None), Cache(staging["v_scratch"], None, None)
    heads_each = problem.group_size // tiling.packed_heads
    arguments = {
        **common,
        "q": operands.token_rows(call.q, problem.interleaved),
        "outputs": outputs,
        "terms": operands.score_terms(call),
        "softmax_scale": float(call.softmax_scale),
        "window_right": problem.reach[1],
        "row_tiles": tiling.row_tiles,
        "BLOCK_M": config["block_m"],
        "BLOCK_N": config["block_n"],
    }
    claimed = Scratch(tiling.splits, torch.int32) if spec.claims_jobs else None
    if config["variant"] == HOPPER:
        attend = _hopper(problem, config, {**arguments, "k": k.rows, "v": v.rows, "claimed": claimed})
    else:
        launch_of = _tiled if config["variant"] == TILED else _transposed
        attend = launch_of(problem, config, {**arguments, "k": k, "v": v})

    launches = []
    for first in range(0, tiling.kv_heads, tiling.kv_heads_per_launch):
        kv_heads = min(tiling.kv_heads_per_launch, tiling.kv_heads - first)
        if staging:
            launches.append(Launch(stage_kv, (kv_heads * staging["tiles"],), {**staging, "first_head": first}, options))
        if claimed:
            launches.append(_reset_claims(claimed, options))
        programs = kv_heads * tiling.work_per_kv_head
        if config.get("persistent"):
            programs = min(programs, max(target.multiprocessors // tiling.splits, 1))
        sections = _sections(problem, config, tiling, target, kv_heads)
        share = {
            "first_head": first * heads_each,
            "sections": sections,
            "section_heads": kv_heads // sections * heads_each,
        }
        share |= attend.arguments
        launches.append(Launch(attend.kernel, (programs, tiling.splits), share, {**attend.options, **options}))
    if tiling.workers:
        kernel = stream_k_portable_attention if config["variant"] == TILED else gluon_kernel(*_STREAM_K_KERNEL)
        return stream_k_plan.launches(problem, config, call, tiling, launches[0], kernel, options, target)
    if tiling.splits > 1:
        batch_tokens = rows // problem.heads if call.cu_seqlens_q is not None else problem.q_len
        launches.append(_combine(problem, outputs, rows, batch_tokens, tiling.splits, options))
    return launches


def _sizes(problem: AttentionProblem, config: Config, call: AttentionCall) -> dict[str, Any]:
    capacity = call.capacity or problem.seqlen
    return {
        "lengths": operands.lengths(call),
        "q_len": problem.q_len,
        # Only staging is sized by the bound on the keys. Without it, the kernels take all that there is room for.
        "seqlen": min(problem.seqlen, capacity) if config["staged"] else capacity,
        "appended": call.appended,
        "window_left": problem.reach[0],
        "table_stride": 0 if call.block_table is None else call.block_table.stride(0),
        "kv_heads": problem.kv_heads,
    }


def _overruns(problem: AttentionProblem, config: Config, call: AttentionCall, target: Target) -> list[Launch]:
    """None where the tensors' shapes show that no sequence can be longer than the other launches take."""
    sizes, capacity = _sizes(problem, config, call), call.capacity or problem.seqlen
    if sizes["seqlen"] == capacity and (call.cu_seqlens_q is None or call.q.shape[0] <= problem.q_len):
        return []
    arguments = {
        **sizes,
        **cache_specs(problem, True),
        "q": operands.token_rows(call.q, problem.interleaved),
        "k": operands.cache(call.k, problem.interleaved),
        "v": operands.cache(call.v, problem.interleaved),
        "outputs": operands.outputs(problem, call, None),
        "terms": operands.score_terms(call),
        "softmax_scale": float(call.softmax_scale),
        "capacity": capacity,
        "window_right": problem.reach[1],
        "batch_size": problem.batch,
        "BLOCK_M": 16,
        "BLOCK_N": 32,
        "SPEC": dataclasses.replace(attention_spec(problem, call), page_run=1),
        "DEPENDENT_LAUNCH": is_dependent(target),
    }
    options = {"num_stages": 1, **({"launch_pdl": True} if is_dependent(target) else {})}
    return [Launch(overrun_attention, (target.multiprocessors,), arguments, options)]


def _tiled(problem: AttentionProblem, config: Config, arguments: dict[str, Any]) -> Launch:
    constants = {"UNMASKED_LOOP": config["unmasked_loop"], **cache_specs(problem, True, staged=config["staged"])}
    options = {"num_warps": config["warps"], "num_stages": config["stages"], "maxnreg": register_limit(problem, config)}
    return Launch(portable_attention, (), {**arguments, **constants}, options)


def _warpgroup_options(problem: AttentionProblem, config: Config) -> dict[str, int]:
    """Every warpgroup, the loader's too, starts with an equal share of the registers."""
    return {"num_warps": 4, "maxnreg": 512 // (math_warpgroups(problem, config) + 1) // 8 * 8}


def _hopper(problem: AttentionProblem, config: Config, arguments: dict[str, Any]) -> Launch:
    kernel = gluon_kernel(*_GLUON_KERNELS[HOPPER])
    for name in "qkv":
        if not operands.suits_tma(arguments[name]):
            raise UnsupportedError(f"the hopper variant needs {name} in contiguous rows that are aligned to 16 bytes")
        if not operands.fits_one_descriptor(arguments[name]):
            raise UnsupportedError(f"the hopper variant needs {name} to lie within 32 GiB")
    constants = {
        "STAGES": config["stages"],
        "Q_STAGES": query_stages(problem),
        "Q_HELD": held_channels(
            problem, config["block_n"], room_for_tiles(config["block_m"]) if config["hold_queries"] else 0
        ),
        **cache_specs(problem, False, staged=True),
    }
    return Launch(kernel, (), {**arguments, **constants}, _warpgroup_options(problem, config))


def _transposed(problem: AttentionProblem, config: Config, arguments: dict[str, Any]) -> Launch:
    variant = config["variant"]
    kernel = gluon_kernel(*_GLUON_KERNELS[variant])
    require_async_copies(variant, arguments["k"], arguments["v"])
    if problem.page_size and arguments["lengths"].cache_leftpad is not None and problem.reach[0] == UNBOUNDED:
        # Tiles start where a run of a page does, so the padding before the first key has to be masked.
        spec = dataclasses.replace(arguments["SPEC"], left_bounded=True)
        arguments = {**arguments, "SPEC": spec, "window_left": arguments["seqlen"]}
    constants = cache_specs(problem, False)
    if variant in STREAMING:
        options = {"num_warps": config["warps"], "maxnreg": register_limit(problem, config)}
        return Launch(kernel, (), {**arguments, **constants, "STAGES": config["stages"]}, options)
    # TMA needs rows of 16 bytes, as the scales of 256 channels are.
    parts = [part for name in "kv" for part in operands.strided_parts(arguments[name])]
    by_tma = (
        not problem.page_size and problem.head_dim == problem.v_head_dim == 256 and all(map(operands.suits_tma, parts))
    )
    return Launch(kernel, (), {**arguments, **constants, "BY_TMA": by_tma}, _warpgroup_options(problem, config))


def _reset_claims(claimed: Scratch, options: dict[str, bool]) -> Launch:
    from autotune_kernels.attention.schedule.persistent import reset_claims

    arguments = {"claimed": claimed, "DEPENDENT_LAUNCH": bool(options)}
    return Launch(reset_claims, (claimed.numel,), arguments, {**options, "num_warps": 1})


def _attention_spec(
    problem: AttentionProblem, config: Config, call: AttentionCall, tiling: Tiling, target: Target
) -> AttentionSpec:
    return attention_spec(
        problem,
        call,
        packed_heads=tiling.packed_heads,
        staged=config["staged"],
        integer_values=config.get("integer_values", False),
        # Not `splits > 1`: a config keeps one binary at every length.
        may_split=config["splits_per_sm"] > 0 or call.num_splits > 1,
        claims_jobs=config.get("claims_jobs", False),
        dependent_launch=is_dependent(target),
    )


def _sections(problem: AttentionProblem, config: Config, tiling: Tiling, target: Target, kv_heads: int) -> int:
    """Into how many equal sections a launch divides its KV heads."""
    if config.get("claims_jobs") and problem.q_len <= config["block_m"]:
        return kv_heads  # each claim looks at all the lengths in its section
    if tiling.row_tiles == 1:
        return 1  # nothing is read twice, so the order is free
    head_bytes = 2 * problem.keys_read * (problem.head_dim + problem.v_head_dim)
    least_heads = max(_L2_BYTES_PER_SM * target.multiprocessors // head_bytes, 1)
    if config.get("persistent") and problem.causal and problem.keys_read < 2 * problem.q_len:
        least_heads = max(least_heads, ceil_div(_LAPS_TO_BALANCE * target.multiprocessors, tiling.work_per_kv_head))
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


def _combine(
    problem: AttentionProblem, outputs: Outputs, rows: int, batch_tokens: int, splits: int, options: dict[str, bool]
) -> Launch:
    rows_each, channels_each = combine_splits.program_shape(splits)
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
    return Launch(combine_splits.combine_splits, grid, arguments, {**options, **combine_splits.OPTIONS})
