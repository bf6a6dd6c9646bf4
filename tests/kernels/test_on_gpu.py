"""What only a GPU can show."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

import autotune
from autotune.ops.attention.public import public_call
from autotune_kernels.attention.op import ATTENTION
from autotune_sweeps import load_workload
from tests.kernels.oracle import assert_attention, int32, randn

pytestmark = pytest.mark.gpu

FMHA = load_workload(["fmha"]).problems


def binary_group(problem):
    return problem.dtype, problem.head_dim, problem.varlen, problem.interleaved


@pytest.mark.parametrize("group", dict.fromkeys(map(binary_group, FMHA)), ids=str)
def test_the_fmha_problems_through_the_public_functions(group):
    for problem in FMHA:
        if binary_group(problem) == group:
            call = ATTENTION.make_inputs(problem, "cuda", 0)
            check = ATTENTION.checker(problem, call)
            call.out.copy_(public_call(problem, call)())
            assert check().passed, f"{problem.describe()}: {check()}"


@pytest.mark.parametrize("kv_quant", ["none", "q8_0"])
def test_a_graph_captured_on_short_lengths_replays_on_long_ones(kv_quant):
    q, (k, v) = randn(2, 1, 4, 64, device="cuda"), randn(2, 2, 4096, 2, 64, device="cuda")
    if kv_quant != "none":
        k, v = autotune.quantize_kv(k, kv_quant), autotune.quantize_kv(v, kv_quant)
    new_k, new_v = randn(2, 2, 1, 2, 64, device="cuda")
    lengths = int32([1, 1], "cuda")
    autotune.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = autotune.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=lengths)
    lengths.copy_(int32([4000, 17], "cuda"))
    graph.replay()
    for row, length in enumerate((4001, 18)):
        assert_attention(out[row], q[row], k[row, :length], v[row, :length])


CAPTURED = {
    "packed": {"varlen": True, "min_seqlen": 1},
    "packed, int8": {"varlen": True, "min_seqlen": 1, "dtype": "int8", "causal": False, "heads": 2, "seqlen": 300},
    "a mask": {"bias": "mask", "seqlen": 300},
    "a chunk in pages": {"q_len": 150, "min_seqlen": 150, "page_size": 16},
    "a decode in quantized pages": {"q_len": 1, "min_seqlen": 1, "page_size": 16, "kv_quant": "q4_0"},
    "a crowded decode in large pages": {"q_len": 1, "min_seqlen": 1, "page_size": 256, "batch": 128},
}


@pytest.mark.filterwarnings("error:autotune skips")
@pytest.mark.parametrize("case", CAPTURED)
def test_a_graph_replays_on_new_queries_lengths_and_block_tables(case):
    sizes = {"batch": 5, "heads": 4, "kv_heads": 2, "head_dim": 64, "seqlen": 2100}
    problem = ATTENTION.problem_from_json(sizes | CAPTURED[case])
    call = ATTENTION.make_inputs(problem, "cuda", 0)
    run, graph = public_call(problem, call), torch.cuda.CUDAGraph()
    before = run()
    with torch.cuda.graph(graph):
        out = run()
    for starts in {id(starts): starts for starts in (call.cu_seqlens_q, call.cu_seqlens_k)}.values():
        if starts is not None:
            starts.copy_(starts[-1] - starts.flip(0))
    for tensor in (call.q, call.seqused_k, call.block_table):
        if tensor is not None:
            tensor.copy_(tensor.flip(0))
    graph.replay()
    call.out.copy_(out)
    assert ATTENTION.checker(problem, call)().passed
    assert not torch.equal(out, before)


def test_decode_at_every_length():
    q, (k, v) = randn(1, 1, 4, 64, device="cuda"), randn(2, 1, 4096, 2, 64, device="cuda")
    outs = torch.cat([autotune.flash_attn_func(q, k[:, :length], v[:, :length]) for length in range(1, 4097)], dim=1)
    for first in range(0, 4096, 512):  # causal attention holds each length in a row
        last = first + 512
        assert_attention(outs[:, first:last], q.expand(-1, 512, -1, -1), k[:, :last], v[:, :last], causal=True)


def test_eight_threads_on_their_own_streams_during_reloads():
    inputs = [(randn(1, 1, 4, 64, device="cuda"), *randn(2, 1, 4096, 2, 64, device="cuda")) for _ in range(8)]
    torch.cuda.synchronize()
    start = Barrier(9)

    def work(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            start.wait()
            return [autotune.flash_attn_func(*tensors) for _ in range(50)]

    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(work, tensors) for tensors in inputs]
        start.wait()
        for _ in range(20):
            autotune.reload()
    torch.cuda.synchronize()
    for future, tensors in zip(futures, inputs, strict=True):
        first, *others = future.result()
        assert_attention(first, *tensors)
        assert all(torch.equal(first, other) for other in others)


def test_a_warm_call_does_not_wait_for_the_gpu():
    q, (k, v) = randn(1, 1, 4, 64, device="cuda"), randn(2, 1, 4096, 2, 64, device="cuda")
    first = autotune.flash_attn_func(q, k, v)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = autotune.flash_attn_func(q, k, v)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)


def test_tensors_on_the_cpu_and_a_gpu_are_refused():
    q = randn(1, 1, 4, 64, device="cuda")
    with pytest.raises(autotune.InvalidInputError, match="cache_seqlens is on cpu, but q is on cuda:0"):
        autotune.flash_attn_with_kvcache(q, q, q, cache_seqlens=int32([1], "cpu"))


def test_a_call_follows_its_tensors_to_another_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for _ in range(2):
        q, (k, v) = randn(1, 1, 4, 64, device="cuda:1"), randn(2, 1, 4096, 2, 64, device="cuda:1")
        out = autotune.flash_attn_func(q, k, v)
        assert (out.device, torch.cuda.current_device()) == (q.device, 0)
        assert_attention(out, q, k, v)
    with pytest.raises(autotune.InvalidInputError, match="k is on cuda:0, but q is on cuda:1"):
        autotune.flash_attn_func(q, k.to("cuda:0"), v)
