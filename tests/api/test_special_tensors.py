"""Tensors that are more than their memory, and lengths that the cache has no room for."""

import pytest
import torch
from torch.autograd import forward_ad

import autotune
from autotune import InvalidInputError, UnsupportedError
from tests.api.test_bad_input import GOOD
from tests.kernels.oracle import int32, randn

FLOAT_ARGUMENTS = [
    (function, name)
    for function, arguments in GOOD.items()
    for name, value in arguments.items()
    if isinstance(value, torch.Tensor) and value.is_floating_point()
]


@pytest.mark.parametrize(("function", "name"), FLOAT_ARGUMENTS)
def test_a_tangent_is_refused_even_without_gradients(function, name):
    tensor = GOOD[function][name].clone()
    with forward_ad.dual_level(), torch.no_grad():
        arguments = GOOD[function] | {name: forward_ad.make_dual(tensor, torch.ones_like(tensor))}
        with pytest.raises(UnsupportedError, match=f"^{name} has a tangent"):
            getattr(autotune, function)(**arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_jvp_is_refused(dtype):
    q = torch.ones(1, 1, 2, 16, dtype=dtype)
    with pytest.raises(UnsupportedError, match="key has a tangent"):
        torch.func.jvp(lambda k: autotune.scaled_dot_product_attention(q, k, q), (q.clone(),), (q.clone(),))


def test_vmap_is_refused():
    with pytest.raises(UnsupportedError, match="inside vmap"):
        torch.vmap(lambda q: autotune.flash_attn_func(q, q, q))(torch.ones(2, 1, 1, 1, 16, dtype=torch.float16))


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache", "k", "v", "sinks", "alibi_slopes", "cache_seqlens", "out"])
def test_a_negated_view_is_read_and_written_by_its_values(device, name):
    plain = {
        **{name: randn(1, 2, 1, 32, device=device) for name in ("q", "k", "v", "out")},
        **{name: randn(1, 8, 1, 32, device=device) for name in ("k_cache", "v_cache")},
        **{name: torch.ones(1, device=device) for name in ("sinks", "alibi_slopes")},
        "cache_seqlens": int32([3], device),
    }
    negated = {name: tensor.clone() for name, tensor in plain.items()} | {name: torch._neg_view(-plain[name])}
    autotune.flash_attn_with_kvcache(**plain)
    with pytest.warns(RuntimeWarning, match=f"copies {name} on every call"):
        assert autotune.flash_attn_with_kvcache(**negated) is negated["out"]
    torch.testing.assert_close(negated, plain, atol=0, rtol=0)


def test_the_imaginary_part_of_a_conjugate_keeps_its_sign(device):
    q, k = randn(2, 1, 1, 4, 32, device=device)
    v = torch.view_as_complex(randn(1, 1, 4, 32, 2, device=device).half()).conj().imag
    q, k = q.half(), k.half()
    with pytest.warns(RuntimeWarning, match="copies value"):
        out = autotune.scaled_dot_product_attention(q, k, v)
    assert torch.equal(out, autotune.scaled_dot_product_attention(q, k, v.resolve_neg()))


@pytest.mark.parametrize("paged", [False, True], ids=["contiguous", "paged"])
def test_a_length_past_the_capacity_is_refused_and_nothing_is_written(device, paged):
    new = randn(1, 2, 1, 32, device=device)
    k_cache, v_cache = pool = randn(2, *((3, 16) if paged else (1, 32)), 1, 32, device=device)
    table = int32([[2, 0]], device) if paged else None
    autotune.flash_attn_with_kvcache(new, k_cache, v_cache, new, new, cache_seqlens=30, block_table=table)
    assert torch.equal(k_cache[0, -2:], new[0])
    before = pool.clone()
    for appended, length in (((-new, -new), 31), ((), 33)):
        with pytest.raises(InvalidInputError, match=r"room for 32 tokens .* come to 33"):
            autotune.flash_attn_with_kvcache(new, k_cache, v_cache, *appended, cache_seqlens=length, block_table=table)
    assert torch.equal(pool, before)
