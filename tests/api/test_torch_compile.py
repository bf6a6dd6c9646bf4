"""The functions as `torch.library` ops."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import autotune
from tests.kernels.oracle import int32, randn


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def every_function(q, k, v, cu_seqlens, slots, qkv):
    autotune.append_kv(k, v, q[0], q[0], slots)
    lengths = cu_seqlens[1:]
    return (
        *autotune.flash_attn_func(q, k, v, causal=True, return_attn_probs=True),
        autotune.flash_attn_varlen_func(q[0], k[0], v[0], cu_seqlens, cu_seqlens, 2, 2),
        autotune.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths),
        autotune.flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=lengths),
        autotune.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)),
        autotune.int8_attention(qkv, cu_seqlens, 2, 0.001, 0.1),
    )


def inputs_of_every_function(device):
    torch.manual_seed(0)
    q, k, v = (randn(1, tokens, 1, 32, device=device) for tokens in (2, 16, 16))
    qkv = torch.randint(-127, 128, (2, 1, 3, 32), dtype=torch.int8, device=device)
    return q, k, v, int32([0, 2], device), int32([7, -1], device), qkv


def test_every_function_compiles_whole_and_passes_opcheck(device):
    ops = {}

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "autotune":
                ops[target] = args
            return super().call_function(target, args, kwargs)

    compiled = torch.compile(every_function, fullgraph=True, backend=lambda graph, inputs: Recorder(graph).run)
    outs = compiled(*inputs_of_every_function(device))
    torch.testing.assert_close(outs, every_function(*inputs_of_every_function(device)), atol=0, rtol=0)
    assert len(ops) == 9
    for op, args in ops.items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("kv_quant", ["none", "q8_0"])
def test_two_appending_decode_steps(device, kv_quant):
    def two_steps(q, k_cache, v_cache, lengths):
        first = autotune.flash_attn_with_kvcache(q, k_cache, v_cache, q, q, cache_seqlens=lengths)
        return autotune.flash_attn_with_kvcache(first, k_cache, v_cache, first, q, cache_seqlens=lengths + 1)

    def run(function):
        torch.manual_seed(0)
        q, caches = randn(1, 1, 1, 32, device=device), randn(2, 1, 20, 1, 32, device=device)
        if kv_quant == "none":  # views of one pool
            return function(q, *caches, int32([3], device)), caches
        caches = [autotune.quantize_kv(values, kv_quant) for values in caches]
        return function(q, *caches, int32([3], device)), [cache.to_ggml() for cache in caches]

    torch.testing.assert_close(run(torch.compile(two_steps, fullgraph=True)), run(two_steps), atol=0, rtol=0)


def test_append_kv_to_views_of_one_pool(device):
    def two_steps(q, k_cache, v_cache, slots):
        autotune.append_kv(k_cache, v_cache, q[0], -q[0], slots)
        first = autotune.flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=slots + 1)
        autotune.append_kv(k_cache, v_cache, first[0], q[0], slots + 1)
        return first

    def run(function):
        torch.manual_seed(0)
        q, pool = randn(1, 1, 1, 32, device=device), randn(2, 1, 32, 1, 32, device=device)
        return function(q, *pool, int32([3], device)), pool

    torch.testing.assert_close(run(torch.compile(two_steps, fullgraph=True)), run(two_steps), atol=0, rtol=0)


def test_new_lengths_do_not_recompile(device):
    def attend(q, cu_seqlens, longest):
        packed = autotune.flash_attn_varlen_func(q[0], q[0], q[0], cu_seqlens, cu_seqlens, longest, longest)
        heads_first = q.transpose(1, 2)
        dense = autotune.scaled_dot_product_attention(heads_first, heads_first, heads_first).transpose(1, 2)
        return packed + dense + autotune.flash_attn_with_kvcache(q, q, q, cache_seqlens=longest, max_seqlen=longest)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, fullgraph=True, backend=counter)
    for tokens in (3, 4, 5, 9):
        arguments = (randn(1, tokens, 1, 32, device=device), int32([0, tokens], device), tokens)
        assert torch.equal(compiled(*arguments), attend(*arguments))
    assert counter.frame_count == 2  # the first size, and then any size


def test_a_first_use_inside_a_compiled_function(run_compiling):
    script = """
import torch, autotune
q = torch.ones(1, 2, 1, 16, dtype=torch.float16)
print(torch.compile(lambda q: autotune.flash_attn_func(q, q, q), fullgraph=True, backend="eager")(q).sum().item())
"""
    assert run_compiling("-c", script) == "32.0\n"


@pytest.mark.gpu
def test_inductors_cuda_graphs():
    def attend(q, k, v):
        return autotune.flash_attn_func(q, k, v) + 1

    compiled = torch.compile(attend, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        tensors = (randn(1, 1, 4, 64, device="cuda"), *(randn(1, 4096, 2, 64, device="cuda") for _ in "kv"))
        assert torch.equal(compiled(*tensors), attend(*tensors))
