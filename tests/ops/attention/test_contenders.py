"""Each contender is given the same problem as the reference."""

import sys
import types

import pytest
import torch

from autotune.bench.contenders import contenders_of
from autotune.ops.attention import fa3, pytorch_peers
from autotune_kernels.attention.op import ATTENTION
from tests.bench.conftest import problem_with


def assert_right(bind, problem, device):
    call = ATTENTION.make_inputs(problem, device, 0)
    check = ATTENTION.checker(problem, call)
    runner = bind(problem, call)
    call.out.copy_(runner.unpack(runner.run()))
    assert check().passed


PEER_CASES = [
    {},
    {"causal": False},
    {"q_len": 1},
    {"q_len": 1, "window": [7, 0]},
    {"q_len": 1, "min_seqlen": 3},
    {"q_len": 20, "window": [7, 0]},
    {"q_len": 20},
    {"q_len": 20, "varlen": True},
    {"min_seqlen": 3, "varlen": True},
    {"min_seqlen": 3, "varlen": True, "causal": False},
]


@pytest.mark.parametrize("fields", [*PEER_CASES, {"bias": "mask"}, {"min_seqlen": 3}], ids=str)
@pytest.mark.parametrize("takes_groups", [True, False])
def test_sdpa_is_given_the_same_problem(fields, takes_groups, device):
    def bind(problem, call):
        batch = pytorch_peers.PaddedBatch.of(problem, call)
        return pytorch_peers._sdpa(pytorch_peers.SDPBackend.MATH, batch, call, takes_groups=takes_groups)

    assert_right(bind, problem_with(**fields), device)


@pytest.mark.gpu
@pytest.mark.parametrize("fields", PEER_CASES, ids=str)
@pytest.mark.parametrize("peer", [pytorch_peers.flash, pytorch_peers.efficient])
def test_the_fused_back_ends_are_given_the_same_problem(peer, fields):
    assert_right(peer, problem_with(**fields), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("fields", [{}, {"q_len": 20, "min_seqlen": 20, "softcap": True, "bias": "alibi"}], ids=str)
def test_flex_attention_is_given_the_same_problem(fields):
    assert_right(pytorch_peers.flex, problem_with(**fields), "cuda")


def test_the_fa3_package_is_used_where_it_is_installed(monkeypatch, device):
    def flash_attn_func(q, k, v, softmax_scale, causal, window_size, softcap, num_splits):
        assert num_splits == 0
        heads_first = (part.transpose(1, 2).float() for part in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, is_causal=causal, scale=softmax_scale, enable_gqa=True
        )
        return out.transpose(1, 2), None

    monkeypatch.setitem(sys.modules, "flash_attn_interface", types.SimpleNamespace(flash_attn_func=flash_attn_func))
    assert_right(fa3.forms()[0], problem_with(), device)


def test_fa3_is_given_a_ragged_cache_with_no_nan_in_its_unused_slots(monkeypatch, device):
    def flash_attn_with_kvcache(q, k, v, cache_seqlens, softmax_scale, **_):
        seen = torch.arange(k.shape[1], device=device) < cache_seqlens[:, None, None, None]
        heads_first = (part.transpose(1, 2).float() for part in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(
            *heads_first, seen, scale=softmax_scale, enable_gqa=True
        ).transpose(1, 2)

    package = types.SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", package)
    assert_right(fa3.forms()[0], problem_with(q_len=1, min_seqlen=3), device)


def test_a_file_that_is_no_fa3_library_is_refused(tmp_path):
    with pytest.raises(ValueError, match="there is no file"):
        fa3.load_library(tmp_path / "missing.so")
    (tmp_path / "text.so").write_text("not a library")
    with pytest.raises(ValueError, match="cannot load"):
        fa3.load_library(tmp_path / "text.so")


def test_a_given_config_runs_as_a_contender(track):
    problem = problem_with()
    ours = contenders_of(ATTENTION, track.gpu)
    assert_right(ours.with_config(ours.default_config(problem)), problem, track.device.type)
