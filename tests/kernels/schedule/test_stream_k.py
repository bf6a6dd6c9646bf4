"""A decode over ragged lengths is split by those lengths. In the interpreter, short caches stand in for long ones."""

import dataclasses

import pytest
import torch

import autotune
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.pieces import HEADER_WORDS, LANES, LENGTHS_IN_A_LANE
from autotune_kernels.runtime.launching import run_plan
from tests.kernels.decodes import PORTABLE, SEVERAL_WARPS, SWAP_AB, WARP_SPLIT, config_of
from tests.kernels.oracle import assert_attention, int32, randn
from tests.kernels.solving import assert_solves

GLUON = {"swap_ab": SWAP_AB, "several warps": SEVERAL_WARPS, "warp_split": WARP_SPLIT}
TILES = [
    pytest.param(PORTABLE, id="portable"),
    *(pytest.param(tile, id=name, marks=pytest.mark.gpu) for name, tile in GLUON.items()),
]
CASES = {
    "one token": {"dtype": "fp16"},
    "causal tokens, sinks": {"q_len": 5, "sinks": True, "v_head_dim": 128},
    "drafts, odd pages": {"q_len": 3, "page_size": 24},
    "two-sided window, alibi": {"q_len": 16, "causal": False, "window": [130, 2], "bias": "alibi", "heads": 1},
    "pages, window": {"page_size": 32, "window": [111, 0]},
    "packed, full": {"q_len": 4, "varlen": True, "causal": False},
}


def takes_stream_k(problem, config, call, target):
    return ATTENTION.plan(problem, config, call, target)[0].kernel.fn.__name__ == "stream_k_attention"


def pieces_of(problem, config, call, target):
    """Of each sequence that is divided."""
    attend = ATTENTION.plan(problem, config, call, target)[0]
    headers = torch.empty(attend.arguments["headers"].numel, dtype=torch.int32, device=call.q.device)
    run_plan([dataclasses.replace(attend, arguments=attend.arguments | {"headers": headers})])
    return [pieces for pieces, rank, *_ in headers.view(-1, HEADER_WORDS.value).tolist() if pieces and not rank]


@pytest.mark.ragged
@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize("case", CASES)
def test_against_the_reference(with_lengths, small_card, device, case, tile):
    kv_quant = "q8_0/q4_0" if tile is SWAP_AB else "none"
    batches = [([2, 193, 65], 3), ([170, 1, 99, 40], 1)]
    if device == "cuda":
        batches += [([9000, 1, 700], 32), ([5000, *range(1, 700, 5)], 32), ([3001] * 33, 1), ([301, 290] * 4, 2)]
    for lengths, splits_per_sm in batches:
        problem, call = with_lengths(lengths, kv_quant=kv_quant, **CASES[case])
        lse = torch.empty(*call.q.shape[:-3], problem.heads, call.q.shape[-3], device=device)
        call, config = dataclasses.replace(call, lse=lse), config_of(tile, splits_per_sm)
        assert takes_stream_k(problem, config, call, small_card)
        assert_solves(problem, config, call, small_card, repeats=3 if device == "cuda" else 1)


@pytest.mark.parametrize("page_size", [None, 256])
def test_the_longest_default_tile_and_large_pages(with_lengths, small_card, page_size):
    problem, call = with_lengths([2, 700, 257], page_size=page_size)
    assert_solves(problem, config_of(PORTABLE | {"block_n": 256, "warps": 8}, 1), call, small_card, repeats=1)


def test_more_sequences_than_are_looked_at_at_once(with_lengths, small_card):
    at_once = LENGTHS_IN_A_LANE.value * LANES.value
    problem, call = with_lengths([*[3] * (at_once - 1), 40, 17, 70], head_dim=16, heads=1)
    assert_solves(problem, config_of(PORTABLE | {"block_n": 16}, 32), call, small_card, repeats=1)


@pytest.mark.ragged
@pytest.mark.parametrize(
    "fields", [{}, {"varlen": True}, {"v_head_dim": 40, "sinks": True}, {"v_head_dim": 168, "q_len": 1}], ids=str
)
def test_a_few_pieces_and_many_are_combined_in_one_launch(with_lengths, small_card, fields):
    problem, call = with_lengths([5, 1100, 300, 70], **{"head_dim": 16, "heads": 3, "q_len": 3} | fields)
    lse = torch.empty(*call.q.shape[:-3], problem.heads, call.q.shape[-3], device=call.q.device)
    call, config = dataclasses.replace(call, lse=lse), config_of(PORTABLE, 4)
    pieces = pieces_of(problem, config, call, small_card)
    assert min(pieces) <= 8 < max(pieces)
    assert_solves(problem, config, call, small_card, repeats=1)


@pytest.mark.parametrize("pieces", [35, *(pytest.param(many, marks=pytest.mark.gpu) for many in (70, 300))])
def test_a_sequence_may_have_any_number_of_pieces(with_lengths, small_card, pieces):
    problem, call = with_lengths([1, 16 * pieces], head_dim=16, heads=1)
    card, config = dataclasses.replace(small_card, multiprocessors=pieces), config_of(PORTABLE | {"block_n": 16}, 2)
    assert pieces_of(problem, config, call, card) == [pieces]
    assert_solves(problem, config, call, card, repeats=1)


