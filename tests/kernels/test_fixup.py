"""A decode whose sequences should stay whole is one launch. If they turn out ragged, their last pieces merge them."""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl

import autotune
from autotune.dispatch.preparing import gpu_of
from autotune_kernels.attention.common.fixup import MARK, is_last_to_arrive
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule import stream_k_plan, tiling
from autotune_kernels.attention.schedule.whole_sequences import ALWAYS_DIVIDE
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from tests.kernels.decodes import (
    CASES,
    SEVERAL_WARPS,
    SLICED,
    TILED,
    config_of,
    divides_some,
    fields_of,
    kernel_names,
    own_launches,
    run_with_shares,
)
from tests.kernels.oracle import assert_attention, int32, randn
from tests.kernels.solving import assert_solves

TILES = [
    pytest.param(TILED, id="tiled"),
    pytest.param(SEVERAL_WARPS, id="four warps", marks=pytest.mark.gpu),
    pytest.param(SEVERAL_WARPS | {"block_m": 16, "warps": 2, "stages": 1}, id="two warps", marks=pytest.mark.gpu),
    pytest.param(SLICED, id="sliced", marks=pytest.mark.gpu),
]
GARBAGE = [0, -1, 1, 2**63 - 1, -(2**63), MARK.value - 1, MARK.value + 2**20]


@pytest.fixture
def always_merging(monkeypatch):
    """The host expects whole sequences and the device divides them. In `tiled` too, which the interpreter can run."""
    planned = tiling._workers
    monkeypatch.setattr(stream_k_plan, "_may_merge", lambda problem, config: True)
    monkeypatch.setattr(
        tiling, "_workers", lambda *sizes: planned(*sizes)._replace(tradeoff=ALWAYS_DIVIDE, stay_whole=True)
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fields", "launches"),
    [({}, 1), ({"batch": 1000}, 1), ({"page_size": 16}, 1), ({"batch": 4}, 2), ({"kv_quant": "q8_0"}, 2)],
    ids=str,
)
def test_there_is_no_second_kernel_where_sequences_should_stay_whole(fields, launches):
    sizes = {"phase": "decode", "batch": 32, "seqlen": 4096, "heads": 32, "kv_heads": 8, "head_dim": 128}
    problem, target = AttentionProblem.from_fields(sizes | fields), KNOWN_TARGETS["sm90"]
    config, call = ATTENTION.default_configs(problem, target)[0], ATTENTION.make_inputs(problem, "meta", 0)
    assert kernel_names(problem, config, call, target) == ["stream_k_decode_attention", "combine_partials"][:launches]


@pytest.mark.ragged
@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize("case", CASES)
def test_against_the_reference(with_lengths, always_merging, small_card, device, case, tile):
    batches = [([2, 193, 65], 3)]
    if device == "cuda":
        batches += [([9000, 1, 700], 32), ([5000, *range(1, 700, 5)], 32), ([3001] * 33, 1)]
    for lengths, splits_per_sm in batches:
        problem, call = with_lengths(lengths, **fields_of(case, tile))
        lse = torch.empty(*call.q.shape[:-3], problem.heads, call.q.shape[-3], device=device)
        call, config = dataclasses.replace(call, lse=lse), config_of(tile, splits_per_sm)
        assert len(own_launches(problem, config, call, small_card)) == 1
        assert_solves(problem, config, call, small_card, repeats=3 if device == "cuda" else 1)


@pytest.mark.ragged
def test_each_head_and_tile_of_rows_counts_for_itself(with_lengths, always_merging, small_card):
    problem, call = with_lengths([3, 150, 70, 2], head_dim=16, heads=16, kv_heads=2, q_len=5, varlen=True)
    (attend,) = own_launches(problem, config_of(TILED, 8), call, small_card)
    assert attend.grid[0] == 6
    assert divides_some(attend)
    assert_solves(problem, config_of(TILED, 8), call, small_card, repeats=1)


@pytest.mark.parametrize("tile", TILES)
def test_counters_may_hold_anything_and_those_that_were_used_are_wiped(with_lengths, always_merging, small_card, tile):
    problem, call = with_lengths([1, 700, 1, 330])
    (attend,) = own_launches(problem, config_of(tile), call, small_card)
    arrivals = torch.tensor([7, -1, 7, MARK.value - 1], device=call.q.device)
    check = ATTENTION.checker(problem, call)
    call.out.fill_(torch.nan)
    run_with_shares(attend, arrivals=arrivals)
    assert check().passed
    assert arrivals.tolist() == [7, 0, 7, 0]


@triton.jit
def arrive(counter, counted_earlier, were_last):
    is_last = is_last_to_arrive(counter, tl.load(counted_earlier), tl.num_programs(0))
    tl.store(were_last + tl.program_id(0), is_last.to(tl.int32))


@pytest.mark.parametrize("garbage", GARBAGE, ids=hex)
@pytest.mark.parametrize("looks_early", [True, False])
def test_just_one_piece_is_the_last_whenever_they_look_at_the_counter(device, garbage, looks_early):
    pieces = 2000 if device == "cuda" else 3
    counter, were_last = torch.tensor([garbage], device=device), int32([0] * pieces, device)
    arrive[(pieces,)](counter, counter.clone() if looks_early else counter, were_last)
    assert (were_last.sum().item(), counter.item()) == (1, 0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:autotune skips")
def test_graphs_on_two_streams_merge_the_same_bits_at_each_replay():
    if gpu_of(torch.device("cuda", 0)).target.capability != 90:
        pytest.skip("only Hopper's default merges its own pieces")
    batch, seqlen = 32, 2048
    # Each call has its own queries. Otherwise a merge that came too soon would find the right partials of the last.
    queries, (k, v) = randn(8, batch, 1, 32, 128, device="cuda"), randn(2, batch, seqlen, 8, 128, device="cuda")
    runs = []
    for longest in (0, batch - 1):
        ends = [seqlen if index == longest else 9 * index for index in range(batch)]
        lengths, graph = int32(ends, "cuda"), torch.cuda.CUDAGraph()
        firsts = [autotune.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths) for q in queries]
        for index, end in enumerate(ends):
            own = slice(index, index + 1)
            assert_attention(firsts[-1][own], queries[-1, own], k[own, :end], v[own, :end])
        with torch.cuda.graph(graph):  # back to back, these share their scratch
            outs = [autotune.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths) for q in queries]
        runs.append((torch.cuda.Stream(), graph, lengths, firsts, outs))
    for _ in range(50):
        torch.cuda.synchronize()
        for stream, graph, _, _, outs in runs:
            with torch.cuda.stream(stream):
                for out in outs:
                    out.fill_(torch.nan)
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(torch.stack(outs), torch.stack(firsts)) for *_, firsts, outs in runs)
