"""The launches that solve an attention problem under a config."""

import dataclasses
from typing import Any

from autotune_kernels.attention import operands
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.registry import FALLBACK, VARIANTS
from autotune_kernels.attention.schedule.overruns import overrun_attention
from autotune_kernels.attention.schedule.pieces_plan import plan_pieces
from autotune_kernels.attention.schedule.split_kv_plan import plan_split_kv
from autotune_kernels.attention.schedule.tiling import Tiling
from autotune_kernels.attention.sparse.plan import plan_listing
from autotune_kernels.attention.specs import attention_spec
from autotune_kernels.attention.step.mix import sizes_of
from autotune_kernels.attention.step.space import parts_of
from autotune_kernels.attention.variant import tile
from autotune_kernels.op import Config, Launch, Size
from autotune_kernels.runtime.targets import Target

_OVERRUNS = tile(16, 32, 4, 1, 0)


def plan_attention(problem: AttentionProblem, config: Config, call: AttentionCall, target: Target) -> list[Launch]:
    arguments = _arguments(problem, call, target)
    if problem.is_step:
        launches = plan_pieces(problem, *parts_of(config), arguments | _free_sizes(call, arguments), target)
    elif problem.top_k:
        listing, left = plan_listing(problem, call, arguments, target)
        launches = [listing, *_launches(problem.gathered, config, call, left, target)]
    else:
        launches = _launches(problem, config, call, arguments, target)
    # Triton 3.9 warns where fusion is left to its default, which is to change.
    options = {"enable_fp_fusion": True} | ({"launch_pdl": True} if arguments["SPEC"].dependent_launch else {})
    return [dataclasses.replace(each, options={**each.options, **options}) for each in launches]


def _arguments(problem: AttentionProblem, call: AttentionCall, target: Target) -> dict[str, Any]:
    """What any schedule may take."""
    return {
        "q": operands.token_rows(call.q, problem.interleaved),
        "k": operands.cache(call.k, problem.interleaved),
        "v": operands.cache(call.v, problem.interleaved),
        "outputs": operands.outputs(problem, call),
        "lengths": operands.lengths(call),
        "terms": operands.score_terms(call),
        "softmax_scale": float(call.softmax_scale),
        "q_len": problem.q_len,
        "capacity": call.capacity or problem.seqlen,
        "appended": call.appended,
        "window_left": problem.reach[0],
        "window_right": problem.reach[1],
        "table_stride": 0 if call.block_table is None else call.block_table.stride(0),
        "kv_heads": problem.kv_heads,
        "batch_size": problem.batch,
        "SPEC": attention_spec(problem, call, target),
    }


def _free_sizes(call: AttentionCall, arguments: dict[str, Any]) -> dict[str, Any]:
    """A step's plan is given these anew at each call."""
    table, outputs = call.block_table, arguments["outputs"]
    assert table is not None
    lse_stride = 0 if call.lse is None else call.lse.stride(0)
    sizes = sizes_of(table.shape[0], table.shape[1], call.k.shape[1], table.stride(0), lse_stride)
    batch, capacity, table_stride, head_stride = (Size(value, index) for index, value in enumerate(sizes))
    outputs = outputs._replace(lse=outputs.lse and outputs.lse._replace(head_stride=head_stride))
    return {"batch_size": batch, "capacity": capacity, "table_stride": table_stride, "outputs": outputs}


def _launches(
    problem: AttentionProblem, config: Config, call: AttentionCall, arguments: dict[str, Any], target: Target
) -> list[Launch]:
    variant, capacity = VARIANTS[config["variant"]], arguments["capacity"]
    tiling = Tiling.of(problem, config, target, variant.row_run, call.num_splits)
    if tiling.workers:
        return plan_pieces(problem, (variant, config), None, arguments, target, tiling.workers)
    # Only staging is sized by the bound on the keys. Without it, the kernels take all that there is room for.
    arguments = {**arguments, "seqlen": min(problem.seqlen, capacity) if config.get("staged") else capacity}
    launches = plan_split_kv(problem, variant, config, call, arguments, tiling, target)
    if arguments["seqlen"] < capacity or (call.cu_seqlens_q is not None and call.q.shape[0] > problem.q_len):
        arguments |= {"BLOCK_M": _OVERRUNS["block_m"], "BLOCK_N": _OVERRUNS["block_n"]}
        draft = Launch(overrun_attention, (target.multiprocessors,), arguments)
        launches += FALLBACK.launches(problem, _OVERRUNS, draft, target)
    return launches
