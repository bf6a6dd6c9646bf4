"""A decode over ragged lengths is split by those lengths. In the interpreter, short caches stand in for long ones."""

import dataclasses
import itertools

import pytest
import torch

import autotune
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule import stream_k_plan
from autotune_kernels.attention.schedule.tiling import Tiling
from autotune_kernels.attention.schedule.whole_sequences import Tradeoff
from autotune_kernels.attention.schedule.workers import LANES, LENGTHS_IN_A_LANE
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from tests.kernels.decodes import (
    CASES,
    SEVERAL_WARPS,
    SLICED,
    TILED,
    TRANSPOSED,
    config_of,
    divides_some,
    fields_of,
    kernel_names,
    located_workers,
    own_launches,
    run_with_shares,
)
from tests.kernels.oracle import assert_attention, int32, randn
from tests.kernels.solving import assert_solves

VARIANTS = [pytest.param(TILED, id="tiled"), pytest.param(TRANSPOSED, id="transposed", marks=pytest.mark.gpu)]
OF_16_BITS = [
    pytest.param(SEVERAL_WARPS, id="several warps", marks=pytest.mark.gpu),
    pytest.param(SLICED, id="sliced", marks=pytest.mark.gpu),
]


@pytest.mark.ragged
@pytest.mark.parametrize("tile", VARIANTS + OF_16_BITS)
@pytest.mark.parametrize("case", CASES)
def test_against_the_reference(with_lengths, small_card, device, case, tile):
    kv_quant = "q8_0/q4_0" if tile is TRANSPOSED else "none"
    batches = [([2, 193, 65], 3), ([170, 1, 99, 40], 1)]
    if device == "cuda":
        batches += [([9000, 1, 700], 32), ([5000, *range(1, 700, 5)], 32), ([3001] * 33, 1), ([301, 290] * 4, 2)]
    for lengths, splits_per_sm in batches:
        problem, call = with_lengths(lengths, kv_quant=kv_quant, **fields_of(case, tile))
        lse = torch.empty(*call.q.shape[:-3], problem.heads, call.q.shape[-3], device=device)
        call, config = dataclasses.replace(call, lse=lse), config_of(tile, splits_per_sm)
        assert kernel_names(problem, config, call, small_card)[0].startswith("stream_k_")
        assert_solves(problem, config, call, small_card, repeats=3 if device == "cuda" else 1)


@pytest.mark.parametrize("page_size", [None, 256])
def test_the_longest_default_tile_and_large_pages(with_lengths, small_card, page_size):
    problem, call = with_lengths([2, 700, 257], page_size=page_size)
    assert_solves(problem, config_of(TILED | {"block_n": 256, "warps": 8}, 1), call, small_card, repeats=1)


def test_more_sequences_than_are_looked_at_at_once(with_lengths, small_card):
    at_once = LENGTHS_IN_A_LANE.value * LANES.value
    problem, call = with_lengths([*[3] * (at_once - 1), 40, 17, 70], head_dim=16, heads=1)
    assert_solves(problem, config_of(TILED | {"block_n": 16}, 32), call, small_card, repeats=1)


@pytest.mark.ragged
@pytest.mark.parametrize(
    "fields", [{}, {"varlen": True}, {"v_head_dim": 40, "sinks": True}, {"v_head_dim": 168, "q_len": 1}], ids=str
)
@pytest.mark.parametrize(
    ("lengths", "pieces"), [([5, 1100, 300, 70], [1, 10, 3, 1]), ([5, 700, 500, 170], [1, 7, 5, 2])], ids=str
)
def test_a_large_batch_merges_many_rows_at_once(with_lengths, small_card, monkeypatch, fields, lengths, pieces):
    monkeypatch.setattr(stream_k_plan, "_MOST_ROWS_ONE_BY_ONE", 1)
    problem, call = with_lengths(lengths, **{"head_dim": 16, "heads": 3, "q_len": 3} | fields)
    lse = torch.empty(*call.q.shape[:-3], problem.heads, call.q.shape[-3], device=call.q.device)
    call, config = dataclasses.replace(call, lse=lse), config_of(TILED, 4)
    assert ATTENTION.plan(problem, config, call, small_card)[1].arguments["rows_each"] > 1
    assert [count for _, count in places_of(problem, config, call, small_card)[0]] == pieces
    assert_solves(problem, config, call, small_card, repeats=1)


def test_a_sequence_with_more_pieces_than_are_merged_at_once(with_lengths, small_card):
    problem, call = with_lengths([1, 16 * 35], head_dim=16, heads=1)
    assert_solves(problem, config_of(TILED | {"block_n": 16}, 12), call, small_card, repeats=1)


