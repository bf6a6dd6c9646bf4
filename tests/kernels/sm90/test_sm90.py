"""The Hopper variant, which the interpreter cannot run. Each case is one binary, run at several sizes."""

import dataclasses
import random

import pytest
import torch

import autotune
from autotune.devices import local_gpu
from autotune_db import Store
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.split_kv_plan import _sections
from autotune_kernels.attention.schedule.tiling import Tiling
from autotune_kernels.attention.sm90.consumers import FIRST_BARRIER
from autotune_kernels.runtime.launching import DoesNotFitError, load_plan
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from tests.kernels.oracle import assert_attention, int32, randn
from tests.kernels.solving import assert_solves
from tests.store.factories import attention_winner

SIZES = [(1, 17, 17), (2, 129, 129), (3, 40, 700), (2, 300, 70), (19, 515, 515)]
"""(batch, q_len, seqlen): under a tile, just over one, a chunk, rows that see nothing, and many work tiles."""

RAGGED = {"varlen": True, "min_seqlen": 1}
CLAIMS = {"persistent": True, "claims_tiles": True}
PACKS = {"pack_gqa": True}
CASES = {
    "causal": ({"head_dim": 128}, {"persistent": True}),
    "full": ({"head_dim": 64, "causal": False, "dtype": "fp16"}, {"block_m": 192}),
    "long tiles": ({"head_dim": 64}, {"block_m": 192, "block_n": 128, "hold_queries": False}),
    "four warpgroups": ({"head_dim": 64, "causal": False}, {"block_m": 256, "persistent": True}),
    "four warpgroups, packed": ({"head_dim": 32, "window": [150, 0], **RAGGED}, {"block_m": 256, **CLAIMS, **PACKS}),
    "four warpgroups, splits": ({"head_dim": 64, "heads": 6, "sinks": True}, {"block_m": 256, "splits_per_sm": 1}),
    "wide": ({"head_dim": 256}, {"persistent": False}),
    "divided channels": ({"head_dim": 512, **RAGGED}, {"block_m": 64, **CLAIMS}),
    "divided channels, splits": ({"head_dim": 200, "v_head_dim": 328}, {"block_m": 64, "splits_per_sm": 1}),
    "packed": ({"head_dim": 128, **RAGGED}, CLAIMS),
    "packed, full": ({"head_dim": 40, "causal": False, **RAGGED}, {"block_m": 192, **CLAIMS}),
    "packed, in turns": ({"head_dim": 64, **RAGGED}, {"persistent": True}),
    "ragged cache": ({"head_dim": 96, "min_seqlen": 1}, {"persistent": False}),
    "narrow tail": ({"head_dim": 72, "causal": False}, {"block_m": 192, "block_n": 64, "splits_per_sm": 1}),
    "tails, queries not held": ({"head_dim": 160, "v_head_dim": 80, **RAGGED}, {"hold_queries": False}),
    "window": ({"head_dim": 64, "window": [15, 0], **RAGGED}, {"persistent": True}),
    "two-sided window": ({"head_dim": 192, "v_head_dim": 128, "window": [140, 9], "causal": False}, {}),
    "staged pages": ({"head_dim": 128, "page_size": 16, "min_seqlen": 1}, CLAIMS),
    "staged codes": ({"head_dim": 256, "kv_quant": "q8_0/q4_0", "window": [200, 0], "min_seqlen": 1}, {}),
    "splits": ({"head_dim": 128, "sinks": True, "min_seqlen": 1}, {"splits_per_sm": 1}),
    "claimed splits": ({"head_dim": 64, "min_seqlen": 1}, {"splits_per_sm": 1, **CLAIMS}),
    "score terms": ({"head_dim": 64, "softcap": True, "sinks": True, "bias": "alibi"}, {"pack_gqa": False}),
    "packed heads": ({"head_dim": 256, "window": [100, 0]}, PACKS),
    "three heads, score terms": (
        {"head_dim": 128, "heads": 6, "sinks": True, "bias": "alibi", **RAGGED},
        PACKS | CLAIMS,
    ),
    "five heads, staged splits": (
        {"head_dim": 64, "heads": 10, "kv_quant": "q8_0", "min_seqlen": 1},
        {"block_m": 192, "splits_per_sm": 1, **PACKS},
    ),
}


