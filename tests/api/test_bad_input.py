"""Each mistake gets an error that names it, before anything is launched."""

import pytest
import torch

import autotune
from autotune import InvalidInputError, QuantizedKV, UnsupportedError


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


Q8 = QuantizedKV.zeros((2, 16, 2, 32), "q8_0")
DENSE = {"q": half(2, 3, 4, 32), "k": half(2, 16, 2, 32), "v": half(2, 16, 2, 32)}
GOOD = {
    "flash_attn_func": DENSE,
    "flash_attn_varlen_func": {
        **{name: tensor.flatten(0, 1) for name, tensor in DENSE.items()},
        **{"cu_seqlens_q": ints(3), "cu_seqlens_k": ints(3), "max_seqlen_q": 3, "max_seqlen_k": 16},
    },
    "flash_attn_with_kvcache": {
        **{"q": DENSE["q"], "k_cache": Q8, "v_cache": DENSE["v"], "cache_seqlens": ints(2)},
        **{"k": half(2, 3, 2, 32), "v": half(2, 3, 2, 32)},
    },
    "append_kv": {
        **{"k_cache": Q8, "v_cache": DENSE["v"]},
        **{"k": half(3, 2, 32), "v": half(3, 2, 32), "slot_mapping": ints(3)},
    },
    "scaled_dot_product_attention": {"query": half(2, 4, 3, 32), "key": half(2, 4, 5, 32), "value": half(2, 4, 5, 32)},
    "int8_attention": {
        **{"qkv": torch.zeros(6, 2, 3, 32, dtype=torch.int8), "cu_seqlens": ints(3), "max_seqlen": 3},
        **{"qk_scale": 0.1, "v_scale": 0.1},
    },
}
MISTAKES = {
    "flash_attn_func": [
        ({"q": half(3, 4, 32)}, r"q must be \[batch, q_len, heads, head_dim\]"),
        ({"q": None}, "q must be a tensor, not NoneType"),
        ({"k": [1.0]}, "k must be a tensor, not list"),
        ({"q": DENSE["q"].float()}, "q must be torch.float16 or torch.bfloat16, not torch.float32"),
        ({"v": DENSE["v"].bfloat16()}, "v must be torch.float16, not torch.bfloat16"),
        ({"k": DENSE["k"].to(torch.float8_e4m3fn)}, "QuantizedKV.from_fp8"),
        ({"k": DENSE["k"].to("meta")}, "k is on meta, but q is on cpu"),
        ({"q": half(2, 3, 5, 32)}, "5 heads do not divide among 2 KV heads"),
        ({"q": half(2, 3, 4, 64)}, "q has head_dim 64 and k 32"),
        ({"q": half(1, 3, 4, 32)}, "q has a batch of 1"),
        ({"v": half(2, 15, 2, 32)}, "may differ only in their last dimension"),
        ({name: half(1, 1, 1, 1024) for name in "qkv"}, "head_dim 1024 .* is too large"),
        ({"k": QuantizedKV(Q8.codes, Q8.scales, "q3_k")}, "unknown KV format 'q3_k'"),
        ({"k": QuantizedKV(Q8.codes, Q8.scales[:1], "q8_0")}, "k.scales must have shape"),
        ({"window_size": 4}, r"window_size must be \(left, right\)"),
        ({"window_size": (4.5, 0)}, "window_size must be a whole number"),
        ({"softmax_scale": float("nan")}, "softmax_scale must be a finite"),
        ({"softmax_scale": torch.tensor(0.1)}, "softmax_scale must be a finite Python number"),
        ({"softcap": -1.0}, "softcap must be .* at least 0"),
        ({"alibi_slopes": torch.zeros(3)}, r"alibi_slopes must have shape \(4,\) or \(2, 4\)"),
        ({"sinks": half(2)}, "sinks must have shape"),
        ({"out": half(2, 3, 4, 16)}, "out must have shape"),
        ({"out": half(1, 3, 4, 32).expand(2, -1, -1, -1)}, "out is written to"),
    ],
    "flash_attn_varlen_func": [
        ({"cu_seqlens_q": ints(3).long()}, "cu_seqlens_q must be torch.int32"),
        ({"cu_seqlens_k": ints(4)}, r"cu_seqlens_k must have shape \(3,\)"),
        ({"cu_seqlens_k": None}, "cu_seqlens_k may be None only"),
        ({"max_seqlen_q": 0}, "max_seqlen_q is 0"),
        ({"max_seqlen_k": -1}, "max_seqlen_k cannot be negative"),
        ({"block_table": ints(2, 1)}, r"k must be \[pages, page_size"),
    ],
    "flash_attn_with_kvcache": [
        ({"v": None}, "give all of k, v and cache_seqlens"),
        ({"cache_seqlens": None}, "give all of k, v and cache_seqlens"),
        ({"cache_seqlens": ints(3)}, "cache_seqlens must have shape"),
        ({"cache_seqlens": -1}, "cache_seqlens cannot be negative"),
        ({"k": half(2, 3, 4, 32)}, "k must have shape"),
        ({"k_cache": Q8[:1], "v_cache": DENSE["v"][:1]}, "k_cache has one of 1"),
        ({"block_table": ints(2, 1), "cache_batch_idx": ints(2)}, "does not go with block_table"),
        ({"rotary_cos": half(16, 8)}, "both rotary_cos and rotary_sin"),
        ({"rotary_cos": half(16, 32), "rotary_sin": half(16, 32)}, "rotates 64 channels"),
        ({"rotary_cos": half(4, 8), "rotary_sin": half(4, 8)}, "has 4 positions"),
        ({"cache_seqlens": 6, "max_seqlen": 8}, "max_seqlen is 8, but .* come to 9"),
        ({"v_cache": half(2, 16, 2, 0), "v": half(2, 3, 2, 0)}, "v_cache has a head_dim of 0"),
        ({"v_cache": DENSE["v"].to("meta")}, "^v_cache is on meta"),
        ({"k": Q8}, "^k must be a tensor, not QuantizedKV"),
        ({"num_splits": -1}, "num_splits cannot be negative"),
        ({"window_size": (-3, 0)}, "window must be"),
    ],
    "append_kv": [
        ({"slot_mapping": ints(2)}, "slot_mapping must have shape"),
        ({"slot_mapping": half(3)}, "slot_mapping must be torch.int32 or torch.int64"),
        ({"v": half(3, 2, 64)}, "v must have shape"),
        ({"v_cache": half(1, 16, 2, 32)}, "v_cache must have shape"),
    ],
    "scaled_dot_product_attention": [
        ({"query": half(32)}, r"query must be \[..., tokens, dim\]"),
        ({"key": half(2, 2, 5, 32), "value": half(2, 2, 5, 32)}, "needs enable_gqa=True"),
        ({"key": half(2, 3, 5, 32), "value": half(2, 3, 5, 32), "enable_gqa": True}, "4 heads do not divide among 3"),
        ({"key": half(3, 4, 5, 32)}, "do not broadcast"),
        ({"value": half(2, 4, 6, 32)}, "value's tokens"),
        ({"attn_mask": half(3, 4)}, "does not broadcast"),
        ({"attn_mask": ints(3, 5)}, "attn_mask must be torch.bool"),
    ],
    "int8_attention": [
        ({"qkv": half(6, 2, 3, 32)}, "qkv must be torch.int8"),
        ({"qkv": torch.zeros(6, 3, 2, 32, dtype=torch.int8)}, "qkv must have shape"),
        ({"interleaved": True}, "interleaved qkv must be"),
        ({"out_scale": 0.0}, "out_scale must be positive"),
        ({"qk_scale": None}, "qk_scale must be a finite"),
    ],
}