@pytest.mark.ragged
def test_packed_sequences_may_leave_a_tile_of_rows_empty(with_lengths, small_card):
    problem, call = with_lengths([3, 150, 70, 2], head_dim=16, heads=8, q_len=5, varlen=True)
    assert call.cu_seqlens_q.diff().min() * 8 <= 2 * TILED["block_m"] < problem.q_len * 8
    assert_solves(problem, config_of(TILED), call, small_card, repeats=1)


def test_a_batch_with_no_lengths(device, short_caches_are_balanced):
    q, (k, v) = randn(3, 2, 2, 32, device=device), randn(2, 3, 333, 1, 32, device=device)
    assert_attention(autotune.flash_attn_func(q, k, v, causal=True), q, k, v, causal=True)


@pytest.mark.ragged
def test_an_append_to_padded_rows_of_a_cache(device, short_caches_are_balanced):
    (q, new_k, new_v), (k, v) = randn(3, 2, 2, 1, 32, device=device), randn(2, 3, 200, 1, 32, device=device)
    rows, starts, ends = [2, 0], [5, 190], [198, 190]
    where = {"cache_batch_idx": rows, "cache_leftpad": starts, "cache_seqlens": ends}
    where = {name: int32(values, device) for name, values in where.items()}
    out = autotune.flash_attn_with_kvcache(q, k, v, new_k, new_v, **where, causal=True)
    for index, (row, start, end) in enumerate(zip(rows, starts, ends, strict=True)):
        keys, values = (torch.cat([old[row, start:end], new[index]]) for old, new in ((k, new_k), (v, new_v)))
        assert_attention(out[index], q[index], keys, values, causal=True)


@pytest.mark.ragged
def test_sequences_with_no_queries_or_too_many_do_not_harm_the_others(device, short_caches_are_balanced):
    q, (k, v) = randn(5, 1, 32, device=device), randn(2, 160, 1, 32, device=device)
    query_starts, key_starts = int32([0, 1, 1, 5], device), int32([0, 70, 90, 160], device)
    out = autotune.flash_attn_varlen_func(q, k, v, query_starts, key_starts, 1, 70)
    assert_attention(out[:1], q[:1], k[:70], v[:70])
    assert_attention(out[1:], q[1:], k[90:], v[90:])


def places_of(problem, config, call, small_card):
    """Each sequence's first piece and number of pieces, and how many there is room for."""
    attend, _ = own_launches(problem, config, call, small_card)
    places = torch.full((problem.batch, 2), -1, dtype=torch.int32, device=call.q.device)
    run_with_shares(attend, places=places)
    return places.tolist(), attend.arguments["shares"].lse.numel // problem.heads


@pytest.mark.parametrize("tile", VARIANTS)
@pytest.mark.parametrize(
    ("lengths", "pieces"),
    [
        ([320] * 4, [2] * 4),
        ([20, 640, 64, 1], [1, 6, 1, 1]),
        ([320] * 3, [2, 3, 3]),
        ([32] * 16, [1] * 16),
    ],
    ids=["equal", "skewed", "a worker ends one and starts the next", "two in each worker"],
)
def test_pieces_follow_the_lengths_and_share_no_room(with_lengths, small_card, tile, lengths, pieces):
    problem, call = with_lengths(lengths, dtype="fp16", kv_quant="q8_0/q4_0" if tile is TRANSPOSED else "none")
    places, room = places_of(problem, config_of(tile, 2), call, small_card)
    assert [count for _, count in places] == pieces
    assert all(first + count <= after for (first, count), (after, _) in itertools.pairwise([*places, [room, 0]]))


@pytest.mark.parametrize(
    ("lengths", "idle_share", "second_worker"),
    [([320] * 3, 0.1, [2, 0]), ([320, 288, 320], 0.0, [2, 0]), ([320] * 3, 0.2, [1, 5]), ([640, 32, 32], 0.0, [0, 13])],
    ids=["equal", "nearly equal", "too idle", "skewed"],
)
def test_a_worker_starts_with_a_sequence_unless_that_loses_too_much(
    with_lengths, small_card, lengths, idle_share, second_worker
):
    problem, call = with_lengths(lengths)
    workers = located_workers(problem, call, small_card, Tradeoff(idle_share, 1.5), launched=2, workers=2, laps=2)
    assert [[worker.batch, worker.first_tile] for worker in workers] == [[0, 0], second_worker]