def problem_of(fields, batch=1, q_len=129, seqlen=129):
    return AttentionProblem.from_fields(
        {"heads": 4, "kv_heads": 2, "batch": batch, "q_len": q_len, "seqlen": seqlen} | fields
    )


def configs_of(case, target):
    """In an order that differs from case to case, so that the other choices are all met."""
    fields, wanted = CASES[case]
    space = ATTENTION.space(problem_of(fields, 1, 4096, 4096), target)
    configs = [
        config | wanted
        for config in space
        if config["variant"] == "sm90" and config["block_m"] == wanted.get("block_m", 128)
    ]
    return random.Random(case).sample(configs, len(configs))


@pytest.mark.parametrize("case", CASES)
def test_each_case_can_be_planned(case):
    target = KNOWN_TARGETS["sm90"]
    config = configs_of(case, target)[0]
    assert all(ATTENTION.is_legal(problem_of(CASES[case][0], *sizes), config, target) for sizes in SIZES)


def test_a_claim_looks_at_few_lengths_in_a_large_batch_of_short_chunks():
    problem, target = problem_of(CASES["packed"][0], 512, 128, 1024), KNOWN_TARGETS["sm90"]
    config = ATTENTION.default_configs(problem, target)[0]
    assert config["claims_tiles"]
    assert _sections(problem, config, Tiling.of(problem, config, target), target, 512 * problem.kv_heads) >= 512


@pytest.mark.parametrize(("heads", "q_len", "packed", "apart"), [(4, 301, 5, 6), (6, 64, 2, 3), (2, 129, 2, 2)])
def test_packed_heads_are_padded_to_64_tokens_and_not_to_a_tile(heads, q_len, packed, apart):
    problem, target = problem_of({"head_dim": 128, "heads": heads}, 1, q_len, 4096), KNOWN_TARGETS["sm90"]
    configs = [configs_of("causal", target)[0] | {"pack_gqa": choice} for choice in (True, False)]
    assert [Tiling.of(problem, config, target, 64).work_per_kv_head for config in configs] == [packed, apart]


@pytest.fixture
def card():
    if local_gpu(0).target.capability != 90:
        pytest.skip("needs an sm90 GPU")
    return local_gpu(0)


def first_that_fits(case, problem, call, target):
    for config in configs_of(case, target):
        try:
            load_plan(ATTENTION.plan(problem, config, call, target), target)
        except DoesNotFitError:
            continue
        return config
    pytest.fail("no config fits")


def inputs_of(case, problem):
    call = ATTENTION.make_inputs(problem, "cuda", 0)
    changes = {"num_splits": 3} if case.endswith("splits") else {}
    if "min_seqlen" not in CASES[case][0]:
        changes["seqused_k"] = None  # which keeps every size on one binary
    if problem.sinks or problem.varlen:
        changes["lse"] = torch.empty(*call.q.shape[:-3], problem.heads, call.q.shape[-3], device="cuda")
    return dataclasses.replace(call, **changes)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("case", CASES)
def test_against_the_reference(card, case):
    config = None
    for sizes in SIZES:
        problem = problem_of(CASES[case][0], *sizes)
        call = inputs_of(case, problem)
        config = config or first_that_fits(case, problem, call, card.target)
        assert_solves(problem, config, call, card.target)


