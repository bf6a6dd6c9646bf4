from pathlib import Path

import pytest
import torch

from autotune_kernels.kv_cache.append import plan_append
from autotune_kernels.kv_cache.append_call import AppendCall, Rotary
from autotune_kernels.kv_cache.append_reference import append_reference
from autotune_kernels.kv_cache.quantized import QuantizedKV
from autotune_kernels.kv_cache.quantizing import quantize_kv
from autotune_kernels.runtime.launching import run_plan

HEADS = 3


@pytest.fixture(params=["reference", "kernel"])
def append(request, device):
    torch.manual_seed(0)
    is_kernel = request.param == "kernel"
    with torch.device(device if is_kernel else "cpu"):
        yield (lambda call: run_plan(plan_append(call))) if is_kernel else append_reference


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def stored(values, name):
    return values.clone() if name == "none" else quantize_kv(values, name)


def values_of(cache):
    return cache.dequantize() if isinstance(cache, QuantizedKV) else cache


def assert_appends(append, places, formats=("q8_0", "none"), dims=(96, 40), new_shape=(2, 3), **fields):
    """`places` maps each new token that is kept to its index in a cache of [4, 16], which lies inside a larger one."""
    old = [randn(6, 18, HEADS, dim) for dim in dims]
    new = [randn(*new_shape, HEADS, dim) for dim in dims]
    pools = [stored(values, name) for values, name in zip(old, formats, strict=True)]
    append(AppendCall(k_cache=pools[0][1:5, 1:17], v_cache=pools[1][1:5, 1:17], k=new[0], v=new[1], **fields))
    for pool, expected, tokens, name in zip(pools, old, new, formats, strict=True):
        for token, place in places.items():
            expected[1:5, 1:17][place] = tokens[token]
        assert torch.equal(values_of(pool), values_of(stored(expected, name)))


@pytest.mark.parametrize(
    ("formats", "dims"),
    [
        (("none", "none"), (72, 40)),
        (("q8_0", "q4_0"), (96, 96)),
        (("q4_1", "q5_0"), (96, 96)),
        (("q5_1", "iq4_nl"), (96, 96)),
        (("fp8_e4m3", "fp8_e5m2"), (72, 40)),
    ],
)
def test_any_format_pair(append, formats, dims):
    places = {
        (sequence, token): (sequence, start + token) for sequence, start in enumerate([0, 9]) for token in range(3)
    }
    assert_appends(append, places, formats, dims, cache_seqlens=integers([0, 9]))


def test_a_full_cache_takes_what_fits(append):
    assert_appends(append, {(0, 0): (0, 14), (0, 1): (0, 15)}, cache_seqlens=integers([14, 16]))


def test_a_negative_length_writes_nothing_before_the_cache(append):
    assert_appends(append, {(0, 2): (0, 0)}, cache_seqlens=integers([-2, -40]))


@pytest.mark.parametrize("outside", [-1, 4])
def test_cache_batch_idx(append, outside):
    places = {(0, token): (3, 5 + token) for token in range(3)}
    assert_appends(append, places, cache_seqlens=integers([5, 0]), cache_batch_idx=integers([3, outside]))


def test_block_table(append):
    table = integers([[2, 0, 1], [3, -1, 1], [-1, 1, 3]])[:, :2]
    # Across a page's edge, onto a page of -1, and past the table's end.
    places = {(0, 0): (2, 15), (0, 1): (0, 0), (0, 2): (0, 1), (1, 0): (3, 15), (2, 0): (1, 14), (2, 1): (1, 15)}
    assert_appends(append, places, new_shape=(3, 3), cache_seqlens=integers([15, 15, 30]), block_table=table)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_slot_mapping(append, dtype):
    slots = torch.tensor([17, -1, 63, 64, 0], dtype=dtype)
    assert_appends(append, {0: (1, 1), 2: (3, 15), 4: (0, 0)}, new_shape=(5,), slot_mapping=slots)


def test_no_tokens(append):
    assert_appends(append, {}, new_shape=(2, 0), cache_seqlens=integers([1, 2]))


