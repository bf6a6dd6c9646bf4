"""Sequences that start and end within pages, with NaN in every slot that no query sees."""

import dataclasses

import torch

import autotune
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.kv_cache.quantized import map_rows
from autotune_kernels.runtime.launching import run_plan
from tests.kernels.oracle import assert_attention, int32, randn

STARTS, ENDS = [0, 5, 47, 901, 14], [1000, 1024, 432, 990, 78]


def assert_reads_only_keys_seen(problem, config, target):
    """Of a causal problem in pages, whose batch and seqlen this sets."""
    problem = problem.replace(batch=len(ENDS), seqlen=max(ENDS))
    call, window = ATTENTION.make_inputs(problem, "cuda", 0), problem.window
    ranges = zip(STARTS, ENDS, strict=True)
    first_seen = [max(start, end - problem.q_len - window[0] if window else 0) for start, end in ranges]
    slots = torch.arange(problem.seqlen, device="cuda")
    unseen = (slots < int32(first_seen, "cuda")[:, None]) | (slots >= int32(ENDS, "cuda")[:, None])
    rows = randn(2, *unseen.shape, problem.kv_heads, problem.head_dim, device="cuda", dtype=call.q.dtype)
    k, v = _poisoned(rows[0], unseen, problem.k_quant), _poisoned(rows[1], unseen, problem.v_quant)

    pages = torch.randperm(unseen.numel() // problem.page_size, device="cuda")
    k_pool, v_pool = _in_pages(k, pages), _in_pages(v, pages)
    where = {"seqused_k": int32(ENDS, "cuda"), "cache_leftpad": int32(STARTS, "cuda")}
    call = dataclasses.replace(call, k=k_pool, v=v_pool, block_table=pages.argsort().view(len(ENDS), -1).int(), **where)
    for num_splits in (0, 1, 3, 16):
        call.out.fill_(torch.nan)
        run_plan(ATTENTION.plan(problem, config, dataclasses.replace(call, num_splits=num_splits), target))
        for index, (first, end) in enumerate(zip(first_seen, ENDS, strict=True)):
            keys, values = k[index, first:end], v[index, first:end]
            assert_attention(call.out[index], call.q[index], keys, values, causal=True, window_size=window or (-1, -1))


def _poisoned(rows, unseen, kv_quant):
    if kv_quant == "none":
        return rows.masked_fill(unseen[..., None, None], torch.nan)
    quantized = autotune.quantize_kv(rows, kv_quant)
    quantized.scales[unseen] = torch.nan
    return quantized


def _in_pages(rows, pages):
    if isinstance(rows, torch.Tensor):
        return rows.reshape(len(pages), -1, *rows.shape[2:])[pages]
    return map_rows(rows, lambda part: _in_pages(part, pages))
