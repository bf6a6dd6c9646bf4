"""A step's kernels, against the reference."""

import dataclasses

import pytest
import torch

from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.registry import VARIANTS
from autotune_kernels.attention.step.space import joined
from autotune_kernels.attention.variant import tile
from autotune_kernels.op import Scratch
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.runtime.targets import target_named
from tests.kernels.solving import assert_solves

MIX = "1:300+37:37+0:5+2:90+1:1+19:400+5:3+1:131"
ON_GPU = pytest.mark.gpu


def tiled(name, rows, keys, splits_per_sm=2):
    return VARIANTS[name], tile(rows, keys, 4, 2, splits_per_sm)


def sm90(rows=128, keys=128, stages=2, staged_reads=0):
    return VARIANTS["sm90_paged"], {"block_m": rows, "block_n": keys, "stages": stages, "staged_reads": staged_reads}


SHORT, LONG = tiled("portable", 4, 32), tiled("portable", 32, 32)
FEATURES = {
    "causal": {},
    "window and sinks": {"window": [70, 0], "sinks": True},
    "both sides": {"window": [40, 9], "causal": False, "page_size": 48},
    "not causal": {"causal": False, "page_size": 1, "dtype": "fp16"},
    "score terms": {"softcap": True, "bias": "alibi", "page_size": 5, "heads": 6},
}


def step(mix=MIX, **fields):
    return AttentionProblem.from_fields({"mix": mix, "heads": 4, "kv_heads": 2, "head_dim": 64} | fields)


def solve(problem, config, device, target):
    if config["long"] == "sm90_paged" and target.capability != 90:
        pytest.skip("needs Hopper")
    call = ATTENTION.make_inputs(problem, device, 0)
    call = dataclasses.replace(call, lse=torch.empty(problem.heads, call.q.shape[0], device=device))
    assert_solves(problem, config, call, target, repeats=3 if device == "cuda" else 1)


@pytest.mark.ragged
@pytest.mark.parametrize("features", FEATURES.values(), ids=FEATURES)
def test_plain_triton(device, small_card, features):
    solve(step(**features), joined(SHORT, LONG), device, small_card)


@pytest.mark.parametrize("kinds", [(tiled("portable", 16, 64), None), (None, LONG)], ids=["short", "long"])
def test_either_kernel_alone_takes_any_lengths(device, small_card, kinds):
    solve(step(window=[150, 0]), joined(*kinds), device, small_card)


@pytest.mark.parametrize("mix", ["1:900", "9:900", "9:500+1:40+3:700"])
@pytest.mark.parametrize("programs", [2, 12])
def test_a_long_history_is_split_and_combined(device, small_card, mix, programs):
    config = joined(tiled("portable", 4, 32, programs), tiled("portable", 32, 32, programs))
    solve(step(mix, kv_heads=1, heads=3, sinks=True), config, device, small_card)


@pytest.mark.parametrize("mix", ["140*0:1+3:40+1:70+150*0:9+1:3+4:100", "3:9+33*0:1+1:1"])
def test_sequences_are_found_anywhere_in_a_large_batch(device, small_card, mix):
    solve(step(mix), joined(SHORT, LONG), device, small_card)


@pytest.mark.parametrize("kv_quant", ["q8_0/q4_0", "none/fp8_e4m3"])
def test_plain_triton_on_a_quantized_cache(device, small_card, kv_quant):
    solve(step("1:100+21:70", kv_quant=kv_quant, head_dim=96), joined(SHORT, LONG), device, small_card)


WIDE_MIX = "9*1:~700+301:301+0:5+2:2900+1:1+190:1400+5:3+3*1:131"


@pytest.fixture
def card(small_card):
    return dataclasses.replace(small_card, multiprocessors=24)


def solve_by_default(problem, card):
    solve(problem, ATTENTION.default_configs(problem, card)[0], "cuda", card)


@ON_GPU
@pytest.mark.ragged
@pytest.mark.parametrize("kv_quant", ["none", "q8_0"])
@pytest.mark.parametrize("features", FEATURES.values(), ids=FEATURES)
def test_gluon_with_each_feature(card, features, kv_quant):
    solve_by_default(step(WIDE_MIX, head_dim=128, kv_quant=kv_quant, **features), card)


@ON_GPU
@pytest.mark.parametrize("kv_quant", [*KV_FORMATS, "q8_0/q4_0"])
def test_gluon_in_each_format(card, kv_quant):
    solve_by_default(step(WIDE_MIX, head_dim=128, heads=14, kv_quant=kv_quant), card)


@ON_GPU
@pytest.mark.ragged
@pytest.mark.parametrize("kv_quant", ["none", "q8_0/q4_0"])
@pytest.mark.parametrize("head_dim", [64, 256, 512])
def test_gluon_at_each_head_size(card, head_dim, kv_quant):
    solve_by_default(step(WIDE_MIX, head_dim=head_dim, heads=16, kv_quant=kv_quant), card)


@ON_GPU
@pytest.mark.parametrize("long", [sm90(), sm90(128, 64, 4)], ids=["two stages", "four stages"])
def test_the_hopper_kernel_alone_splits_a_short_turn(card, long):
    solve(step("60:9000+1:50", heads=8), joined(None, long), "cuda", card)


def scratch_bytes(value):
    if isinstance(value, Scratch):
        return {id(value): value.numel * value.dtype.itemsize}
    return (
        {key: size for each in value for key, size in scratch_bytes(each).items()} if isinstance(value, tuple) else {}
    )


def test_launches_and_scratch_do_not_grow_with_the_batch_or_the_bounds():
    shapes = []
    for problem in (step("1:50+20:20"), step("900*1:~3000+8000:100000", seqlen=2**20)):
        plan = ATTENTION.plan(
            problem, joined(SHORT, LONG), ATTENTION.make_inputs(problem, "meta", 0), target_named("sm86")
        )
        scratch = scratch_bytes(tuple(tuple(launch.arguments.values()) for launch in plan))
        shapes.append(([launch.grid for launch in plan], sum(scratch.values())))
    assert shapes[0] == shapes[1]
    assert len(shapes[0][0]) == 3


@ON_GPU
@pytest.mark.ragged
@pytest.mark.parametrize("room", [2**28, 2**21], ids=["all staged", "some staged"])
@pytest.mark.parametrize(
    "features",
    [{}, {"window": [1500, 0], "page_size": 1}, {"kv_quant": "none", "page_size": 1}],
    ids=["causal", "window", "16 bits"],
)
def test_heads_that_find_no_room_are_read_from_their_pages(monkeypatch, card, features, room):
    monkeypatch.setattr("autotune_kernels.attention.sm90.paged.launch.STAGING_BYTES", room)
    problem = step("1:90+1100:1101+40:700+900:2777", heads=8, head_dim=128, **{"kv_quant": "q8_0/q4_0", **features})
    solve(problem, joined(None, sm90(staged_reads=8)), "cuda", card)


@ON_GPU
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("rise", [3.0, 400.0], ids=["slowly", "past what a float holds"])
def test_scores_may_rise_from_tile_to_tile(card, dtype, rise):
    """The Hopper consumers weigh a tile by an earlier maximum."""
    problem = step("700:1500", head_dim=128, dtype=dtype, page_size=2048)
    call = ATTENTION.make_inputs(problem, "cuda", 0)
    call.q[..., 0] = 16
    call.k[0, :1500, :, 0] = (torch.arange(1500, device="cuda") // 128 * rise)[:, None]
    assert_solves(problem, ATTENTION.default_configs(problem, card)[0], call, card)
