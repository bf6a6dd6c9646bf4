"""FlashMLA, from the library that vLLM builds: dense decode, and sparse attention in 8 and in 16 bits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from autotune.bench.runner import Runner
from autotune.ops.attention.libraries import LIBRARIES
from autotune.ops.attention.refusals import refuse
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.reference import key_bounds
from autotune_kernels.errors import UnsupportedError

PAGE_SIZE = 64

_LIBRARY = LIBRARIES["flashmla"]
_HEAD_DIM, _V_HEAD_DIM = 576, 512
_SCALES = 4
"""Of a row in fp8: its codes come first, then these in fp32, and then its rotary part in bf16."""


def flashmla(problem: AttentionProblem, call: AttentionCall) -> Runner:
    if not problem.latent or (problem.head_dim, problem.v_head_dim, problem.kv_heads) != (_HEAD_DIM, _V_HEAD_DIM, 1):
        raise UnsupportedError(f"it takes only a latent cache, with one KV head of {_HEAD_DIM}/{_V_HEAD_DIM}")
    refuse(problem, "softcap", "sinks", "alibi", "mask", "window")
    if not _LIBRARY.is_loaded:
        raise UnsupportedError("--flashmla-library names no library")
    if not problem.top_k:
        return _dense(problem, call)
    # Some sizes would make it end the process.
    heads, multiple = ((64, 128), 64) if problem.is_quantized else ((8, 16, 32, 64, 128), 128)
    if problem.dtype != "bf16" or problem.heads not in heads or problem.top_k % multiple:
        raise UnsupportedError(
            f"its sparse kernel takes bf16 queries, {' or '.join(map(str, heads))} heads, "
            f"and a top_k that is a multiple of {multiple}"
        )
    return _sparse_in_fp8(problem, call) if problem.is_quantized else _sparse_in_bf16(problem, call)


def _dense(problem: AttentionProblem, call: AttentionCall) -> Runner:
    if call.seqused_k is None or (problem.is_step and len({queries for queries, _ in problem.sequences}) > 1):
        raise UnsupportedError("it takes only a cache, and the same number of queries for each sequence")
    pool, table, batch = _pages(call), call.block_table, len(call.seqused_k)
    if table is None:
        table = torch.arange(len(pool), dtype=torch.int32, device=pool.device).view(batch, -1)
    q = call.q.view(batch, -1, problem.heads, _HEAD_DIM)
    given = {"q": q, "kcache": pool, "seqlens_k": call.seqused_k, "block_table": table.clamp(min=0)}
    settings = {"head_size_v": _V_HEAD_DIM, "softmax_scale": call.softmax_scale}
    return _scheduled("dense_decode_fwd", call, **given, **settings, is_causal=problem.causal and q.shape[1] > 1)


def _sparse_in_fp8(problem: AttentionProblem, call: AttentionCall) -> Runner:
    """Our fp8 inputs have a scale of 1, so its rows hold the same values."""
    pool = _pages(call)
    scales = torch.ones(*pool.shape[:3], _SCALES, device=pool.device)
    parts = (pool[..., :_V_HEAD_DIM].to(torch.float8_e4m3fn), scales, pool[..., _V_HEAD_DIM:])
    rows = torch.cat([part.view(torch.uint8) for part in parts], -1)
    given = {"q": call.q, "kv": rows, "indices": _pool_slots(problem, call, pool)}
    return _scheduled("sparse_decode_fwd", call, **given, d_v=_V_HEAD_DIM, sm_scale=call.softmax_scale)


def _sparse_in_bf16(problem: AttentionProblem, call: AttentionCall) -> Runner:
    """Its kernel for prompts, which vLLM also decodes a 16-bit cache with."""
    pool = _pages(call)
    indices = _pool_slots(problem, call, pool).flatten(0, 1)[:, None]
    given = {"q": call.q.flatten(0, 1), "kv": pool.flatten(0, 1), "indices": indices}
    run = _LIBRARY.bind("sparse_prefill_fwd", **given, d_v=_V_HEAD_DIM, sm_scale=call.softmax_scale)
    return Runner(lambda: run()[0], lambda out: out.reshape(call.out.shape))


def _scheduled(name: str, call: AttentionCall, **given: object) -> Runner:
    """A first call makes the schedule, which an engine shares among a step's layers."""
    _, _, schedule, splits = _LIBRARY.bind(name, **given)()
    run = _LIBRARY.bind(name, **given, tile_scheduler_metadata=schedule, num_splits=splits)
    return Runner(lambda: run()[0], lambda out: out.reshape(call.out.shape))


def _pages(call: AttentionCall) -> Tensor:
    """In the queries' dtype, and with no NaN in unused slots. A contiguous cache is cut into pages."""
    cache = call.k.nan_to_num() if isinstance(call.k, Tensor) else call.k.dequantize(call.q.dtype).nan_to_num_()
    if call.block_table is not None and cache.shape[1] != PAGE_SIZE:
        raise UnsupportedError(f"it takes only pages of {PAGE_SIZE}")
    if missing := -cache.shape[1] % PAGE_SIZE:
        cache = pad(cache, (0, 0, 0, 0, 0, missing))
    return cache.view(-1, PAGE_SIZE, 1, _HEAD_DIM)


def _pool_slots(problem: AttentionProblem, call: AttentionCall, pool: Tensor) -> Tensor:
    """Its indices count through the whole pool, and it applies no causal mask to them."""
    if call.block_table is not None:
        raise UnsupportedError("it takes no block table beside indices")
    assert call.indices is not None
    ends, device = key_bounds(problem, call)[1][:, None, None], pool.device
    if problem.causal:
        ends = ends - torch.arange(problem.q_len - 1, -1, -1, device=device)[:, None]
    firsts = torch.arange(problem.batch, device=device)[:, None, None] * (len(pool) // problem.batch * PAGE_SIZE)
    return torch.where((call.indices >= 0) & (call.indices < ends), firsts + call.indices, -1).int()
