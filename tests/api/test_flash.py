"""flash-attn 2's three functions and `append_kv`, held to PyTorch's SDPA."""

import inspect
import itertools
import json

import pytest
import torch

import autotune
from tests.kernels.oracle import assert_attention, assert_within_tolerance, int32, randn

SHARED = "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0"
TAIL = "alibi_slopes=None, deterministic=False, return_attn_probs=False"


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("flash_attn_func", f"q, k, v, dropout_p=0.0, {SHARED}, {TAIL}"),
        (
            "flash_attn_varlen_func",
            f"q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, {SHARED}, {TAIL}, "
            "block_table=None",
        ),
        (
            "flash_attn_with_kvcache",
            "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
            f"cache_batch_idx=None, cache_leftpad=None, block_table=None, {SHARED}, rotary_interleaved=True, "
            "alibi_slopes=None, num_splits=0, return_softmax_lse=False",
        ),
    ],
)
def test_the_positional_parameters_are_flash_attns(name, parameters):
    own = inspect.signature(getattr(autotune, name)).parameters.values()
    positional = (each.replace(annotation=each.empty) for each in own if each.kind != each.KEYWORD_ONLY)
    assert ", ".join(map(str, positional)) == parameters


@pytest.mark.parametrize("slopes_shape", [(2,), (2, 2)])
def test_alibi_sinks_and_a_window_on_both_sides(device, slopes_shape):
    q, (k, v) = randn(2, 18, 2, 32, device=device), randn(2, 2, 25, 1, 32, device=device)
    features = {
        "alibi_slopes": torch.rand(slopes_shape, device=device),
        "sinks": randn(2, device=device),
        "window_size": [6, 2],
        "softmax_scale": 0.3,
    }
    assert_attention(autotune.flash_attn_func(q, k, v, **features), q, k, v, **features)


def test_softcap_and_the_log_sum_exp(device):
    q, k, v = randn(3, 1, 20, 2, 32, device=device)
    out, lse, probabilities = autotune.flash_attn_func(q, k, v, softcap=1.5, return_attn_probs=True)

    def scores(dtype):
        return 1.5 * torch.tanh(torch.einsum("bqhd,bkhd->bhqk", q.to(dtype), k.to(dtype)) / 32**0.5 / 1.5)

    torch.testing.assert_close(lse, scores(torch.float32).logsumexp(-1), atol=2e-3, rtol=0)
    assert_within_tolerance(out, lambda dtype: torch.einsum("bhqk,bkhd->bqhd", scores(dtype).softmax(-1), v.to(dtype)))
    assert probabilities.numel() == 0


@pytest.mark.ragged
def test_a_packed_batch_of_prefill_and_decode(device):
    q_lens, k_lens, used = [20, 1, 0, 3], [20, 33, 4, 9], [20, 30, 4, 2]
    q, (k, v) = randn(sum(q_lens), 2, 32, device=device), randn(2, sum(k_lens), 1, 32, device=device)
    cu_q, cu_k = (int32([0, *itertools.accumulate(lengths)], device) for lengths in (q_lens, k_lens))
    given = torch.empty_like(q)
    out, lse, _ = autotune.flash_attn_varlen_func(
        *(q, k, v, cu_q, cu_k, 20, torch.tensor(33)),
        causal=True,
        return_attn_probs=True,
        seqused_k=int32(used, device),
        out=given,
    )
    assert out is given
    assert lse.shape == (2, 24)
    for own, queries, keys, values, count in zip(
        out.split(q_lens), q.split(q_lens), k.split(k_lens), v.split(k_lens), used, strict=True
    ):
        assert_attention(own, queries, keys[:count], values[:count], causal=True)


