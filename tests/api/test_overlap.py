"""An `out` that shares memory with an input gets the result that a separate one does."""

import pytest
import torch

import autotune
from autotune.api import function, warm
from autotune.dispatch import Prepared
from tests.kernels.oracle import int32, randn


@pytest.mark.parametrize("name", ["q", "k", "v", "shifted q"])
def test_out_may_be_an_input(device, name):
    q, k, v = pool = randn(3, 1, 200, 2, 32, device=device)
    expected = autotune.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    out = {"q": q, "k": k, "v": v, "shifted q": pool.view(1, 600, 2, 32)[:, 100:300]}[name]
    autotune.flash_attn_func(q, k, v, causal=True, return_attn_probs=True, out=torch.empty_like(q))
    found = autotune.flash_attn_func(q, k, v, causal=True, return_attn_probs=True, out=out)
    assert found[0] is out
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.fixture
def written(monkeypatch):
    """The address that each launch writes to. Calls warm up as on a GPU, and nothing runs."""
    outputs = []

    def prepare(op, problem, call, tensors, *others):
        place = next(place for place, tensor in enumerate(tensors) if tensor is call.out)
        return Prepared(lambda addresses, sizes=None: outputs.append(addresses[place]), "default", is_reusable=True)

    monkeypatch.setattr(function, "prepare", prepare)
    monkeypatch.setattr(warm.torch_internals, "current_device_getter", lambda: lambda: 0)
    monkeypatch.setattr(function, "runs_kernels", lambda device: True)
    return outputs


def test_a_warm_step_is_judged_by_its_own_tokens(written, monkeypatch):
    pool, (k, v) = randn(64, 2, 32, device="cpu"), randn(2, 4, 16, 1, 32, device="cpu")

    def writes_in_place(tokens, q_start, out_start):
        q, out = pool[q_start : q_start + tokens], pool[out_start : out_start + tokens]
        paged = {"block_table": int32([[0, 1]], "cpu"), "seqused_k": int32([20], "cpu")}
        assert (
            autotune.flash_attn_varlen_func(q, k, v, int32([0, tokens], "cpu"), None, 16, 32, **paged, out=out) is out
        )
        return written[-1] == out.data_ptr()

    assert writes_in_place(12, 0, 12)
    assert not writes_in_place(12, 0, 0)
    monkeypatch.setattr(function.Function, "_run_cold", None)
    for tokens in (9, 12, 16):
        assert writes_in_place(tokens, 0, tokens)
        assert writes_in_place(tokens, tokens, 0)
        assert not writes_in_place(tokens, 0, tokens - 1)
        assert not writes_in_place(tokens, tokens - 1, 0)


def test_a_call_that_is_always_in_place_warms_up(written, monkeypatch):
    q, k, v = randn(3, 1, 8, 2, 32, device="cpu")
    autotune.flash_attn_func(q, k, v, out=q)
    monkeypatch.setattr(function.Function, "_run_cold", None)
    assert autotune.flash_attn_func(q, k, v, out=q) is q
    assert len(written) == 2
    assert q.data_ptr() not in written
