"""The `warp_split` variant, which the interpreter cannot run. Each case is one binary, run at several sizes."""

import dataclasses

import pytest
import torch

from autotune.devices import local_gpu
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.runtime.launching import run_plan
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from tests.kernels.decodes import WARP_SPLIT, config_of
from tests.kernels.padded_pages import assert_reads_only_keys_seen
from tests.kernels.solving import assert_solves

SIZES = [(2, 2, 2), (3, 2, 17), (3, 1, 129), (2, 5, 3), (7, 3, 1300), (2, 16, 256)]
"""(batch, q_len, seqlen): slices with no key or one, rows that see nothing, many tiles, and several tiles of rows."""
CASES = {
    "plain": ((64, 4, 2), {"head_dim": 128, "dtype": "fp16", "heads": 32}),
    "packed": ((128, 4, 2), {"head_dim": 64, "causal": False, "heads": 12, "varlen": True}),
    "pages, sinks": ((32, 2, 3), {"head_dim": 128, "page_size": 1, "sinks": True}),
    "pages, window": ((128, 4, 1), {"head_dim": 128, "page_size": 64, "window": [700, 0], "heads": 6}),
    "score terms": ((128, 2, 1), {"head_dim": 64, "softcap": True, "bias": "alibi", "dtype": "fp16"}),
    "narrow window": ((64, 2, 3), {"head_dim": 64, "window": [15, 9], "causal": False}),
    "wide window": ((32, 2, 2), {"head_dim": 64, "window": [200, 1], "causal": False}),
    "narrower values": ((64, 2, 2), {"head_dim": 128, "v_head_dim": 64, "heads": 10}),
    "wider values": ((64, 4, 1), {"head_dim": 64, "v_head_dim": 128, "page_size": 256, "heads": 2}),
}
"""(block_n, warps, stages), and the problem's fields."""


def problem_of(case, batch, q_len, seqlen, **changes):
    sizes = {"heads": 4, "kv_heads": 2, "batch": batch, "q_len": q_len, "seqlen": seqlen, "min_seqlen": 1}
    return AttentionProblem.from_fields(sizes | CASES[case][1] | changes)


def config_for(case):
    return config_of(WARP_SPLIT | dict(zip(("block_n", "warps", "stages"), CASES[case][0], strict=True)), 2)


@pytest.mark.parametrize("case", CASES)
def test_each_case_is_legal(case):
    assert all(ATTENTION.is_legal(problem_of(case, *sizes), config_for(case), KNOWN_TARGETS["sm86"]) for sizes in SIZES)


@pytest.mark.parametrize(
    "change",
    [{"kv_quant": "q8_0"}, {"kv_quant": "none/q8_0"}, {"head_dim": 96}, {"v_head_dim": 256}, {"bias": "mask"}],
    ids=str,
)
def test_what_it_cannot_read_is_not_legal(change):
    problem = problem_of("plain", 1, 1, 4096, **change)
    assert not ATTENTION.is_legal(problem, config_for("plain"), KNOWN_TARGETS["sm90"])


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("case", CASES)
def test_against_the_reference(case):
    for sizes in SIZES:
        problem = problem_of(case, *sizes)
        call = ATTENTION.make_inputs(problem, "cuda", 0)
        lse = torch.empty(*call.q.shape[:-3], problem.heads, call.q.shape[-3], device="cuda")
        for num_splits in (1, 3):
            call = dataclasses.replace(call, lse=lse, num_splits=num_splits)
            assert_solves(problem, config_for(case), call, local_gpu(0).target)


@pytest.mark.gpu
@pytest.mark.parametrize("highest", [0, 17, 63, 170, 299])
def test_one_slice_may_far_outweigh_the_others(highest):
    problem = problem_of("plain", 2, 1, 300, min_seqlen=300)
    call = dataclasses.replace(ATTENTION.make_inputs(problem, "cuda", 0), num_splits=1)
    call.q[..., 0], call.k[:, highest, :, 0] = 16, 500
    run_plan(ATTENTION.plan(problem, config_for("plain"), call, local_gpu(0).target))
    assert torch.equal(call.out[:, 0], call.v[:, highest].repeat_interleave(problem.group_size, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("softmax_scale", [0.0, -0.1])
def test_a_scale_that_is_not_positive(softmax_scale):
    problem = problem_of("plain", 2, 1, 300)
    call = dataclasses.replace(ATTENTION.make_inputs(problem, "cuda", 0), softmax_scale=softmax_scale)
    assert_solves(problem, config_for("plain"), call, local_gpu(0).target)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("window", [None, [333, 0]], ids=["no window", "window"])
def test_a_tile_that_starts_before_the_first_key_seen_is_masked(window):
    problem = problem_of("pages, window", 1, 2, 1024, window=window)
    assert_reads_only_keys_seen(problem, config_for("pages, window"), local_gpu(0).target)
