"""Tiles and problems for the tests of balanced decodes."""

import dataclasses

import torch
import triton
import triton.language as tl

from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.overruns import overrun_attention
from autotune_kernels.attention.schedule.workers import LANES, BatchSizes, Worker, locate_worker
from autotune_kernels.runtime.launching import run_plan

TILED = {"variant": "tiled", "block_m": 16, "block_n": 32, "warps": 4, "stages": 2, "unmasked_loop": False}
TRANSPOSED = {"variant": "transposed", "block_m": 8, "block_n": 32, "warps": 1, "stages": 2}
SEVERAL_WARPS = TRANSPOSED | {"block_n": 64, "warps": 4}
SLICED = {"variant": "sliced", "block_m": 16, "block_n": 64, "warps": 2, "stages": 2}
CASES = {
    "one token": {"dtype": "fp16"},
    "causal tokens, sinks": {"q_len": 5, "sinks": True, "v_head_dim": 256},
    "drafts, odd pages": {"q_len": 3, "page_size": 24},
    "two-sided window, alibi": {"q_len": 16, "causal": False, "window": [130, 2], "bias": "alibi", "heads": 1},
    "pages, window": {"page_size": 32, "window": [111, 0]},
    "packed, full": {"q_len": 4, "varlen": True, "causal": False},
}


def fields_of(case, tile):
    """With values no wider than the tile can take."""
    is_too_wide = tile["variant"] == "sliced" and "v_head_dim" in CASES[case]
    return CASES[case] | {"v_head_dim": 128} if is_too_wide else CASES[case]


def config_of(tile, splits_per_sm=3):
    return tile | {"staged": False, "splits_per_sm": splits_per_sm}


def kernel_names(problem, config, call, target):
    return [launch.kernel.fn.__name__ for launch in ATTENTION.plan(problem, config, call, target)]


def run_with_shares(attend, **tensors):
    """With these in place of its scratch."""
    shares = attend.arguments["shares"]._replace(**tensors)
    run_plan([dataclasses.replace(attend, arguments=attend.arguments | {"shares": shares})])


def partial_rows_written(attend):
    lse = torch.full((attend.arguments["shares"].lse.numel,), torch.nan, device=attend.arguments["q"].data.device)
    run_with_shares(attend, lse=lse)
    return int((~lse.isnan()).sum())


def divides_some(attend):
    return partial_rows_written(attend) > 0


@triton.jit
def _store_workers(found, lengths, tradeoff, seqlen, batch_size, workers, laps, last_pieces, SPEC: tl.constexpr):
    sizes = BatchSizes(1, seqlen, 0, seqlen, 0, 0, 1, 1, batch_size, workers, laps, last_pieces, workers)
    worker = locate_worker(tl.arange(0, LANES), lengths, sizes, tradeoff, 32, SPEC)
    for field in tl.static_range(5):
        tl.store(found + 5 * tl.program_id(1) + field, worker[field])


def located_workers(problem, call, target, tradeoff, *, launched, workers, laps=1, last_pieces=1):
    """What each of `launched` programs finds, in tiles of 32 keys."""
    arguments = ATTENTION.plan(problem, config_of(TILED), call, target)[0].arguments
    found = torch.empty(launched, len(Worker._fields), dtype=torch.int32, device=call.q.device)
    sizes = (problem.seqlen, problem.batch, workers, laps, last_pieces)
    _store_workers[1, launched](found, arguments["lengths"], tradeoff, *sizes, arguments["SPEC"])
    return [Worker(*fields) for fields in found.tolist()]


def own_launches(problem, config, call, target):
    """Without the one that ends a packed call, for sequences past their bounds."""
    return [
        launch for launch in ATTENTION.plan(problem, config, call, target) if launch.kernel is not overrun_attention
    ]
