"""Inputs that have broken other attention kernels, through the public functions."""

import dataclasses

import pytest
import torch

import autotune
from autotune.dispatch.preparing import gpu_of
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.runtime.launching import DoesNotFitError, load_plan, run_plan
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from tests.kernels.oracle import assert_attention, assert_within_tolerance, int32, randn

GRID_LIMITS = (2**31 - 1, 65_535, 65_535)


def as_cache(values, kv_quant):
    return values.clone() if kv_quant == "none" else autotune.quantize_kv(values, kv_quant)


def test_a_token_stride_of_2_to_the_30(device):
    q = randn(1, 3, 2, 32, device=device)
    memory = q.new_empty(2 * 2**30 + 256)  # on the CPU, pages that are never touched take no room
    wide_q, k, v, out = (memory.as_strided(q.shape, (0, 2**30, 32, 1), 64 * part) for part in range(4))
    for part in (wide_q, k, v):
        part.copy_(torch.randn_like(q))
    autotune.flash_attn_func(wide_q, k, v, causal=True, out=out)
    assert_attention(out, wide_q.contiguous(), k.contiguous(), v.contiguous(), causal=True)


def test_an_append_to_page_131072(device):
    q, new_k, new_v = randn(3, 1, 1, 8, 128, device=device)
    pool = q.new_empty(131_074, 16, 8, 128)
    k_cache, v_cache = pool[:-1], pool[1:]
    pool[:2], pool[-2:] = 7, randn(2, 16, 8, 128, device=device)
    table, lengths = int32([[131_072]], device), int32([5], device)
    out = autotune.flash_attn_with_kvcache(q, k_cache, v_cache, new_k, new_v, cache_seqlens=lengths, block_table=table)
    assert torch.equal(k_cache[-1, 5], new_k[0, 0])
    assert torch.equal(v_cache[-1, 5], new_v[0, 0])
    assert_attention(out, q, k_cache[-1:, :6], v_cache[-1:, :6])
    assert (pool[:2] == 7).all()


@pytest.mark.parametrize("q_len", [1, 20])
def test_unbounded_counts_go_on_the_first_grid_axis(q_len):
    fields = {"batch": 4096, "heads": 16, "kv_heads": 16, "head_dim": 32, "seqlen": 64, "q_len": q_len}
    problem = AttentionProblem.from_fields(fields)
    call = dataclasses.replace(ATTENTION.make_inputs(problem, "meta", 0), num_splits=2)
    target = KNOWN_TARGETS["sm86"]
    for config in ATTENTION.space(problem, target):
        for launch in ATTENTION.plan(problem, config, call, target):
            assert all(size <= limit for size, limit in zip(launch.grid, GRID_LIMITS, strict=False))


@pytest.mark.gpu
@pytest.mark.parametrize("q_len", [1, 20])
def test_65536_heads_in_all(q_len):
    q, (k, v) = randn(4096, q_len, 16, 32, device="cuda"), randn(2, 4096, 20, 16, 32, device="cuda")
    assert_attention(autotune.flash_attn_func(q, k, v, causal=True), q, k, v, causal=True)


@pytest.mark.ragged
@pytest.mark.parametrize("q_len", [1, 18])
@pytest.mark.parametrize("kv_quant", ["none", "q4_1", "fp8_e4m3"])
def test_what_unused_slots_and_pages_hold_does_not_matter(device, kv_quant, q_len):
    q, (k, v) = randn(2, q_len, 2, 32, device=device), randn(2, 4, 16, 1, 32, device=device)
    lengths = int32([19, 3], device)

    def attend(filler, unused_page):
        caches = [as_cache(values, kv_quant) for values in (k, v)]
        for page, first_slot in ((0, 0), (1, 3), (2, 3)):
            for cache in caches:
                if kv_quant == "none":
                    cache[page, first_slot:] = filler
                    continue
                cache.codes[page, first_slot:] = 0xFF if filler else 0  # NaN in fp8
                if cache.scales.ndim:
                    cache.scales[page, first_slot:] = filler
        table = int32([[3, 1, unused_page], [2, unused_page, unused_page]], device)
        return autotune.flash_attn_with_kvcache(q, *caches, cache_seqlens=lengths, block_table=table)

    assert torch.equal(attend(torch.nan, -1), attend(0, 0))


