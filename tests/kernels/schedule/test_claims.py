"""The counter from which programs claim a step's pieces, in scratch that nothing has zeroed."""

import pytest
import torch
import triton
import triton.language as tl

import autotune
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.schedule.claims import MARK, claim_next
from tests.kernels.oracle import int32


@triton.jit(do_not_specialize=["pieces"])
def take_all(counter, taken, pieces):
    index = tl.program_id(0)
    while index < pieces:
        tl.atomic_add(taken + index, 1)
        index = claim_next(counter, index, pieces)


@pytest.mark.parametrize("garbage", [0, -1, 5, MARK.value - 1, MARK.value + 10**6, 2**63 - 1], ids=hex)
@pytest.mark.parametrize("pieces", [2, 7, 300])
def test_each_piece_is_claimed_once_and_the_counter_is_wiped(device, garbage, pieces):
    programs, pieces = (500, 100 * pieces) if device == "cuda" else (3, pieces)
    counter, taken = torch.tensor([garbage], device=device), int32([0] * pieces, device)
    take_all[(programs,)](counter, taken, pieces)
    assert (taken.tolist(), counter.item()) == ([1] * pieces, 0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:autotune skips")
def test_graphs_on_two_streams_give_the_same_bits_at_each_replay():
    runs = []
    for mix in ("30*1:~900+1900:2500", "700:700+9*1:~2000+60:9000"):
        problem = ATTENTION.problem_from_json({"mix": mix, "head_dim": 128})
        call = ATTENTION.make_inputs(problem, "cuda", 0)
        # Each call has its own queries. Otherwise a piece that was left out would find the right partials of the last.
        queries = [*torch.randn(5, *call.q.shape, device="cuda", dtype=call.q.dtype), call.q]

        def run(call=call, problem=problem, queries=queries):
            pages = {"block_table": call.block_table, "seqused_k": call.seqused_k, "causal": True}
            sizes = (call.cu_seqlens_q, None, problem.q_len, problem.seqlen)
            return [autotune.flash_attn_varlen_func(q, call.k, call.v, *sizes, **pages) for q in queries]

        firsts, graph = run(), torch.cuda.CUDAGraph()
        call.out.copy_(firsts[-1])
        assert ATTENTION.checker(problem, call)().passed
        with torch.cuda.graph(graph):  # back to back, these share their scratch
            runs.append((torch.cuda.Stream(), graph, run, firsts, run()))
    for _ in range(30):
        torch.cuda.synchronize()
        for stream, graph, _, _, outs in runs:
            with torch.cuda.stream(stream):
                for out in outs:
                    out.fill_(torch.nan)
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(torch.stack(outs), torch.stack(firsts)) for *_, firsts, outs in runs)