def test_any_strides(append):
    pool = torch.zeros(2, HEADS, 80, 8, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    k, v = randn(2, 40, HEADS, 2).permute(0, 3, 2, 1), randn(41)[1:].expand(2, 2, HEADS, 40)
    append(AppendCall(k_cache=pool[..., 0::2], v_cache=pool[..., 1::2], k=k, v=v, cache_seqlens=integers([3, 3])))
    assert torch.equal(pool[:, 3:5], torch.stack([k, v], dim=-1).flatten(-2))
    assert pool.count_nonzero() == k.numel() + v.numel()


def test_offsets_past_two_to_the_31(append):
    pool = torch.empty(2**17 + 1, 16, 8, 128, dtype=torch.float8_e5m2)  # on the CPU, untouched pages take no memory
    pool[0], pool[-1] = 0, 0
    k = randn(1, 1, 8, 128)
    fields = {"cache_seqlens": integers([5]), "block_table": integers([[2**17]])}
    append(AppendCall(k_cache=QuantizedKV.from_fp8(pool), v_cache=None, k=k, v=None, **fields))
    assert torch.equal(pool[-1, 5].float(), k[0, 0].to(pool.dtype).float())
    assert not pool[0].float().any()


def turned(values, positions, cos, sin, interleaved):
    """Rotary as a product of complex numbers."""
    rotary_dim = 2 * cos.shape[1]
    pairs = values[..., :rotary_dim].double().unflatten(-1, (-1, 2) if interleaved else (2, -1))
    axis = -1 if interleaved else -2
    product = torch.complex(*pairs.unbind(axis)) * torch.complex(cos.double(), sin.double())[positions].unsqueeze(-2)
    pairs = torch.stack([product.real, product.imag], dim=axis)
    return torch.cat([pairs.flatten(-2).float().to(values.dtype), values[..., rotary_dim:]], dim=-1)


@pytest.mark.parametrize(
    ("interleaved", "q_advances", "rotary_dim", "name", "dtype"),
    [(True, True, 96, "none", torch.float16), (False, False, 48, "q8_0", torch.bfloat16)],
)
def test_rotary(append, interleaved, q_advances, rotary_dim, name, dtype):
    angles = torch.rand(16, rotary_dim // 2) * 6
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    q, k, v = randn(2, 4, 6, 96, dtype=dtype), randn(2, 3, HEADS, 96, dtype=dtype), randn(2, 3, HEADS, 96, dtype=dtype)
    k_cache, v_cache = (stored(torch.zeros(2, 16, HEADS, 96, dtype=dtype), each) for each in (name, "none"))
    starts = integers([2, 11])
    q_out = torch.full_like(q, torch.nan)
    rotary = Rotary(cos=cos, sin=sin, interleaved=interleaved, q=q, q_out=q_out, q_advances=q_advances)
    append(AppendCall(k_cache=k_cache, v_cache=v_cache, k=k, v=v, cache_seqlens=starts, rotary=rotary))

    slots = starts[:, None].long() + torch.arange(3)
    index = (torch.arange(2)[:, None], slots)
    assert torch.equal(values_of(k_cache)[index], values_of(stored(turned(k, slots, cos, sin, interleaved), name)))
    assert torch.equal(v_cache[index], v)
    assert torch.equal(q_out, turned(q, starts[:, None] + torch.arange(4) * q_advances, cos, sin, interleaved))


@pytest.mark.filterwarnings("error")  # the interpreter warns where a GPU would divide by zero
@pytest.mark.parametrize(("q_len", "new_tokens"), [(2, 0), (0, 2)])
def test_rotary_without_keys_or_without_queries(append, q_len, new_tokens):
    q, (k, v), pool = randn(1, q_len, 1, 32), randn(2, 1, new_tokens, 1, 32), randn(2, 1, 16, 1, 32)
    cos, sin = torch.rand(2, 16, 16)
    q_out, expected, positions = torch.full_like(q, torch.nan), pool.clone(), torch.tensor([[5, 6]])
    rotary = Rotary(cos=cos, sin=sin, interleaved=True, q=q, q_out=q_out, q_advances=True)
    append(AppendCall(k_cache=pool[0], v_cache=pool[1], k=k, v=v, cache_seqlens=integers([5]), rotary=rotary))
    if q_len:
        torch.testing.assert_close(q_out, turned(q, positions, cos, sin, True))
    else:
        expected[:, :, 5:7] = torch.stack([turned(k, positions, cos, sin, True), v])
    torch.testing.assert_close(pool, expected)


def test_compiles_without_spills(run_compiling):
    spills = run_compiling(Path(__file__).with_name("compile_append.py"), "sm86", "sm90").split()
    assert spills == ["0"] * 18
