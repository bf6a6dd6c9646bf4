import pytest
import torch

import autotune
from autotune.api.append import append_rotated, rotate
from autotune_kernels.kv_cache.append import plan_append
from autotune_kernels.kv_cache.append_call import AppendCall, Rotary, token_bucket
from autotune_kernels.kv_cache.append_reference import append_reference
from autotune_kernels.quant.rotation import hadamard
from autotune_kernels.runtime.launching import run_plan


@pytest.fixture(autouse=True)
def on_device(device):
    torch.manual_seed(0)
    with torch.device(device):
        yield


def pool(name, dim, dtype=torch.bfloat16, shape=(3, 16, 2)):
    return torch.zeros(*shape, dim, dtype=dtype) if name == "none" else autotune.QuantizedKV.zeros((*shape, dim), name)


def values_of(cache):
    return cache if isinstance(cache, torch.Tensor) else cache.dequantize()


def test_it_is_sylvesters_matrix_on_each_block():
    signs = torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(32)] for row in range(32)])
    torch.testing.assert_close(hadamard(torch.eye(96)), torch.block_diag(*[signs / 32**0.5] * 3))


@pytest.mark.parametrize(
    ("dim", "dtype", "size"), [(32, torch.float16, 5e3), (96, torch.bfloat16, 3e37), (576, torch.bfloat16, 1e-30)]
)
def test_the_kernel_gives_the_hosts_bits_over_the_whole_range(dim, dtype, size):
    x = (torch.randn(19, 5, dim) * size).to(dtype)[:, 1:4]
    expected = hadamard(x.cpu()).to(dtype)
    assert expected.isfinite().all()
    assert torch.equal(rotate(x).cpu(), expected)


@pytest.mark.parametrize(
    "formats", [("q8_0", "q4_0"), ("q4_1", "q5_0"), ("q5_1", "none"), ("fp8_e4m3", "iq4_nl")], ids="/".join
)
def test_block_formats_and_their_queries_are_rotated(formats):
    q, k, v = torch.randn(5, 10, 96, dtype=torch.bfloat16).split([6, 2, 2], dim=1)
    caches, slots = [pool(name, 96) for name in formats], torch.tensor([17, -1, 47, 0, 18])
    given = q.clone()
    rotated = append_rotated(*caches, k, v, slots, q)
    assert torch.equal(q, given)
    assert torch.equal(rotated, q if formats[0] == "fp8_e4m3" else hadamard(q).to(q.dtype))
    for name, cache, new in zip(formats, caches, (k.cpu(), v.cpu()), strict=True):
        new = new if name in ("none", "fp8_e4m3") else hadamard(new)
        expected = torch.zeros(48, 2, 96, device="cpu")
        expected[[17, 47, 0, 18]] = values_of(new if name == "none" else autotune.quantize_kv(new, name))[
            [0, 2, 3, 4]
        ].float()
        assert torch.equal(values_of(cache).float().flatten(0, 1).cpu(), expected)


def test_the_kernel_and_the_reference_agree_after_a_rotary_embedding():
    q, k, v = torch.randn(2, 3, 8, 64, dtype=torch.float16).split([4, 2, 2], dim=2)
    cos, sin = torch.rand(2, 16, 24, dtype=torch.float16)
    results = []
    for append in (append_reference, lambda call: run_plan(plan_append(call))):
        results.append([pool("q8_0", 64), pool("none", 64, torch.float16), torch.empty_like(q)])
        k_cache, v_cache, q_out = results[-1]
        rotary = Rotary(cos=cos, sin=sin, interleaved=False, q=q, q_out=q_out, q_advances=True)
        fields = {"cache_seqlens": torch.tensor([2, 9], dtype=torch.int32), "rotates_k": True, "rotates_v": True}
        append(AppendCall(k_cache=k_cache, v_cache=v_cache, k=k, v=v, rotary=rotary, **fields))
    assert torch.equal(results[1][1][1, 9:12], hadamard(v[1]).half())
    for expected, actual in zip(*results, strict=True):
        assert torch.equal(values_of(actual), values_of(expected))


def test_attention_with_sinks_and_softcap_is_closer_to_exact_when_rotated():
    q, k, v = torch.randn(40, 8, 64, dtype=torch.bfloat16).split([4, 2, 2], dim=1)
    k[..., 3] *= 12  # outlier channels, as real models have
    v[..., 40] *= 12
    lengths, table = torch.tensor([0, 40], dtype=torch.int32), torch.tensor([[0, 1, 2]], dtype=torch.int32)

    def attend(formats, rotates):
        caches, queries = [pool(name, 64) for name in formats], q
        if rotates:
            queries = append_rotated(*caches, k, v, torch.arange(40), q)
        else:
            autotune.append_kv(*caches, k, v, torch.arange(40))
        options = {"causal": True, "softcap": 5.0, "sinks": torch.arange(4.0), "block_table": table}
        out = autotune.flash_attn_varlen_func(
            queries, *caches, lengths, lengths, 40, 40, **options, _rotates_out=rotates
        )
        return out.float()

    exact = attend(("none", "none"), rotates=False)
    plain, rotated = ((attend(("q8_0", "q4_0"), rotates) - exact).norm() / exact.norm() for rotates in (False, True))
    assert rotated < min(0.1, 0.8 * plain)


def test_counts_of_tokens_that_share_a_plan_write_their_own_tokens():
    assert token_bucket(33) == token_bucket(35) == 36
    for tokens in (35, 33, 36):
        q, k, v = torch.randn(36, 6, 32, dtype=torch.bfloat16)[:tokens].split(2, dim=1)
        k_cache, v_cache = pool("q8_0", 32), pool("none", 32)
        rotated = append_rotated(k_cache, v_cache, k, v, torch.arange(36)[:tokens], q)
        assert torch.equal(v_cache.flatten(0, 1), torch.cat([v, v.new_zeros(48 - tokens, 2, 32)]))
        assert torch.equal(rotated, hadamard(q).to(q.dtype))
        assert torch.equal(rotate(q), rotated)


def test_a_head_of_broken_blocks_is_refused():
    with pytest.raises(autotune.InvalidInputError, match="head_dim 80 cannot be rotated"):
        rotate(torch.zeros(1, 1, 80, dtype=torch.bfloat16))