@pytest.mark.ragged
@pytest.mark.parametrize("lengths_from", ["cu_seqlens_k", "seqused_k"])
def test_a_serving_engines_step_on_its_own_pool(device, lengths_from):
    k_pool, v_pool = (autotune.QuantizedKV.zeros((4, 16, 1, 32), name, device) for name in ("q8_0", "q4_0"))
    table = int32([[3, 0], [2, -1]], device)
    slots = torch.tensor([*range(48, 64), 0, 1, -1, 32, 33, 34], device=device)
    k, v = randn(2, 22, 1, 32, device=device)
    autotune.append_kv(k_pool, v_pool, k, v, slots)
    assert not k_pool.dequantize()[1].any()

    q = randn(19, 2, 32, device=device)
    cu_k, used = (
        (int32([0, 18, 21], device), None) if lengths_from == "cu_seqlens_k" else (None, int32([18, 3], device))
    )
    out = autotune.flash_attn_varlen_func(
        q, k_pool, v_pool, int32([0, 18, 19], device), cu_k, 18, 1000, causal=True, block_table=table, seqused_k=used
    )
    k, v = autotune.quantize_kv(k, "q8_0"), autotune.quantize_kv(v, "q4_0")
    assert_attention(out[:18], q[:18], k[:18], v[:18], causal=True)
    assert_attention(out[18:], q[18:], k[19:], v[19:], causal=True)


@pytest.mark.ragged
def test_batch_indices_and_left_padding(device):
    (q, new_k, new_v), (k, v) = randn(3, 2, 3, 1, 32, device=device), randn(2, 3, 40, 1, 32, device=device)
    lengths, rows, padding = int32([[30, 2, 11], [6, 0, 0]], device).T  # none of them is contiguous
    out = autotune.flash_attn_with_kvcache(
        q, k, v, new_k, new_v, cache_seqlens=lengths, cache_batch_idx=rows, cache_leftpad=padding, causal=True
    )
    assert torch.equal(k[2, 30:33], new_k[0])
    assert lengths.tolist() == [30, 6]
    assert_attention(out[0], q[0], k[2, 11:33], v[2, 11:33], causal=True)
    assert_attention(out[1], q[1], k[0, :9], v[0, :9], causal=True)


def rotated(values, angles, interleaved):
    """Turns the first 16 channels, as pairs, by [tokens, 8] angles."""
    values = values.float().clone()
    first, second = (slice(0, 16, 2), slice(1, 16, 2)) if interleaved else (slice(0, 8), slice(8, 16))
    turned = torch.complex(values[..., first], values[..., second]) * torch.complex(angles.cos(), angles.sin())[:, None]
    values[..., first], values[..., second] = turned.real, turned.imag
    return values.half()


@pytest.mark.parametrize(("interleaved", "causal"), [(True, True), (False, False)])
def test_rotary_on_append(device, interleaved, causal):
    (q, new_k, new_v), (k, v) = randn(3, 1, 3, 1, 32, device=device), randn(2, 1, 16, 1, 32, device=device)
    angles, original_q = 6 * torch.rand(16, 8, device=device), q.clone()
    out = autotune.flash_attn_with_kvcache(
        q, k, v, new_k, new_v, angles.cos(), angles.sin(), 5, causal=causal, rotary_interleaved=interleaved
    )
    torch.testing.assert_close(k[:, 5:8], rotated(new_k, angles[5:8], interleaved))
    assert torch.equal(q, original_q)
    q_angles = angles[5:8] if causal else angles[5:6]
    assert_attention(out, rotated(q, q_angles, interleaved), k[:, :8], v[:, :8], causal=causal)


def test_max_seqlen_is_what_the_config_is_chosen_and_recorded_for(device, tmp_path):
    q, (k, v) = randn(1, 1, 2, 32, device=device), randn(2, 1, 4096, 1, 32, device=device)
    with autotune.record(tmp_path / "calls.jsonl"):
        for _ in range(2):
            out = autotune.flash_attn_with_kvcache(q, k, v, cache_seqlens=9, max_seqlen=32)
    assert_attention(out, q, k[:, :9], v[:, :9])
    recorded = json.loads((tmp_path / "calls.jsonl").read_text())
    assert (recorded["problem"]["seqlen"], recorded["calls"]) == (32, 2)