@pytest.mark.gpu
@pytest.mark.ragged
def test_sequences_without_queries_or_keys(card):
    problem = problem_of(CASES["packed"][0] | {"min_seqlen": None}, 4, 200, 200)
    call = inputs_of("packed", problem)
    call = dataclasses.replace(
        call,
        q=call.q[:331],
        out=call.out[:331],
        lse=call.lse[:, :331].contiguous(),
        cu_seqlens_q=int32([0, 130, 130, 131, 331], "cuda"),
        cu_seqlens_k=int32([0, 0, 7, 207, 210], "cuda"),
    )
    call.k[210:] = call.v[210:] = torch.nan
    assert_solves(problem, first_that_fits("packed", problem, call, card.target), call, card.target)
    assert (call.out[:130] == 0).all()


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("kv_heads", [9, 3])
def test_claiming_skips_idle_tiles_and_no_others(card, kv_heads):
    """Long enough for several sections, whose rows run in both directions."""
    problem = problem_of(CASES["packed"][0] | {"heads": 9, "kv_heads": kv_heads}, 24, 3000, 3000)
    call = inputs_of("packed", problem)
    config = first_that_fits("packed", problem, call, card.target) | PACKS
    assert ATTENTION.plan(problem, config, call, card.target)[-2].arguments["sections"] > 2
    assert_solves(problem, config, call, card.target)


@pytest.mark.gpu
def test_the_dispatcher_launches_it_and_steps_aside_for_what_tma_cannot_read(card):
    problem = problem_of(CASES["causal"][0])
    config = first_that_fits("causal", problem, inputs_of("causal", problem), card.target)
    winner = attention_winner(card.device, problem=problem.all_fields() | {"kv_quant": None})
    Store(writable=True).set_winner(dataclasses.replace(winner, config=config))
    autotune.reload()
    measured = autotune.stats()["measured"]

    q, (k, v) = (
        randn(1, 129, 4, 128, device="cuda", dtype=torch.bfloat16),
        randn(2, 1, 129, 2, 128, device="cuda", dtype=torch.bfloat16),
    )
    shifted = q.new_empty(q.numel() + 1)[1:].view_as(q).copy_(q)
    with pytest.warns(RuntimeWarning, match="aligned to 16 bytes"):
        assert_attention(autotune.flash_attn_func(shifted, k, v, causal=True), q, k, v, causal=True)
    for _ in range(2):
        assert_attention(autotune.flash_attn_func(q, k, v, causal=True), q, k, v, causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = autotune.flash_attn_func(q, k, v, causal=True)
    q.copy_(torch.randn_like(q))
    graph.replay()
    assert_attention(out, q, k, v, causal=True)
    assert autotune.stats()["measured"] == measured + 3


PRINT_BARRIERS = r"""
import re
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.runtime import launching, triton_internals
from autotune_kernels.runtime.targets import KNOWN_TARGETS

target = KNOWN_TARGETS["sm90"]
for fields in ({"seqlen": 4096}, {"mix": "900:900"}):
    problem = ATTENTION.problem_from_json({"head_dim": 128, **fields})
    config, call = ATTENTION.default_configs(problem, target)[0], ATTENTION.make_inputs(problem, "meta", 0)
    (launch,) = [each for each in ATTENTION.plan(problem, config, call, target) if "sm90" in each.kernel.__name__]
    arguments = launching._with_scratch(launch, launching._stand_in)
    compiled = triton_internals.compile_for_target(launch.kernel, arguments, launch.options, target)
    ptx = compiled.asm["ptx"]
    tritons_own = re.findall(r"\bbar(?:rier)?(?:\.cta)?\.sync(?:\.aligned)?\s+(\d+)(?!\d|, 256; mov)", ptx)
    print(ptx.count("mbarrier.init"), max(map(int, tritons_own)))
"""


def test_no_barrier_goes_unused_or_is_used_twice(run_compiling):
    """An unused one's memory would hold results too, and the hardware would write the barrier back over them."""
    rings, tickets = 3 * 2 * 2, 2
    printed = [int(word) for word in run_compiling("-c", PRINT_BARRIERS).split()]
    assert printed[::2] == [rings, rings + tickets]
    assert max(printed[1::2]) + 2 < FIRST_BARRIER.value  # with two more consumers too