@pytest.mark.ragged
@pytest.mark.parametrize("num_splits", [1, 8])
def test_an_empty_cache_row_is_zero(device, num_splits):
    lengths = [5, 9, 300, 0]
    q, (k, v) = randn(4, 1, 2, 32, device=device), randn(2, 4, 300, 1, 32, device=device)
    out, lse = autotune.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=int32(lengths, device), num_splits=num_splits, return_softmax_lse=True
    )
    for row, length in enumerate(lengths[:3]):
        assert_attention(out[row], q[row], k[row, :length], v[row, :length])
        scores = q[row, 0].float() @ k[row, :length, 0].float().T / 32**0.5
        torch.testing.assert_close(lse[row, :, 0], scores.logsumexp(-1), atol=2e-3, rtol=0)
    assert (out[3] == 0).all()
    assert (lse[3] == torch.inf).all()


@pytest.mark.ragged
def test_a_packed_sequence_without_keys_is_zero(device):
    q, (k, v) = randn(5, 2, 32, device=device), randn(2, 7, 1, 32, device=device)
    out = autotune.flash_attn_varlen_func(q, k, v, int32([0, 2, 5], device), int32([0, 0, 7], device), 3, 7)
    assert (out[:2] == 0).all()
    assert_attention(out[2:], q[2:], k, v)


@pytest.mark.parametrize("shard", range(4))
def test_a_narrow_window_is_right_for_every_pair_of_tiles(device, shard):
    """Most of a tile's rows then see nothing of its first keys."""
    fields = {"heads": 1, "kv_heads": 1, "head_dim": 64, "seqlen": 256, "window": [15, 0], "dtype": "fp16"}
    problem = AttentionProblem.from_fields(fields)
    target = gpu_of(torch.device(device, 0)).target
    pairs = {
        (config["variant"], config["block_m"], config["block_n"]): config for config in ATTENTION.space(problem, target)
    }
    assert ("portable", 128, 32) in pairs
    call = ATTENTION.make_inputs(problem, device, 0)
    for config in list(pairs.values())[shard::4]:
        launches = ATTENTION.plan(problem, config, call, target)
        try:
            if device == "cuda":
                load_plan(launches, target)
        except DoesNotFitError:
            continue
        call.out.fill_(torch.nan)
        run_plan(launches)
        assert_attention(call.out, call.q, call.k, call.v, window_size=(15, 0))


def test_a_window_of_four_is_three_and_zero(device):
    q = torch.zeros(1, 8, 1, 32, dtype=torch.float16, device=device)
    v = q + torch.arange(8, device=device)[:, None, None]
    out = autotune.flash_attn_func(q, q, v, causal=True, window_size=(3, 0))
    assert out[0, :, 0, 0].tolist() == [0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5]


@pytest.mark.parametrize(
    ("q_len", "seqlen", "bottom_right", "top_left"),
    [(2, 5, [2.5, 3], [1, 1.5]), (5, 2, [0, 0, 0, 1, 1.5], [1, 1.5, 1.5, 1.5, 1.5]), (1, 5, [3], [1])],
)
def test_causal_alignment(device, q_len, seqlen, bottom_right, top_left):
    q, k = (torch.zeros(1, tokens, 1, 32, dtype=torch.float16, device=device) for tokens in (q_len, seqlen))
    v = k + torch.arange(1, seqlen + 1, device=device)[:, None, None]
    assert autotune.flash_attn_func(q, k, v, causal=True)[0, :, 0, 0].tolist() == bottom_right
    out = autotune.scaled_dot_product_attention(*(part.transpose(1, 2) for part in (q, k, v)), is_causal=True)
    assert out[0, 0, :, 0].tolist() == top_left


