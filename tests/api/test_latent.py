"""MLA through the public functions: V is a view of K's first columns."""

import json

import pytest
import torch

import autotune
from tests.kernels.oracle import assert_attention, randn


def cache_of(values, kv_quant):
    return values if kv_quant == "none" else autotune.quantize_kv(values, kv_quant)


@pytest.mark.parametrize("kv_quant", ["none", "fp8_e4m3", "q8_0"])
def test_a_view_and_a_lookalike_each_get_their_own_problem(device, kv_quant, tmp_path):
    q = randn(1, 1, 4, 320, device=device)
    k, other = (cache_of(each, kv_quant) for each in randn(2, 1, 40, 1, 320, device=device))
    with autotune.record(tmp_path / "calls.jsonl"):
        for source in (k, other, k, other, other):
            assert_attention(
                autotune.flash_attn_with_kvcache(q, k, source[..., :256])[0], q[0], k[0], source[0][..., :256]
            )
    calls = [json.loads(line) for line in (tmp_path / "calls.jsonl").read_text().splitlines()]
    assert {call["problem"].get("latent", False): call["calls"] for call in calls} == {True: 2, False: 3}


@pytest.mark.parametrize("kv_quant", ["fp8_e5m2", "q8_0", "q4_0", "iq4_nl"])
def test_columns_of_a_quantized_cache_are_views(device, kv_quant):
    cache, new = autotune.QuantizedKV.zeros((2, 8, 1, 96), kv_quant, device), randn(1, 1, 96, device=device)
    autotune.append_kv(
        cache[..., :64], cache[..., 64:], new[..., :64], new[..., 64:], torch.tensor([11], device=device)
    )
    assert torch.equal(cache.dequantize()[1, 3], autotune.quantize_kv(new, kv_quant).dequantize()[0])
    assert torch.equal(cache[..., 32:].dequantize(), cache.dequantize()[..., 32:])


def test_rows_are_cut_only_where_they_can_be():
    with pytest.raises(IndexError, match="at multiples of 32"):
        autotune.QuantizedKV.zeros((4, 64), "q8_0")[..., :48]
    with pytest.raises(autotune.InvalidInputError, match="q4_1 cannot be cut"):
        autotune.QuantizedKV.zeros((4, 64), "q4_1")[..., :32]


def test_an_append_writes_the_latent_once(device):
    q, cache, new = (randn(1, tokens, heads, 320, device=device) for tokens, heads in ((1, 4), (8, 1), (1, 1)))
    call = (q, cache, cache[..., :256], new, new[..., :256])
    out = autotune.flash_attn_with_kvcache(*call, cache_seqlens=7)
    assert torch.equal(cache[:, 7:], new)
    assert_attention(out[0], q[0], cache[0], cache[0, ..., :256])


@pytest.mark.parametrize(("k_dim", "v_dim"), [(320, 256), (192, 128), (256, 256)])
def test_no_view_of_k_takes_rotary(device, k_dim, v_dim):
    q, (cache, other) = randn(1, 1, 1, k_dim, device=device), randn(2, 1, 8, 1, k_dim, device=device)
    rest = (q, q[..., :v_dim], *randn(2, 8, 32, device=device), 7)
    autotune.flash_attn_with_kvcache(q, cache, other[..., :v_dim], *rest)
    with pytest.raises(autotune.UnsupportedError, match="would turn v_cache too"):
        autotune.flash_attn_with_kvcache(q, cache, cache[..., :v_dim], *rest)


@pytest.mark.parametrize("add_head", [lambda rows: rows.unsqueeze(2), lambda rows: rows.view(1, 40, 1, -1)])
def test_a_view_that_is_cut_before_it_gets_its_head_is_latent(device, add_head, tmp_path):
    q, cache = randn(1, 1, 4, 320, device=device), randn(1, 40, 320, device=device)
    k, v = add_head(cache), add_head(cache[..., :256])
    with autotune.record(tmp_path / "calls.jsonl"):
        assert_attention(autotune.flash_attn_with_kvcache(q, k, v)[0], q[0], k[0], v[0])
    assert json.loads((tmp_path / "calls.jsonl").read_text())["problem"]["latent"]
