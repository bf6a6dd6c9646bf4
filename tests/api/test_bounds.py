"""A bound on the lengths only picks a config, and a sequence with no room says so."""

import pytest
import torch

import autotune
from tests.kernels.oracle import assert_attention, int32, randn

QUERIES, KEYS = [0, 3, 43, 44], [0, 70, 120, 125]


@pytest.mark.ragged
@pytest.mark.parametrize("kv_quant", ["none", "q8_0"])
@pytest.mark.parametrize(("max_q", "max_k"), [(1, 70), (20, 70), (40, 9), (1, 0)])
def test_packed_sequences_may_be_longer_than_their_bounds(device, max_q, max_k, kv_quant):
    q, k, v = randn(44, 16, 32, device=device), randn(125, 1, 32, device=device), randn(125, 1, 32, device=device)
    if kv_quant != "none":
        k, v = (autotune.quantize_kv(part, kv_quant) for part in (k, v))
    out = autotune.flash_attn_varlen_func(q, k, v, int32(QUERIES, device), int32(KEYS, device), max_q, max_k)
    for index in range(3):
        rows, keys = slice(*QUERIES[index : index + 2]), slice(*KEYS[index : index + 2])
        assert_attention(out[rows], q[rows], k[keys], v[keys])


@pytest.mark.ragged
@pytest.mark.parametrize(("q_len", "kv_quant"), [(1, "none"), (20, "none"), (20, "q8_0")])
def test_a_cache_may_hold_more_than_max_seqlen(device, q_len, kv_quant):
    q, (k, v) = randn(2, q_len, 16, 32, device=device), randn(2, 2, 100, 1, 32, device=device)
    if kv_quant != "none":  # so many rows are staged, in scratch of the bound's size
        k, v = (autotune.quantize_kv(part, kv_quant) for part in (k, v))
    lengths = [30, 90]
    out = autotune.flash_attn_with_kvcache(q, k, v, cache_seqlens=int32(lengths, device), causal=True, max_seqlen=32)
    for index, length in enumerate(lengths):
        assert_attention(out[index], q[index], k[index, :length], v[index, :length], causal=True)


def test_int8_sequences_may_be_longer_than_max_seqlen(device):
    qkv = torch.randint(-60, 60, (70, 1, 3, 32), dtype=torch.int8, device=device)
    low, true = (autotune.int8_attention(qkv, int32([0, 50, 70], device), bound, 1e-4, 0.01) for bound in (20, 50))
    torch.testing.assert_close(low, true, atol=2 / 127 * 0.6, rtol=0)  # probabilities are rounded to 127ths


@pytest.mark.ragged
@pytest.mark.parametrize("kv_quant", ["none", "q8_0"])
@pytest.mark.parametrize(
    ("q_len", "capacity"),
    [
        (1, 64),
        (20, 64),
        pytest.param(1, 4096, marks=pytest.mark.gpu),
        pytest.param(40, 4096, marks=pytest.mark.gpu),
        pytest.param(300, 4096, marks=pytest.mark.gpu),
    ],
)
def test_an_append_past_the_capacity_gives_nan_for_that_sequence_alone(device, q_len, capacity, kv_quant):
    heads = 8 if capacity > 64 else 1
    pools = list(randn(2, 4, capacity, heads, 128, device=device))
    if kv_quant != "none":
        pools = [autotune.quantize_kv(pool, kv_quant) for pool in pools]
    neighbours = [pool[3].clone() if kv_quant == "none" else pool[3].dequantize() for pool in pools]
    q, (k, v) = randn(3, q_len, 4 * heads, 128, device=device), randn(2, 3, q_len, heads, 128, device=device)
    lengths = [capacity - q_len, 7, capacity - q_len + 1]
    out = autotune.flash_attn_with_kvcache(
        q, pools[0][:3], pools[1][:3], k, v, cache_seqlens=int32(lengths, device), causal=True
    )
    assert out[2].isnan().all()
    for index in (0, 1):
        keys, values = (pool[index, : lengths[index] + q_len] for pool in pools)
        assert_attention(out[index], q[index], keys, values, causal=True)
    for pool, before in zip(pools, neighbours, strict=True):
        assert torch.equal(pool[3] if kv_quant == "none" else pool[3].dequantize(), before)


def test_a_packed_sequence_that_claims_its_neighbours_keys_is_nan(device):
    q, (k, v) = randn(2, 1, 32, device=device), randn(2, 20, 1, 32, device=device)
    starts, used = int32([0, 10, 20], device), int32([7, 15], device)
    out = autotune.flash_attn_varlen_func(q, k, v, int32([0, 1, 2], device), starts, 1, 10, seqused_k=used)
    assert_attention(out[:1], q[:1], k[:7], v[:7])
    assert out[1].isnan().all()