@pytest.mark.parametrize("fields", [{"bias": "mask"}, {"dtype": "int8"}], ids=str)
def test_a_mask_and_int8(with_lengths, small_card, fields):
    problem, call = with_lengths([2, 193, 65], head_dim=32, **fields)
    assert_solves(problem, config_of(PORTABLE), call, small_card, repeats=1)


@pytest.mark.ragged
def test_packed_sequences_may_leave_a_tile_of_rows_empty(with_lengths, small_card):
    problem, call = with_lengths([3, 150, 70, 2], head_dim=16, heads=8, q_len=5, varlen=True)
    assert call.cu_seqlens_q.diff().min() * 8 <= 2 * PORTABLE["block_m"] < problem.q_len * 8
    assert_solves(problem, config_of(PORTABLE), call, small_card, repeats=1)


def test_a_batch_with_no_lengths(device, stream_k_by_default):
    q, (k, v) = randn(3, 2, 2, 32, device=device), randn(2, 3, 333, 1, 32, device=device)
    assert_attention(autotune.flash_attn_func(q, k, v, causal=True), q, k, v, causal=True)


@pytest.mark.ragged
def test_an_append_to_padded_rows_of_a_cache(device, stream_k_by_default):
    (q, new_k, new_v), (k, v) = randn(3, 2, 2, 1, 32, device=device), randn(2, 3, 200, 1, 32, device=device)
    rows, starts, ends = [2, 0], [5, 190], [198, 190]
    where = {"cache_batch_idx": rows, "cache_leftpad": starts, "cache_seqlens": ends}
    where = {name: int32(values, device) for name, values in where.items()}
    out = autotune.flash_attn_with_kvcache(q, k, v, new_k, new_v, **where, causal=True)
    for index, (row, start, end) in enumerate(zip(rows, starts, ends, strict=True)):
        keys, values = (torch.cat([old[row, start:end], new[index]]) for old, new in ((k, new_k), (v, new_v)))
        assert_attention(out[index], q[index], keys, values, causal=True)


@pytest.mark.ragged
def test_sequences_with_no_queries_or_too_many_do_not_harm_the_others(device, stream_k_by_default):
    q, (k, v) = randn(5, 1, 32, device=device), randn(2, 160, 1, 32, device=device)
    query_starts, key_starts = int32([0, 1, 1, 5], device), int32([0, 70, 90, 160], device)
    out = autotune.flash_attn_varlen_func(q, k, v, query_starts, key_starts, 1, 70)
    assert_attention(out[:1], q[:1], k[:70], v[:70])
    assert_attention(out[1:], q[1:], k[90:], v[90:])


@pytest.mark.parametrize(
    ("fields", "changes", "expected"),
    [
        ({}, {}, True),
        ({"batch": 1}, {}, False),
        ({"seqlen": 1024}, {}, False),
        ({"window": [255, 0]}, {}, False),
        ({"bias": "mask"}, {}, False),
        ({"batch": 2**15, "seqlen": 2**19, "heads": 1, "kv_heads": 1, "head_dim": 8}, {}, False),
        ({}, {"seqused_k": None}, True),
        ({}, {"num_splits": 2}, False),
    ],
    ids=str,
)
def test_long_batches_take_it_by_default(small_card, fields, changes, expected):
    sizes = {"phase": "decode", "batch": 4, "seqlen": 4096, "heads": 8, "head_dim": 64}
    problem = AttentionProblem.from_fields(sizes | fields)
    call = dataclasses.replace(ATTENTION.make_inputs(problem, "meta", 0), **changes)
    assert takes_stream_k(problem, ATTENTION.default_configs(problem, small_card)[-1], call, small_card) == expected


@pytest.mark.parametrize("stream_k", [True, False])
@pytest.mark.parametrize("seqlen", [100, 9000])
def test_a_config_has_the_last_word(small_card, seqlen, stream_k):
    problem = AttentionProblem.from_fields({"phase": "decode", "batch": 4, "seqlen": seqlen, "head_dim": 64})
    config, call = config_of(PORTABLE) | {"stream_k": stream_k}, ATTENTION.make_inputs(problem, "meta", 0)
    assert ATTENTION.is_legal(problem, config, small_card)
    assert takes_stream_k(problem, config, call, small_card) == stream_k


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:autotune skips")
@pytest.mark.parametrize("kv_quant", ["none", "q8_0"])
def test_a_captured_call_is_shared_out_anew_at_each_replay(kv_quant):
    q, (k, v) = randn(5, 1, 32, 128, device="cuda"), torch.randn(2, 5, 9000, 8, 128, device="cuda").half()
    k, v = (part if kv_quant == "none" else autotune.quantize_kv(part, kv_quant) for part in (k, v))
    lengths = int32([0] * 5, "cuda")
    assert (autotune.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths) == 0).all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = autotune.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths)
    for ends in ([9000, 3, 0, 500, 77], [60] * 5, [1, 8999, 4000, 0, 8999]):
        lengths.copy_(int32(ends, "cuda"))
        graph.replay()
        for index, end in enumerate(ends):
            own = slice(index, index + 1)
            assert_attention(out[own], q[own], k[own, :end], v[own, :end])