def test_huge_scores_under_a_softcap(device):
    q = torch.full((1, 20, 1, 32), 12.5, dtype=torch.float16, device=device)
    signs = torch.tensor([1, -1] * 10, device=device)[:, None, None]
    v = randn(1, 20, 1, 32, device=device)
    out = autotune.flash_attn_func(q, q * signs, v, softmax_scale=1.0, softcap=50.0)  # scores of ±5000
    assert_within_tolerance(out, lambda dtype: v[:, ::2].to(dtype).mean(1, keepdim=True).expand_as(v))


@pytest.mark.parametrize("softmax_scale", [0.0, -0.3])
def test_a_scale_that_is_not_positive(device, softmax_scale):
    q, k, v = randn(3, 1, 20, 1, 32, device=device)
    out = autotune.flash_attn_func(q, k, v, softmax_scale=softmax_scale, causal=True)
    assert_attention(out, q * softmax_scale * 10, k, v, softmax_scale=0.1, causal=True)


@pytest.mark.ragged
@pytest.mark.parametrize(("head_dim", "v_head_dim"), [(40, 40), (72, 72), (80, 80), (96, 96), (192, 192), (192, 128)])
def test_head_sizes_that_are_no_power_of_two(device, head_dim, v_head_dim):
    (q, k), v = randn(2, 1, 129, 1, head_dim, device=device), randn(1, 129, 1, v_head_dim, device=device)
    guarded = q.new_full((1, 131, 1, v_head_dim + 32), 7)
    out = autotune.flash_attn_func(q, k, v, causal=True, out=guarded[:, 1:-1, :, 16:-16])
    assert_attention(out, q, k, v, causal=True)
    out.fill_(7)
    assert (guarded == 7).all()


def test_mla_decode_reads_its_values_from_its_keys(device):
    q, k = randn(1, 1, 16, 576, device=device), randn(1, 40, 1, 576, device=device)
    out = autotune.flash_attn_with_kvcache(q, k, k[..., :512], cache_seqlens=37)
    assert_attention(out, q, k[:, :37], k[:, :37, :, :512])


@pytest.mark.parametrize(("q_len", "kv_quant"), [(1, "q8_0"), (17, "none")])
@pytest.mark.parametrize("group_size", [5, 7, 24, 71])
def test_odd_groups(device, group_size, q_len, kv_quant):
    q = randn(1, q_len, group_size, 32, device=device)
    k, v = (as_cache(values, kv_quant) for values in randn(2, 1, 21, 1, 32, device=device))
    assert_attention(autotune.flash_attn_func(q, k, v, causal=True), q, k, v, causal=True)


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


LAYOUTS = {
    "heads first": lambda tensor: tensor.transpose(1, 2).contiguous().transpose(1, 2),
    "channels first": lambda tensor: tensor.transpose(1, 3).contiguous().transpose(1, 3),
    "offset by one element": shifted,
    "odd strides": lambda tensor: torch.nn.functional.pad(tensor, (0, 1))[..., :-1],
    "stride 0": lambda tensor: tensor[:1, :, :1].expand_as(tensor),
}


@pytest.mark.ragged
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_warm_call_and_then_the_same_shape_in_another_layout(device, layout):
    for rearrange in (torch.clone, LAYOUTS[layout], LAYOUTS[layout]):
        q, k, v = map(rearrange, randn(3, 1, 20, 2, 32, device=device))
        assert_attention(autotune.flash_attn_func(q, k, v, causal=True), q, k, v, causal=True)


def test_a_warm_call_with_one_tensor_as_q_k_and_v_and_then_with_three(device):
    q, k, v = randn(3, 1, 20, 2, 32, device=device)
    assert_attention(autotune.flash_attn_func(q, q, q, causal=True), q, q, q, causal=True)
    assert_attention(autotune.flash_attn_func(q, k, v, causal=True), q, k, v, causal=True)


@pytest.mark.ragged
@pytest.mark.parametrize("rearrange", [torch.clone, shifted])
def test_an_append_lands_in_the_pool_that_k_and_v_are_views_of(device, rearrange):
    q, new_k, new_v = randn(3, 1, 1, 1, 32, device=device)
    pool = rearrange(randn(1, 24, 2, 1, 32, device=device))
    expected = pool.clone()
    expected[:, 9] = torch.cat([new_k, new_v], dim=1)
    out = autotune.flash_attn_with_kvcache(q, pool[:, :, 0], pool[:, :, 1], new_k, new_v, cache_seqlens=9)
    assert torch.equal(pool, expected)
    assert_attention(out, q, *expected[:, :10].unbind(2))