@pytest.mark.parametrize(("batch", "q_len", "seqlen"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_tensors(device, batch, q_len, seqlen):
    q, (k, v) = randn(batch, q_len, 2, 32, device=device), randn(2, batch, seqlen, 1, 32, device=device)
    for _ in range(2):
        out, lse, _ = autotune.flash_attn_func(q, k, v, return_attn_probs=True)
        assert torch.equal(out, torch.zeros_like(q))
        assert torch.equal(lse, torch.full((batch, 2, q_len), torch.inf, device=device))
    assert torch.equal(autotune.flash_attn_with_kvcache(q, k, v), torch.zeros_like(q))
    cu_q, cu_k = (int32([size * row for row in range(batch + 1)], device) for size in (q_len, seqlen))
    packed = [part.flatten(0, 1) for part in (q, k, v)]
    assert torch.equal(autotune.flash_attn_varlen_func(*packed, cu_q, cu_k, q_len, seqlen), torch.zeros_like(packed[0]))


def test_an_append_without_queries_and_queries_without_an_append(device):
    (q, new_k, new_v), (k, v) = randn(3, 1, 1, 1, 32, device=device), randn(2, 1, 16, 1, 32, device=device)
    assert autotune.flash_attn_with_kvcache(q[:, :0], k, v, new_k, new_v, cache_seqlens=4).shape == (1, 0, 1, 32)
    assert torch.equal(v[:, 4:5], new_v)
    out = autotune.flash_attn_with_kvcache(q, k, v, new_k[:, :0], new_v[:, :0], cache_seqlens=5)
    assert_attention(out, q, k[:, :5], v[:, :5])


@pytest.mark.filterwarnings("ignore:autotune runs its slow")
def test_a_block_table_without_pages_takes_no_append(device, monkeypatch):
    monkeypatch.setattr("autotune.dispatch.preparing.HAS_TRITON", False)
    q, pool = randn(1, 1, 1, 32, device=device), torch.zeros(1, 16, 1, 32, dtype=torch.float16, device=device)
    out = autotune.flash_attn_with_kvcache(
        q, pool, pool, q, q, cache_seqlens=int32([0], device), block_table=int32([[]], device)
    )
    assert (out.isnan().all(), pool.any()) == (True, False)
    assert not pool.any()


def test_cpu_tensors_get_the_reference_and_one_warning(monkeypatch):
    monkeypatch.setattr("autotune.dispatch.preparing.HAS_TRITON", False)
    (q, new_k, new_v), (k, v) = randn(3, 1, 1, 1, 32, device="cpu"), randn(2, 1, 16, 1, 32, device="cpu")
    before = autotune.stats()
    with pytest.warns(RuntimeWarning, match="PyTorch reference on cpu") as warned:
        outs = [autotune.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=4) for _ in range(2)]
    assert len(warned) == 1
    assert torch.equal(k[:, 4:5], new_k)
    assert_attention(outs[1], q, k[:, :5], v[:, :5])
    assert autotune.stats() == before | {"reference": before["reference"] + 2}


def test_importing_autotune_imports_no_torch_and_calling_it_no_tuner(run_compiling):
    script = """
import sys
import autotune
assert "torch" not in sys.modules
sys.modules["triton"] = None  # as on macOS
import torch
q = torch.ones(1, 2, 1, 16, dtype=torch.float16)
assert torch.equal(autotune.flash_attn_func(q, q, q), q)
assert not {"optuna", "typer"} & sys.modules.keys()
print(all(hasattr(autotune, name) for name in ("warmup", "stats", "int8_attention")), hasattr(autotune, "nothing"))
"""
    assert run_compiling("-c", script) == "True False\n"


def test_warmup_without_a_gpu_says_so_and_still_checks_its_workload():
    with pytest.warns(RuntimeWarning, match="nothing to compile"):
        autotune.warmup("gemma3-12b", "cpu")
    with pytest.raises(autotune.InvalidInputError, match=r"missing\.toml"):
        autotune.warmup(["default", "missing.toml"], "cpu")


@pytest.mark.parametrize(
    ("workload", "device", "cause"),
    [([], "cpu", "workload"), (None, "cpu", "workload"), ([3], "cpu", "workload"), ("default", "gpu", "device")],
)
def test_warmup_names_a_bad_argument(workload, device, cause):
    with pytest.raises(autotune.InvalidInputError, match=f"{cause} must"):
        autotune.warmup(workload, device)
