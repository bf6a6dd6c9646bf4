"""`flash_attn_varlen_func` on pages, as an engine calls it."""

import itertools
import json

import pytest
import torch

import autotune
from autotune.dispatch import warm_calls
from tests.kernels.oracle import assert_attention, int32, randn


class Engine:
    """A pool of pages, dealt out in reverse."""

    def __init__(self, device, page_size=16, rows=4, room=160, heads=2, head_dim=32):
        self.device, self.heads, width = device, heads, -(-room // page_size)
        self.k, self.v = randn(2, rows * width, page_size, 1, head_dim, device=device)
        self.table = torch.arange(rows * width, dtype=torch.int32, device=device).flip(0).view(rows, width)

    def inputs(self, sequences):
        queries, keys = zip(*sequences, strict=True)
        q = randn(sum(queries), self.heads, self.k.shape[-1], device=self.device)
        return q, int32([0, *itertools.accumulate(queries)], self.device), int32(keys, self.device)

    def attend(self, q, starts, used, max_q, max_k, **keywords):
        table = self.table[: len(used)]
        return autotune.flash_attn_varlen_func(
            q, self.k, self.v, starts, None, max_q, max_k, block_table=table, seqused_k=used, **keywords
        )

    def check(self, out, q, sequences, **features):
        start = 0
        for pages, (queries, keys) in zip(self.table.long(), sequences, strict=False):
            k, v = (pool[pages].flatten(0, 1)[:keys] for pool in (self.k, self.v))
            assert_attention(out[start : start + queries], q[start : start + queries], k, v, **features)
            start += queries


MIXED = [(1, 150), (21, 60), (3, 9)]


@pytest.mark.parametrize("page_size", [1, 48])
def test_any_page_size(device, page_size):
    engine = Engine(device, page_size)
    q, starts, used = engine.inputs(MIXED)
    engine.check(engine.attend(q, starts, used, 21, 150, causal=True), q, MIXED, causal=True)


@pytest.mark.parametrize("bounds", [(1, 0), (2**20, 2**20)])
def test_bounds_do_not_decide_the_result(device, bounds):
    engine = Engine(device)
    q, starts, used = engine.inputs(MIXED)
    engine.check(engine.attend(q, starts, used, *bounds), q, MIXED)


def test_a_sequence_longer_than_its_row_of_the_table_is_nan(device):
    engine = Engine(device)
    q, starts, used = engine.inputs([(1, 30), (1, 161), (21, 999)])
    out = engine.attend(q, starts, used, 21, 160, causal=True)
    engine.check(out, q, [(1, 30)], causal=True)
    assert out[1:].isnan().all()


def test_a_cache_with_no_room_is_nan_only_where_keys_are_claimed(device):
    engine = Engine(device, room=0)
    q, starts, used = engine.inputs([(1, 0), (0, 4), (2, 5), (1, 0)])
    out, lse, _ = engine.attend(q, starts, used, 2, 5, return_attn_probs=True)
    assert (out[1:3].isnan().all(), lse[:, 1:3].isnan().all()) == (True, True)
    assert (out[::3].any(), lse[:, ::3].isposinf().all()) == (False, True)
    out = autotune.flash_attn_with_kvcache(q[:, None], engine.k, engine.v, cache_seqlens=used, block_table=engine.table)
    assert out.isnan().flatten(1).all(1).tolist() == [False, True, True, False]


def test_steps_of_one_bucket_are_recorded_as_one_problem(device, tmp_path):
    engine = Engine(device)
    with autotune.record(path := tmp_path / "calls.jsonl"):
        for sequences in ([(1, 5), (1, 9)], [(1, 40), (1, 3), (1, 77)]):
            engine.attend(*engine.inputs(sequences), 1, max(keys for _, keys in sequences), causal=True)
    (entry,) = map(json.loads, path.read_text().splitlines())
    assert (entry["calls"], entry["problem"]["phase"], entry["problem"]["batch"]) == (2, "step", 4)


@pytest.mark.gpu
@pytest.mark.parametrize("returns_lse", [False, True])
def test_one_warm_call_serves_changing_sizes(returns_lse):
    engine = Engine("cuda", heads=4, head_dim=128)
    for sequences in (MIXED, [(30, 160), (1, 2)], [(1, 1), (2, 70), (50, 51), (1, 99)]):
        q, starts, used = engine.inputs(sequences)
        bounds = map(max, zip(*sequences, strict=True))
        result = engine.attend(q, starts, used, *bounds, causal=True, return_attn_probs=returns_lse)
        engine.check(result[0] if returns_lse else result, q, sequences, causal=True)
        if returns_lse:
            on_cpu = [part.cpu() for part in (q, engine.k, engine.v, engine.table[: len(used)], used)]
            first_key = on_cpu[1][on_cpu[3][0].long()].flatten(0, 1)[: sequences[0][1], 0].float()
            scores = on_cpu[0][sequences[0][0] - 1].float() @ first_key.T * 128**-0.5
            assert result[1].shape == (4, len(q))
            torch.testing.assert_close(result[1][:, sequences[0][0] - 1].cpu(), scores.logsumexp(-1), atol=1e-3, rtol=0)
    assert len(warm_calls.entries) == 1
    with pytest.raises(autotune.InvalidInputError, match="seqused_k must have shape"):
        engine.attend(q, starts[:-1], used, 50, 99, causal=True, return_attn_probs=returns_lse)


@pytest.mark.gpu
def test_one_graph_replays_any_mix():
    engine = Engine("cuda", room=4000, heads=4, head_dim=128)
    q, starts, used = engine.inputs([(150, 150)] * 4)
    engine.attend(q, starts, used, 600, 2**17, causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = engine.attend(q, starts, used, 600, 2**17, causal=True)
    for sequences in ([(1, 4000)] * 4, [(597, 3000), (1, 5), (0, 0), (2, 900)], [(0, 0), (40, 4000), (0, 0), (0, 0)]):
        _, new_starts, new_used = engine.inputs(sequences)
        starts.copy_(new_starts), used.copy_(new_used)
        graph.replay()
        engine.check(out, q, sequences, causal=True)