@pytest.mark.parametrize(
    ("lengths", "first_batches"),
    [([320] * 4, [0, 1, 2, 3]), ([640, 32, 32, 32], [0, 0, 4, 4])],
    ids=["equal", "skewed"],
)
def test_later_waves_have_work_only_if_sequences_stay_whole(with_lengths, small_card, lengths, first_batches):
    problem, call = with_lengths(lengths)
    workers = located_workers(problem, call, small_card, Tradeoff(0.0, 1.5), launched=4, workers=2)
    assert [worker.batch for worker in workers] == first_batches


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(
    ("lengths", "stay_whole"),
    [
        ([1280] * 7, True),
        ([1280] * 4, True),
        ([1280, 1200, 1279, 1217] * 2, True),
        ([1280] * 23, True),
        ([1280] * 70, True),
        ([1280] * 260, True),
        ([1280, 64, 1, 640] * 7, False),
        ([1280, 64, 1, 640] * 2, False),
        ([1280] * 2, False),
    ],
    ids=[
        "one worker fewer",
        "half the workers",
        "nearly equal",
        "three waves",
        "nine waves",
        "three in a worker",
        "skewed, with idle workers",
        "skewed",
        "too few",
    ],
)
@pytest.mark.parametrize("fields", [{"dtype": "fp16"}, CASES["drafts, odd pages"] | {"sinks": True}], ids=str)
def test_16_bit_sequences_stay_whole_where_dividing_would_not_pay(
    with_lengths, small_card, lengths, stay_whole, fields
):
    problem, call = with_lengths(lengths, head_dim=128, **fields)
    config = config_of(SEVERAL_WARPS, 2)
    assert divides_some(ATTENTION.plan(problem, config, call, small_card)[0]) != stay_whole
    assert_solves(problem, config, call, small_card)


@pytest.mark.parametrize(
    ("batch", "fields", "has_own"),
    [
        (4, {"heads": 4, "kv_heads": 1}, True),
        (2, {"kv_heads": 32}, True),
        (4, {"heads": 28, "kv_heads": 7}, False),
        (20, {"heads": 64, "kv_heads": 64, "kv_quant": "q8_0"}, False),
    ],
    ids=["room to spare", "a round dealt in turn", "a nearly full round", "quantized"],
)
def test_a_worker_with_no_keys_publishes_unless_it_would_crowd_the_others(batch, fields, has_own):
    sizes = {"phase": "decode", "batch": batch, "seqlen": 2047, "heads": 32, "kv_heads": 8, "head_dim": 64}
    problem = AttentionProblem.from_fields(sizes | fields)
    h100 = dataclasses.replace(KNOWN_TARGETS["sm90"], memory_bandwidth=3352 * 10**9)
    config = ATTENTION.default_configs(problem, h100)[0]
    tiling = Tiling.of(problem, config, h100)
    assert not tiling.stays_whole
    assert (
        stream_k_plan._publishing_worker(problem, config, tiling, problem.kv_heads, h100)
        == tiling.workers - 1 + has_own
    )


def test_a_publishing_worker_beyond_the_others_is_launched_and_takes_no_keys(with_lengths, small_card, monkeypatch):
    monkeypatch.setattr(stream_k_plan, "_publishing_worker", lambda problem, config, tiling, *_: tiling.workers)
    problem, call = with_lengths([20, 640, 64, 1])
    assert [count for _, count in places_of(problem, config_of(TILED, 2), call, small_card)[0]] == [1, 6, 1, 1]
    assert_solves(problem, config_of(TILED, 2), call, small_card, repeats=1)


@pytest.mark.parametrize(
    ("fields", "changes", "first_kernel"),
    [
        ({}, {}, "stream_k_portable_attention"),
        ({"batch": 1}, {}, "portable_attention"),
        ({"seqlen": 1024}, {}, "portable_attention"),
        ({"window": [255, 0]}, {}, "portable_attention"),
        ({"bias": "mask"}, {}, "portable_attention"),
        ({"batch": 2**16, "heads": 16}, {}, "portable_attention"),
        ({"batch": 2**15, "seqlen": 2**19, "heads": 1, "kv_heads": 1, "head_dim": 8}, {}, "portable_attention"),
        ({}, {"seqused_k": None}, "stream_k_portable_attention"),
        ({}, {"num_splits": 2}, "portable_attention"),
    ],
    ids=str,
)
def test_only_long_batches_are_balanced(small_card, fields, changes, first_kernel):
    sizes = {"phase": "decode", "batch": 4, "seqlen": 4096, "heads": 8, "head_dim": 64}
    problem = AttentionProblem.from_fields(sizes | fields)
    call = dataclasses.replace(ATTENTION.make_inputs(problem, "meta", 0), **changes)
    assert kernel_names(problem, config_of(TILED), call, small_card)[0] == first_kernel


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:autotune skips")
@pytest.mark.parametrize("kv_quant", ["none", "q8_0"])
def test_a_captured_call_is_balanced_anew_at_each_replay(kv_quant):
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
