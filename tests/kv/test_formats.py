import gguf
import numpy as np
import pytest
import torch

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.kv_cache import quantizing
from autotune_kernels.kv_cache.append import plan_append
from autotune_kernels.kv_cache.append_call import AppendCall
from autotune_kernels.kv_cache.quantized import QuantizedKV
from autotune_kernels.kv_cache.quantizing import quantize_kv
from autotune_kernels.quant.formats import IQ4_NL_VALUES, KV_FORMATS
from autotune_kernels.runtime.launching import run_plan

GGUF_QUANTIZES = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"]
BLOCK_FORMATS = [*GGUF_QUANTIZES, "iq4_nl"]
FP8_FORMATS = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
FORMATS = [*BLOCK_FORMATS, *FP8_FORMATS]


def ggml_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


def awkward_values(dtype=torch.bfloat16, tokens=12):
    values = torch.randn(2, tokens, 3, 96, generator=torch.Generator().manual_seed(0))
    values[0, 0] = 0
    values[0, 1] = -0.0
    values[0, 2, :, 5] *= 100
    values[0, 3] = 3  # no range
    values[0, 4, :, 3], values[0, 4, :, 9] = 8, -8  # two peaks, of which the first gives the sign
    values[0, 5, :, 3], values[0, 5, :, 9] = -8, 8
    values[0, 6] = torch.arange(96) - 48.5  # halves, once the scale is 1
    values[0, 6, :, ::32] = 127
    values[0, 7] *= 1e-5  # subnormal scales
    values[0, 8] *= 1e4
    return values.to(dtype)


def with_kernel(values, cache):
    run_plan(plan_append(AppendCall(k_cache=cache, v_cache=None, k=values.to(cache.device), v=None)))
    return cache


@pytest.fixture(params=["pytorch", "kernel"])
def quantize(request, device):
    if request.param == "pytorch":
        return quantize_kv
    return lambda values, name: with_kernel(values, QuantizedKV.zeros(values.shape, name, device))


@pytest.mark.parametrize("name", GGUF_QUANTIZES)
def test_bytes_equal_ggufs(name, quantize, device):
    # A fused multiply-add or an approximate division changes about one code in 10,000, and only on a GPU.
    values = awkward_values(tokens=12 if device == "cpu" else 4000)
    expected = gguf.quantize(values.float().numpy(), ggml_type(name))
    np.testing.assert_array_equal(quantize(values, name).to_ggml().cpu().numpy(), expected)


