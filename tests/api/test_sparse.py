"""`indices=`, against plain attention over the keys that each query should be left with."""

import json

import pytest
import torch

import autotune
from tests.kernels.oracle import assert_attention, int32, randn

FAR = 2**31 - 1


def assert_attends_to(out, q, k, v, slots):
    """`slots` are for each token of one sequence."""
    for token, own in enumerate(slots):
        if own:
            assert_attention(out[token : token + 1], q[token : token + 1], k[own], v[own])
        else:
            assert not out[token].any()


@pytest.mark.ragged
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("kv_quant", ["none", "q8_0"])
def test_only_listed_slots_within_the_sequence_count(device, kv_quant, dtype):
    q, caches = randn(2, 4, 2, 64, device=device).transpose(1, 2), randn(2, 2, 37, 2, 64, device=device)
    caches[:, 0, 20:] = torch.nan if kv_quant == "none" else 0
    k, v = caches if kv_quant == "none" else (autotune.quantize_kv(part, kv_quant) for part in caches)
    listed = [[[7, -1, 19, 20, 0], [-1, -5, 37, FAR, -FAR]], [[36, 3, 3, 64, 12], [5, 4, 3, 2, 1]]]
    indices = torch.tensor(listed, dtype=dtype, device=device)
    out, lse = autotune.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=int32([20, 37], device), indices=indices, return_softmax_lse=True
    )
    assert_attends_to(out[0], q[0], k[0], v[0], [[7, 19, 0], []])
    assert_attends_to(out[1], q[1], k[1], v[1], [[36, 3, 3, 12], [5, 4, 3, 2, 1]])
    assert lse.shape == (2, 4, 2)
    assert lse.isinf().all(1).tolist() == [[False, True], [False, False]]


@pytest.mark.ragged
def test_slots_count_through_the_block_table_and_meet_the_mask(device):
    q, (k, v) = randn(1, 3, 2, 32, device=device), randn(2, 5, 12, 1, 32, device=device)
    new = randn(2, 1, 3, 1, 32, device=device)
    table, indices = int32([[4, 1, -1, 2]], device), int32([[[39, 38, 37, 30, 13, 12, 11]] * 3], device)
    out = autotune.flash_attn_with_kvcache(
        q, k, v, *new, cache_seqlens=37, block_table=table, causal=True, window_size=(26, 0), indices=indices
    )
    keys, values = (pool[[4, 1, 0, 2]].flatten(0, 1) for pool in (k, v))
    assert torch.equal(keys[37:40], new[0, 0])
    assert_attends_to(out[0], q[0], keys, values, [[37, 13, 12, 11], [38, 37, 13, 12], [39, 38, 37, 13]])


def test_one_row_of_the_cache_serves_as_a_pool_of_slots(device):
    q, pool = randn(2, 1, 4, 320, device=device), randn(6, 16, 1, 320, device=device)
    k = pool.view(1, -1, 1, 320).expand(2, -1, -1, -1)
    out = autotune.flash_attn_with_kvcache(q, k, k[..., :256], indices=int32([[[95, 17]], [[96, 2]]], device))
    assert_attends_to(out[0], q[0], k[0], k[0, ..., :256], [[95, 17]])
    assert_attends_to(out[1], q[1], k[0], k[0, ..., :256], [[2]])


@pytest.mark.parametrize("kv_quant", ["none", "fp8_e4m3"])
def test_a_shared_pool_is_recorded_at_its_own_size(device, kv_quant, tmp_path):
    q, rows = randn(3, 1, 4, 320, device=device), randn(1, 96, 1, 320, device=device)
    flat, pool = (
        each if kv_quant == "none" else autotune.quantize_kv(each, kv_quant)
        for each in (rows, rows.view(6, 16, 1, 320))
    )
    table, listed = int32(list(range(6)), device).expand(3, -1), [[[95, 17]], [[40, 2]], [[0, 64]]]
    with autotune.record(tmp_path / "calls.jsonl"):
        out = autotune.flash_attn_with_kvcache(
            q, pool, pool[..., :256], block_table=table, indices=int32(listed, device)
        )
    for sequence, slots in enumerate(listed):
        assert_attends_to(out[sequence], q[sequence], flat[0], flat[0][..., :256], slots)
    problem = json.loads((tmp_path / "calls.jsonl").read_text())["problem"]
    assert problem["batch"] * problem["seqlen"] == 96


def test_padding_is_not_listed_and_an_overrun_is_nan(device):
    q, (k, v) = randn(2, 1, 2, 32, device=device), randn(2, 3, 9, 1, 32, device=device)
    places = {"cache_batch_idx": [2, 0], "cache_leftpad": [4, 0], "cache_seqlens": [8, 10]}
    places = {name: int32(values, device) for name, values in places.items()}
    out = autotune.flash_attn_with_kvcache(q, k, v, **places, indices=int32([[[3, 4, 7]]] * 2, device))
    assert_attends_to(out[0], q[0], k[2], v[2], [[4, 7]])
    assert out[1].isnan().all()


@pytest.mark.parametrize(("pages", "top_k"), [(0, 2), (1, 0)])
def test_an_overrun_is_nan_with_nothing_to_read(device, pages, top_k):
    q, k = randn(2, 1, 2, 32, device=device), randn(2, 4, 1, 32, device=device)
    table, indices = int32([[0], [1]], device)[:, :pages], int32([[[0, 1]]] * 2, device)[..., :top_k]
    lengths = int32([4 * pages, 4 * pages + 1], device)
    out = autotune.flash_attn_with_kvcache(q, k, k, cache_seqlens=lengths, block_table=table, indices=indices)
    assert not out[0].any()
    assert out[1].isnan().all()


def test_lists_of_any_length(device):
    q, (k, v) = randn(1, 1, 2, 32, device=device), randn(2, 1, 50, 1, 32, device=device)
    indices = torch.full((1, 1, 2500), -1, dtype=torch.int32, device=device)
    indices[..., [5, 2047, 2048, 2499]] = int32([9, 40, 1, 33], device)
    out = autotune.flash_attn_with_kvcache(q, k, v, cache_seqlens=50, indices=indices)
    assert_attends_to(out[0], q[0], k[0], v[0], [[9, 40, 1, 33]])
    assert not autotune.flash_attn_with_kvcache(q, k, v, cache_seqlens=50, indices=indices[..., :0]).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, indices: {"indices": indices.float()}, "indices must be torch.int32 or torch.int64"),
        (lambda q, indices: {"indices": indices[0]}, r"indices must be \[batch, q_len, top_k\]"),
        (lambda q, indices: {"indices": indices[:, :1]}, r"indices must have shape \(2, 3, 4\)"),
        (lambda q, indices: {"alibi_slopes": q.new_ones(2).float()}, "do not go with alibi_slopes"),
        (lambda q, indices: {"out": q.new_empty(2, 4, 2, 32)[:, :3]}, "out needs evenly spaced tokens"),
    ],
)
def test_bad_input(device, change, message):
    q, k = randn(2, 3, 2, 32, device=device), randn(2, 9, 1, 32, device=device)
    indices = torch.zeros(2, 3, 4, dtype=torch.int32, device=device)
    with pytest.raises(autotune.AutotuneError, match=message):
        autotune.flash_attn_with_kvcache(q, k, k, **{"indices": indices} | change(q, indices))
