import dataclasses
from typing import Any

import torch

from autotune_kernels.attention import operands
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.common.arguments import Lengths, Strided
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.mainloop import launch_of
from autotune_kernels.attention.sparse.listing import list_keys
from autotune_kernels.attention.specs import attention_spec
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.op import Launch, Scratch
from autotune_kernels.runtime.targets import Target

_USUAL_SLOT_BITS = 20


def plan_listing(
    problem: AttentionProblem, call: AttentionCall, arguments: dict[str, Any], target: Target
) -> tuple[Launch, dict[str, Any]]:
    """The launch, and the arguments of the `gathered` problem that is left."""
    assert call.indices is not None
    gathered, slot_bits = problem.gathered, _slot_bits(problem, call)
    entries, counts = Scratch(gathered.batch * gathered.seqlen, torch.int32), Scratch(gathered.batch, torch.int32)
    batch_stride, token_stride, _ = call.indices.stride()
    own = {
        "indices": operands.strided(call.indices, (batch_stride, token_stride, 0, 1), call.indices.itemsize),
        "entries": entries,
        "counts": counts,
        "top_k": gathered.seqlen,
        "page_count": call.k.shape[0],
        "SLOT_BITS": slot_bits,
    }
    outputs = arguments["outputs"]
    lse = outputs.lse and _by_query(outputs.lse, problem)
    left = {
        "q": _by_query(arguments["q"], problem),
        "outputs": outputs._replace(out=_by_query(outputs.out, problem), lse=lse),
        "lengths": Lengths(None, None, counts, None, None, entries),
        "q_len": 1,
        "capacity": gathered.seqlen,
        "appended": 0,
        "window_left": gathered.reach[0],
        "window_right": gathered.reach[1],
        "table_stride": gathered.seqlen,
        "batch_size": gathered.batch,
        "SPEC": dataclasses.replace(attention_spec(gathered, call, target), slot_bits=slot_bits),
    }
    return launch_of(list_keys, (gathered.batch,), arguments | own, num_warps=8), arguments | left


def _slot_bits(problem: AttentionProblem, call: AttentionCall) -> int:
    """They are compiled in, and a problem does not say how large a cache without pages is."""
    rows, bits = call.k.shape[0], (call.k.shape[1] - 1).bit_length()
    is_usual = not problem.page_size and bits <= _USUAL_SLOT_BITS and rows << _USUAL_SLOT_BITS <= 2**31
    return _USUAL_SLOT_BITS if is_usual else bits


def _by_query(rows: Strided, problem: AttentionProblem) -> Strided:
    """With each query as a sequence of its own."""
    if problem.q_len == 1:
        return rows
    if problem.batch > 1 and rows.batch_stride != problem.q_len * rows.token_stride:
        raise UnsupportedError("with indices, the queries of the whole batch must be evenly spaced")
    return rows._replace(batch_stride=rows.token_stride, token_stride=0)
