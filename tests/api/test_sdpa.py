import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import autotune
from tests.kernels.oracle import assert_within_tolerance, dequantized, randn


def assert_as_pytorch(q, k, v, mask=None, **options):
    def pytorch(dtype):
        bias = mask if mask is None or mask.dtype == torch.bool else mask.to(dtype)
        with sdpa_kernel(SDPBackend.MATH):
            parts = (dequantized(part).to(dtype) for part in (q, k, v))
            return torch.nn.functional.scaled_dot_product_attention(*parts, bias, **options)

    out = autotune.scaled_dot_product_attention(q, k, v, mask, **options)
    assert out.dtype == q.dtype
    assert_within_tolerance(out, pytorch)
    return out


@pytest.mark.ragged
@pytest.mark.parametrize("shape", [(18, 21), (2, 1, 1, 21), (2, 2, 18, 21)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16], ids=str)
def test_masks(device, dtype, shape):
    q, (k, v) = randn(2, 2, 18, 32, device=device), randn(2, 2, 1, 21, 32, device=device)
    hidden = torch.rand(shape, device=device) < 0.4
    hidden.view(-1, 21)[0] = True  # a row that sees nothing
    mask = ~hidden if dtype == torch.bool else randn(*shape, device=device).masked_fill(hidden, -torch.inf)
    assert_as_pytorch(q, k, v, mask, enable_gqa=True, scale=0.2)


def test_a_mask_of_the_lowest_number_hides_as_transformers_means_it(device):
    q, k, v = randn(3, 1, 1, 18, 32, device=device, dtype=torch.bfloat16)
    mask = torch.full_like(q[0, 0, :, :18], torch.finfo(torch.bfloat16).min).triu(1)
    mask[:, :2] = torch.finfo(torch.bfloat16).min  # padding on the left, whose own rows see nothing
    out = autotune.scaled_dot_product_attention(q, k, v, mask)
    assert out.isfinite().all()
    torch.testing.assert_close(
        out[:, :, 2:], assert_as_pytorch(*(part[:, :, 2:] for part in (q, k, v)), is_causal=True)
    )


@pytest.mark.parametrize(
    ("q_shape", "k_shape"),
    [((3, 32), (5, 32)), ((2, 3, 32), (2, 5, 32)), ((2, 2, 3, 32), (1, 1, 5, 32)), ((1, 3, 32), (2, 2, 5, 32))],
    ids=str,
)
def test_fewer_dimensions_and_broadcasting(device, q_shape, k_shape):
    assert_as_pytorch(randn(*q_shape, device=device), *randn(2, *k_shape, device=device))


def test_the_output_is_laid_out_as_the_query_is(device):
    q, k, v = randn(3, 1, 3, 2, 32, device=device).transpose(2, 3)
    for _ in range(2):
        assert assert_as_pytorch(q, k, v).transpose(1, 2).is_contiguous()
        assert assert_as_pytorch(q.contiguous(), k, v).is_contiguous()


def test_a_quantized_cache(device):
    k, v = (autotune.quantize_kv(values, "q8_0") for values in randn(2, 1, 2, 21, 32, device=device))
    assert_as_pytorch(randn(1, 4, 1, 32, device=device), k, v, enable_gqa=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.filterwarnings("ignore:autotune hands")
def test_pytorchs_lower_right_bias(device, dtype):
    from torch.nn.attention.bias import causal_lower_right

    q, (k, v) = randn(1, 1, 3, 32, device=device, dtype=dtype), randn(2, 1, 1, 5, 32, device=device, dtype=dtype)
    out = autotune.scaled_dot_product_attention(q, k, v, causal_lower_right(3, 5))
    seen = torch.ones(3, 5, dtype=torch.bool, device=device).tril(2)
    torch.testing.assert_close(out, autotune.scaled_dot_product_attention(q, k, v, seen))


@pytest.mark.parametrize(
    ("shape", "dtype", "cause"),
    [
        ((1, 2, 5, 32), torch.float32, "dtype torch.float32"),
        ((2, 1, 2, 5, 32), torch.float16, "more than one batch dimension"),
        ((1, 1, 5, 640), torch.float16, "head sizes 640"),
    ],
)
def test_what_our_kernels_cannot_do_goes_to_pytorch_with_one_warning(device, shape, dtype, cause):
    q, k, v = randn(3, *shape, device=device, dtype=dtype)
    before = autotune.stats()
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        outs = [autotune.scaled_dot_product_attention(q, k, v, is_causal=True) for _ in range(2)]
    assert sum("autotune" in str(warning.message) for warning in warned) == 1
    assert torch.equal(outs[1], torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))
    assert autotune.stats() == before | {"pytorch": before["pytorch"] + 2}


@pytest.mark.gpu
def test_autocast_brings_fp32_to_our_kernels():
    q, k, v = randn(3, 1, 2, 3, 32, device="cuda", dtype=torch.float32)
    with torch.autocast("cuda", torch.float16):
        out = autotune.scaled_dot_product_attention(q, k, v)
    assert torch.equal(out, assert_as_pytorch(q.half(), k.half(), v.half()))


def test_no_keys(device):
    q, k = randn(1, 2, 3, 32, device=device), randn(1, 2, 0, 32, device=device)
    assert torch.equal(autotune.scaled_dot_product_attention(q, k, k), torch.zeros_like(q))


def test_another_kind_of_device_goes_to_pytorch():
    q = randn(1, 2, 3, 32, device="meta")
    with pytest.warns(RuntimeWarning, match="tensors on meta"):
        out = autotune.scaled_dot_product_attention(q, q, q[..., :16])
    assert (out.shape, out.device) == ((1, 2, 3, 16), q.device)
    with pytest.raises(autotune.UnsupportedError, match="q is on meta"):
        autotune.flash_attn_func(q, q, q)
