"""FlashAttention-3: its own package, or the library that vLLM builds."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from autotune.bench.runner import Binder, Runner
from autotune.ops.attention.libraries import LIBRARIES
from autotune.ops.attention.padding import is_ragged
from autotune.ops.attention.public import bounds
from autotune.ops.attention.refusals import plain_tensors, refuse
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.kv_cache.quantized import QuantizedKV

_LIBRARY = LIBRARIES["fa3"]
_AUTOMATIC_SPLITS = 0


def forms() -> list[Binder]:
    """The ways to call it. Which is fastest depends on the problem."""
    if _LIBRARY.is_loaded:
        prepared = functools.partial(_from_library, prepared=True)
        return [_from_library, prepared, functools.partial(prepared, splits=False)]
    return [_from_package]


def _mask(problem: AttentionProblem) -> tuple[bool, tuple[int, int]]:
    return problem.causal and (problem.q_len > 1 or problem.is_step), problem.window or (UNBOUNDED, UNBOUNDED)


def _tensors(problem: AttentionProblem, call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
    """It reads a cache's last tile whole, so the NaN in our inputs' unused slots would reach its output."""
    if problem.is_step:
        k, v = (_pool(cache) for cache in (call.k, call.v))
        return call.q.to(k.dtype), k, v
    q, k, v = plain_tensors(call)
    return (q, k.nan_to_num(), v.nan_to_num()) if is_ragged(problem) and call.seqused_k is not None else (q, k, v)


def _pool(cache: Tensor | QuantizedKV) -> Tensor:
    """An fp8 pool's scale is 1 in our inputs."""
    if isinstance(cache, Tensor):
        return cache.nan_to_num()
    return cache.dequantize(torch.float16).nan_to_num_().to(torch.float8_e4m3fn).contiguous()


def _from_package(problem: AttentionProblem, call: AttentionCall) -> Runner:
    try:
        package = importlib.import_module("flash_attn_interface")
    except ImportError:
        raise UnsupportedError("flash_attn_interface is not installed, and --fa3-library names no library") from None
    refuse(problem, "sinks", "alibi", "mask", "top_k")
    if problem.is_step or problem.latent:
        raise UnsupportedError("steps and latent caches are timed on vLLM's build: name it with --fa3-library")
    causal, window = _mask(problem)
    shared = {"softmax_scale": call.softmax_scale, "causal": causal, "window_size": window, "softcap": call.softcap}
    q, k, v = _tensors(problem, call)
    if call.cu_seqlens_q is not None and is_ragged(problem):
        lengths = (call.cu_seqlens_q, call.cu_seqlens_k, problem.q_len, problem.seqlen)
        run = functools.partial(package.flash_attn_varlen_func, q, k, v, *lengths, **shared)
    elif is_ragged(problem):
        run = functools.partial(package.flash_attn_with_kvcache, q, k, v, cache_seqlens=call.seqused_k, **shared)
    else:
        q, k, v = (part.view(problem.batch, -1, *part.shape[-2:]) for part in (q, k, v))
        run = functools.partial(package.flash_attn_func, q, k, v, **shared)
    return Runner(lambda: _output_of(run(num_splits=_AUTOMATIC_SPLITS)), lambda out: out.reshape(call.out.shape))


def _output_of(result: Any) -> Tensor:
    """Some versions return the log-sum-exp too."""
    return result if isinstance(result, Tensor) else result[0]


def _from_library(
    problem: AttentionProblem, call: AttentionCall, *, prepared: bool = False, splits: bool = True
) -> Runner:
    """This build takes packed queries only.

    `prepared` spares it work in each call, as vLLM does: a cache's schedule is made ahead, and a prompt is not split.
    """
    refuse(problem, "alibi", "mask", "top_k")
    if not splits and not problem.is_step:
        raise UnsupportedError("only a step is timed without splits")
    q, k, v = _tensors(problem, call)
    cu_seqlens_q, cu_seqlens_k, seqused_k = call.cu_seqlens_q, call.cu_seqlens_k, call.seqused_k
    if cu_seqlens_q is None:
        steps = torch.arange(problem.batch + 1, dtype=torch.int32, device=q.device)
        q, cu_seqlens_q = q.flatten(0, 1), steps * problem.q_len
        if seqused_k is None:
            k, v, cu_seqlens_k = k.flatten(0, 1), v.flatten(0, 1), steps * problem.seqlen
    q_v = None
    if problem.latent:  # it multiplies V's columns apart from the others
        q_v, q, k, v = q[..., : v.shape[-1]], q[..., v.shape[-1] :], k[..., v.shape[-1] :], k[..., : v.shape[-1]]
    causal, (left, right) = _mask(problem)
    max_seqlen_q, max_seqlen_k = bounds(problem, call)
    shared = {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "max_seqlen_q": max_seqlen_q,
        "max_seqlen_k": max_seqlen_k,
        "is_causal": causal,
        "window_size_left": left,
        "window_size_right": right,
        "seqused_k": seqused_k,
        "num_splits": _AUTOMATIC_SPLITS if splits and not (prepared and seqused_k is None) else 1,
        "sm_margin": 0,
    }
    schedule = None
    if prepared and seqused_k is not None:
        schedule = _LIBRARY.bind(
            "get_scheduler_metadata",
            **shared,
            batch_size=len(seqused_k),
            page_size=problem.page_size,
            num_heads=problem.heads,
            num_heads_k=problem.kv_heads,
            headdim=q.shape[-1],
            headdim_v=problem.v_head_dim,
            qkv_dtype=q.dtype,
            max_seqlen_k_new=0,
            has_softcap=problem.softcap,
        )()
    scales = torch.ones(len(cu_seqlens_q) - 1, problem.kv_heads, device=q.device) if q.dtype != call.q.dtype else None
    run = _LIBRARY.bind(
        "fwd",
        **shared,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale"), scales),
        page_table=None if call.block_table is None else call.block_table.clamp(min=0),
        q=q,
        q_v=q_v,
        k=k,
        v=v,
        scheduler_metadata=schedule,
        softmax_scale=call.softmax_scale,
        softcap=call.softcap,
        is_rotary_interleaved=True,
        s_aux=call.sinks,
        cp_world_size=1,
        cp_rank=0,
    )
    coarseness = torch.finfo(q.dtype).eps / torch.finfo(call.q.dtype).eps
    return Runner(lambda: run()[0], lambda out: out.reshape(call.out.shape), coarseness)