@pytest.mark.ragged
@pytest.mark.parametrize("kv_quant", ["none", "q8_0"])
def test_an_append_to_a_full_cache_writes_nothing_outside_it(device, kv_quant):
    q, new_k, new_v = randn(3, 2, 2, 1, 32, device=device)
    pools = [as_cache(values, kv_quant) for values in randn(2, 3, 32, 1, 32, device=device)]
    before = [pool.clone() if kv_quant == "none" else pool.dequantize() for pool in pools]
    k, v = (pool[:2, :16] for pool in pools)
    out = autotune.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=int32([16, 15], device))
    assert out.isnan().all()
    for pool, old in zip(pools, before, strict=True):
        changed = (pool if kv_quant == "none" else pool.dequantize()) != old
        assert changed.any(-1).nonzero().tolist() == [[1, 15, 0]]


@pytest.mark.parametrize("kv_quant", ["q8_0", "q4_0", "q5_1", "iq4_nl"])
def test_zero_blocks_and_an_outlier_channel(device, kv_quant):
    q, (k, v) = randn(1, 1, 2, 64, device=device), randn(2, 1, 40, 1, 64, device=device)
    k[..., 3] *= 100
    q[..., 3] /= 50
    k[:, 5:9, :, 32:] = v[:, 7:20, :, :32] = k[:, 11] = v[:, 11] = 0
    k, v = as_cache(k, kv_quant), as_cache(v, kv_quant)
    assert_attention(autotune.flash_attn_with_kvcache(q, k, v), q, k, v)


@pytest.mark.parametrize("q_len", [1, 40])
@pytest.mark.parametrize(("head_dim", "kv_quant"), [(256, "q8_0"), (256, "none"), (512, "none")])
def test_wide_heads_run_on_the_default(device, head_dim, kv_quant, q_len):
    q = randn(1, q_len, 2, head_dim, device=device, dtype=torch.bfloat16)
    k, v = (as_cache(values, kv_quant) for values in randn(2, 1, 40, 1, head_dim, device=device, dtype=torch.bfloat16))
    defaults = autotune.stats()["default"]
    assert_attention(autotune.flash_attn_func(q, k, v, causal=True), q, k, v, causal=True)
    assert autotune.stats()["default"] == defaults + 1


@pytest.mark.parametrize("kv_quant", [name for name, each in KV_FORMATS.items() if each.has_blocks])
@pytest.mark.parametrize("q_len", [1, 40, pytest.param(600, marks=pytest.mark.gpu)])
def test_a_block_may_hold_more_than_fp16_can(device, kv_quant, q_len):
    """On a GPU, these lengths reach the decode kernel, the one for chunks, and staging."""
    seqlen, head_dim = (9000, 128) if device == "cuda" else (50, 32)
    q = randn(2, q_len, 8, head_dim, device=device, dtype=torch.bfloat16)
    k, v = randn(2, 2, seqlen, 2, head_dim, device=device, dtype=torch.bfloat16)
    k[:, 3, :, 5], v[:, 3, :, 7], v[:, 9, :, 30] = 1e5, 1e5, -6e4
    q[..., :32] *= 1e-5
    k, v = (autotune.quantize_kv(part, kv_quant) for part in (k, v))
    assert_attention(autotune.flash_attn_with_kvcache(q, k, v), q, k, v)
    if q_len == 1 or device == "cuda":
        table, starts = int32([[0], [1]], device), int32([0, q_len, 2 * q_len], device)
        where = {"block_table": table, "seqused_k": int32([seqlen] * 2, device)}
        out = autotune.flash_attn_varlen_func(q.flatten(0, 1), k, v, starts, None, q_len, seqlen, **where)
        assert_attention(out.view(q.shape), q, k, v)