class LaunchedError(Exception):
    pass


@pytest.fixture(autouse=True)
def nothing_runs(monkeypatch):
    def run(*arguments):
        raise LaunchedError

    for runner in ("_run_kernels", "_run_reference"):
        monkeypatch.setattr(f"autotune.api.function.{runner}", run)


@pytest.mark.parametrize("name", GOOD)
def test_the_calls_are_good_but_for_the_mistakes(name):
    with pytest.raises(LaunchedError):
        getattr(autotune, name)(**GOOD[name])


@pytest.mark.parametrize(
    ("name", "changes", "message"), [(name, *mistake) for name, mistakes in MISTAKES.items() for mistake in mistakes]
)
def test_a_mistake_is_named(name, changes, message):
    with pytest.raises(InvalidInputError, match=message):
        getattr(autotune, name)(**GOOD[name] | changes)


@pytest.mark.parametrize("name", ["flash_attn_func", "flash_attn_varlen_func", "scaled_dot_product_attention"])
def test_training_is_refused(name):
    function, (first, tensor) = getattr(autotune, name), next(iter(GOOD[name].items()))
    with pytest.raises(UnsupportedError, match="inference only: dropout_p"):
        function(**GOOD[name], dropout_p=0.1)
    needing_gradients = GOOD[name] | {first: tensor.clone().requires_grad_()}
    with pytest.raises(UnsupportedError, match=f"{first} needs gradients"):
        function(**needing_gradients)
    with torch.no_grad(), pytest.raises(LaunchedError):
        function(**needing_gradients)
