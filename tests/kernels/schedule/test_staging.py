"""A call whose K and V do not fit the scratch takes several launches, which reuse it."""

import dataclasses

import pytest
import torch

from autotune.devices import local_gpu
from autotune.dispatch.preparing import gpu_of
from autotune_kernels.attention.common.staging import stage_kv
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule import tiling
from tests.kernels.solving import assert_solves


def assert_solves_two_heads_at_a_time(monkeypatch, problem, config, call, target):
    """For an odd number of KV heads, so that the last launch is smaller than the others."""
    head_bytes = 2 * tiling.staged_tokens(problem) * (problem.head_dim + problem.v_head_dim)
    monkeypatch.setattr(tiling, "STAGING_BYTES", 2 * head_bytes)
    stagings = [launch for launch in ATTENTION.plan(problem, config, call, target) if launch.kernel is stage_kv]
    assert [launch.arguments["first_head"] for launch in stagings] == [*range(0, problem.batch * problem.kv_heads, 2)]
    assert_solves(problem, config, call, target)


CACHES = {"codes": {"kv_quant": "q8_0"}, "ragged pages": {"page_size": 16, "min_seqlen": 1}}


@pytest.mark.parametrize("num_splits", [1, 2])
@pytest.mark.parametrize("cache", CACHES)
def test_portable(monkeypatch, device, cache, num_splits):
    sizes = {"batch": 3, "heads": 2, "kv_heads": 1, "head_dim": 32, "q_len": 18, "seqlen": 150}
    problem = AttentionProblem.from_fields(sizes | CACHES[cache])
    target = gpu_of(torch.device(device, 0)).target
    config = next(each for each in ATTENTION.default_configs(problem, target) if each["variant"] == "portable")
    call = dataclasses.replace(ATTENTION.make_inputs(problem, device, 0), num_splits=num_splits)
    assert_solves_two_heads_at_a_time(monkeypatch, problem, config | {"staged": True}, call, target)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("num_splits", [1, 2])
@pytest.mark.parametrize("cache", CACHES)
def test_hopper(monkeypatch, cache, num_splits):
    target = local_gpu(0).target
    if target.capability != 90:
        pytest.skip("needs an sm90 GPU")
    sizes = {"batch": 3, "heads": 6, "kv_heads": 3, "head_dim": 128, "q_len": 515, "seqlen": 1301}
    problem = AttentionProblem.from_fields(sizes | CACHES[cache])
    config = next(each for each in ATTENTION.default_configs(problem, target) if each["variant"] == "sm90")
    call = dataclasses.replace(ATTENTION.make_inputs(problem, "cuda", 0), num_splits=num_splits)
    assert_solves_two_heads_at_a_time(monkeypatch, problem, config, call, target)
