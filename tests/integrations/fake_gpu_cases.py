"""Run by test_vllm_layer.py, in a process that compiles. They check what reaches the CUDA driver."""

import random

import pytest
import torch

import autotune
from autotune.api.append import append_rotated, rotate
from autotune.dispatch import warm_calls
from autotune.integrations.vllm.attention import Layer, Step
from autotune.integrations.vllm.latent import LatentLayer, keys_at_once, plan_chunks
from autotune.integrations.vllm.pages import PageLayout
from autotune.integrations.vllm.warmup import Limits, Warmup
from tests.dispatch.fake_gpu import FakeGpu

LIMITS = Limits(sequences=20, tokens=300, context=3000)


@pytest.fixture(scope="session")
def gpu():
    return FakeGpu()


def layer_with(cache_dtype):
    return Layer(heads=4, kv_heads=2, layout=PageLayout(cache_dtype, 32, 32), dtype=torch.float16, scale=1.0)


def caches_of(layer):
    layers = torch.empty(7, 3, 2, 48, layer.layout.token_bytes, dtype=torch.uint8)
    return layer.layout.views(layers[:, 1], torch.float16, (None, None))


def projections(tokens):
    return torch.empty(tokens, 8, 32, dtype=torch.float16).split([4, 2, 2], 1)


def steps(causal):
    draw = random.Random(0)
    for _ in range(300):
        batch = draw.randint(1, LIMITS.sequences)
        longest = min(round(2 ** draw.uniform(0, 9)), LIMITS.tokens - batch + 1)
        tokens = draw.randint(longest + batch - 1, min(longest * batch, LIMITS.tokens))
        starts, table = torch.zeros(batch + 1, dtype=torch.int32), torch.zeros(batch, 63, dtype=torch.int32)
        slots = torch.zeros(2, 301, dtype=torch.int64)[1, :tokens]
        yield Step(tokens, longest, draw.randint(longest, LIMITS.context), starts, starts[:-1], table, slots, causal)


def test_no_step_needs_a_new_binary_after_warm_up(gpu):
    layer = layer_with("q8_0/q4_0")
    Warmup().run(layer, True, 48, LIMITS, torch.device("cpu"))
    loads, caches = gpu.loads, caches_of(layer)
    for step in steps(causal=True):
        q, k, v = projections(step.num_actual_tokens)
        with gpu.watching() as launched:
            layer.attend(q, k, v, caches, step, q.new_empty(q.shape))
        assert [launch.name for launch in launched].count("append_kernel") == 1
        layer.attend(q, None, None, caches, step, q.new_empty(q.shape))
        append_rotated(*caches, k, v, step.slot_mapping, None)
    assert gpu.loads == loads


def test_no_encoding_needs_a_new_binary_after_warm_up(gpu):
    layer = layer_with("auto")
    Warmup().run(layer, False, None, LIMITS, torch.device("cpu"))
    loads = gpu.loads
    for step in steps(causal=False):
        q, k, v = projections(step.num_actual_tokens)
        layer.encode(q, k, v, step, q.new_empty(q.shape))
    assert gpu.loads == loads


def test_no_mla_step_needs_a_new_binary_after_warm_up(gpu, monkeypatch):
    monkeypatch.setattr("autotune.integrations.vllm.latent.MOST_DECOMPRESSED_KEYS", 512)
    limits, layout = Limits(sequences=3, tokens=300, context=2000), PageLayout("q8_0", 320, 256, latent=True)
    layer = LatentLayer(Layer(heads=8, kv_heads=1, layout=layout, dtype=torch.float16, scale=1.0), 96, 32)
    Warmup().run_latent(layer, 16, 128, limits, torch.device("cpu"))
    loads, draw, table = gpu.loads, random.Random(0), torch.zeros(3, 125, dtype=torch.int32)
    pool = torch.zeros(7, 3, 1, 16, layout.token_bytes, dtype=torch.uint8)[:, 1]
    caches = layout.views(pool, torch.float16, (None, None))
    for _ in range(60):
        batch, longest = draw.randint(1, 3), round(2 ** draw.uniform(0, 7))
        starts, tokens = torch.zeros(batch + 1, dtype=torch.int32), longest + batch - 1
        rows, slots = torch.empty(tokens, 1, 384).half(), torch.zeros(tokens, dtype=torch.int64)
        layer.append(rows[..., :256].contiguous(), rows[..., 320:], caches, slots)
        step = Step(tokens, longest, draw.randint(longest, 2000), starts, starts[:-1], table[:batch], slots, True)
        layer.attend_absorbed(rows.new_empty(tokens, 8, 320), caches, step)

        queries = draw.choice([[draw.randint(129, 300)], [144], [129, draw.randint(129, 171)]])
        keys = [count + draw.choice([0, 40, 513 - count, draw.randint(0, 1700)]) for count in queries]
        chunks, q = plan_chunks(queries, keys, table, 16, keys_at_once(*limits)), rows.new_empty(sum(queries), 8, 96)
        layer.attend_decompressed(q, caches, chunks, lambda x: x.new_empty(len(x), 8 * 64), q.new_empty(len(q), 8, 32))
    assert gpu.loads == loads


def test_other_counts_of_tokens_are_warm_and_launched_as_if_cold(gpu):
    caches, (q, k, v), slots = caches_of(layer_with("q8_0/q4_0")), projections(72), torch.zeros(72, dtype=torch.int64)

    def launches(tokens):
        with gpu.watching() as launched:
            append_rotated(*caches, k[:tokens], v[:tokens], slots[:tokens], q[:tokens])
            rotate(q[:tokens])
        # Less the addresses, and the stride of a batch of one.
        return [(each.grid_and_block, [n for n in each.parameters if n < 2**13]) for each in launched]

    autotune.reload()
    first, second = launches(66), launches(71)
    assert len(warm_calls.entries) == 2
    autotune.reload()
    assert first != second == launches(71)