@pytest.mark.parametrize("shape", [(64,), (5, 64), (0, 64), (5, 3, 64), (2, 5, 3, 64), (2, 2, 5, 3, 64)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_quantize_kv_takes_any_rank(shape, dtype, device):
    values = torch.randn(shape).to(dtype)
    cache = quantize_kv(values.to(device), "q8_0")
    assert (cache.shape, cache.format, cache.device.type) == (shape, "q8_0", device)
    torch.testing.assert_close(cache.dequantize(dtype).cpu(), values, atol=0.03, rtol=0)


@pytest.mark.parametrize("shape", [(64,), (0, 64), (5, 3, 64), (2, 2, 5, 3, 64)])
def test_the_kernel_takes_any_rank(shape, device):
    values, cache = torch.randn(shape, device=device), QuantizedKV.zeros(shape, "q8_0", device)
    quantizing._quantize_with_kernel(values, cache)
    assert torch.equal(cache.to_ggml().cpu(), quantize_kv(values.cpu(), "q8_0").to_ggml())


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_ggml_blocks_round_trip_and_mean_what_gguf_says(name, device):
    blocks = torch.randint(256, (2, 5, 3, 3, KV_FORMATS[name].row_bytes(32)), dtype=torch.uint8)
    blocks[..., [1, 3]] &= 0xBF  # finite scales
    blocks = blocks.flatten(-2)
    cache = QuantizedKV.from_ggml(blocks.to(device), name)
    assert cache.shape == (2, 5, 3, 96)
    assert torch.equal(cache.to_ggml().cpu(), blocks)
    np.testing.assert_array_equal(cache.dequantize().cpu().numpy(), gguf.dequantize(blocks.numpy(), ggml_type(name)))


def test_iq4_nl_takes_the_nearest_values_and_refits_the_scale():
    block = torch.randn(32, dtype=torch.float64, generator=torch.Generator().manual_seed(1)).half().double()
    table = torch.tensor(IQ4_NL_VALUES, dtype=torch.float64)
    levels = table[(block[:, None] / (block[block.abs().argmax()] / -127) - table).abs().argmin(1)]
    scale = ((block**3 * levels).sum() / (block**2 * levels**2).sum()).half()
    assert torch.equal(quantize_kv(block.half(), "iq4_nl").dequantize(torch.float64), levels * scale.double())


def test_iq4_nl_is_the_same_from_the_kernel(device):
    values = awkward_values(tokens=12 if device == "cpu" else 4000)
    cache = with_kernel(values, QuantizedKV.zeros(values.shape, "iq4_nl", device))
    assert torch.equal(cache.to_ggml().cpu(), quantize_kv(values, "iq4_nl").to_ggml())


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("scale", [1.0, 0.37])
@pytest.mark.parametrize("dtype", FP8_FORMATS.values())
def test_fp8_rounds_to_even_and_saturates(dtype, scale, device):
    # Every fp16 number with a 5-bit mantissa: each fp8 value, each tie, and numbers between.
    values = (torch.arange(-1024, 1024) * 32).to(torch.int16).view(torch.float16).reshape(1, 32, 1, 64)
    pool = torch.zeros(values.shape, dtype=dtype, device=device)
    with_kernel(values, QuantizedKV.from_fp8(pool, scale))
    largest = torch.finfo(dtype).max
    expected = (values.float() / scale).clamp(-largest, largest).to(dtype)
    torch.testing.assert_close(pool.cpu().float(), expected.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", FORMATS)
def test_a_nan_stays_one(name, quantize):
    values = awkward_values()[1:, :1]
    values[0, 0, 1, 40] = torch.nan
    is_nan = quantize(values, name).dequantize().isnan()[0, 0]
    assert is_nan[1, 40]
    assert is_nan.sum() == is_nan[1, 32:64].sum()


def test_from_fp8_copies_nothing():
    pool, scale = torch.randn(4, 16, 2, 40).to(torch.float8_e4m3fn), torch.tensor([0.5])
    cache = QuantizedKV.from_fp8(pool, scale)
    assert (cache.codes.data_ptr(), cache.scales.data_ptr()) == (pool.data_ptr(), scale.data_ptr())
    assert torch.equal(cache.dequantize(), pool.float() * 0.5)


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_and_views(name):
    assert not QuantizedKV.zeros((2, 5, 3, 64), name).dequantize().any()
    cache = quantize_kv(awkward_values(), name)
    view = cache[1:, 2:7]
    assert view.codes.untyped_storage().data_ptr() == cache.codes.untyped_storage().data_ptr()
    assert torch.equal(view.dequantize(), cache.dequantize()[1:, 2:7])
    with pytest.raises(IndexError, match="leading dimensions"):
        cache[..., 0]


def test_a_heads_rows_are_adjacent_and_strides_stay_aligned():
    cache = QuantizedKV.zeros((2, 5, 3, 64), "q8_0")
    assert cache.codes.stride() == (3 * 5 * 64, 64, 5 * 64, 1)
    assert cache.scales.stride() == (3 * 8 * 2, 2, 8 * 2, 1)


@pytest.mark.parametrize("kv_heads", [1, 2, 8])
def test_a_cache_in_sdpas_layout_is_smaller_than_its_values(kv_heads):
    values = torch.zeros(1, kv_heads, 64, 128, dtype=torch.float16)
    cache = quantize_kv(values, "q8_0")
    assert sum(part.untyped_storage().nbytes() for part in (cache.codes, cache.scales)) <= 0.625 * values.nbytes


@pytest.mark.parametrize("name", ["q5_1", "iq4_nl", "fp8_e4m3"])
def test_compiles_as_one_graph(name, device):
    def round_trip(values):
        cache = quantize_kv(values, name)
        return cache, cache[:, 1:].dequantize(values.dtype) + QuantizedKV.zeros((96,), name, device).dequantize()

    values = awkward_values().to(device)
    cache, result = torch.compile(round_trip, fullgraph=True, backend="aot_eager")(values)
    expected_cache, expected = round_trip(values)
    assert torch.equal(cache.codes, expected_cache.codes)
    assert torch.equal(result, expected)


def test_opcheck(device):
    results = torch.library.opcheck(torch.ops.autotune.quantize_kv, (awkward_values().to(device), "q8_0"))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: quantize_kv(torch.zeros(2, 80), "q8_0"), "q8_0 cannot hold head_dim 80"),
        (lambda: quantize_kv(torch.zeros(2, 64), "q3_k"), "unknown KV format 'q3_k'"),
        (lambda: quantize_kv(torch.zeros(2, 64), "none"), "plain tensor"),
        (lambda: quantize_kv(torch.zeros(2, 64, dtype=torch.int8), "q8_0"), "not torch.int8"),
        (lambda: quantize_kv(torch.zeros(()), "q8_0"), "shape"),
        (lambda: QuantizedKV.zeros((2, -1, 64), "q4_0"), "shape"),
        (lambda: QuantizedKV.zeros((2, 4096 / 16, 64), "q4_0"), "whole numbers"),
        (lambda: QuantizedKV.zeros(64, "q4_0"), "whole numbers"),
        (lambda: QuantizedKV.zeros((2, 64), "q4_0", torch.float16), "give a device"),
        (lambda: QuantizedKV.zeros((2, 64), "q4_0").dequantize(torch.int8), "floating-point dtype"),
        (lambda: QuantizedKV.zeros((2, 64), "fp8_e5m2").to_ggml(), "no ggml blocks"),
        (lambda: QuantizedKV.from_ggml(torch.zeros(2, 35, dtype=torch.uint8), "q8_0"), "35 bytes"),
        (lambda: QuantizedKV.from_ggml(torch.zeros(2, 34), "q8_0"), "uint8"),
        (lambda: QuantizedKV.from_fp8(torch.zeros(2, 64)), "float8_e4m3fn"),
        (lambda: QuantizedKV.from_fp8(torch.zeros(2, 64).to(torch.float8_e5m2).T), "contiguous rows"),
        (lambda: QuantizedKV.from_fp8(torch.zeros(2, 64).to(torch.float8_e5m2), 0.0), "positive"),
        (lambda: QuantizedKV.from_fp8(torch.zeros(2, 64).to(torch.float8_e5m2), None), "not None"),
        (lambda: QuantizedKV.from_fp8(torch.zeros(2, 64).to(torch.float8_e5m2), torch.ones(2)), "one scale"),
    ],
)
def test_bad_input_is_refused_by_name(make, message):
    with pytest.raises(InvalidInputError, match=message):
        make()


def test_the_kernel_quantizes_what_a_negated_view_stands_for(device):
    values = torch.randn(3, 32, device=device)
    cache = QuantizedKV.zeros(values.shape, "q8_0", device)
    quantizing._quantize_with_kernel(values._neg_view(), cache)
    assert torch.equal(cache.dequantize(), quantize_kv(-values, "q8_0").dequantize())


def test_a_tangent_is_refused():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="tangent"):
        quantize_kv(torch.autograd.forward_ad.make_dual(torch.ones(32), torch.ones(32)), "q8_0")
