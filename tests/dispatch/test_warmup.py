"""Whether the lengths that `warmup` compiles for reach the binaries of the lengths between them."""

import dataclasses
import functools
import random

import pytest

from autotune import lookup
from autotune.api.warmup import _ladder
from autotune.devices import Gpu
from autotune_db import Store
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.space import _binary_key
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from tests.store.factories import H100, attention_winner


def default_binary(target, problem):
    return ATTENTION.compile_key(problem, ATTENTION.default_configs(problem, target)[0])


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
@pytest.mark.parametrize(("heads", "head_dim"), [(16, 256), (40, 128), (96, 128)])
def test_the_last_chunk_of_any_prompt_finds_its_default_compiled(arch, heads, head_dim):
    sizes = {"heads": heads, "kv_heads": 8, "head_dim": head_dim, "q_len": 512, "seqlen": 32768}
    chunk = AttentionProblem.from_fields({"kv_quant": "q8_0", **sizes})

    def binary_of(problem):
        return _binary_key(problem, ATTENTION.default_configs(problem, KNOWN_TARGETS[arch])[0])

    warmed = set(map(binary_of, _ladder(chunk)))
    draw = random.Random(0)
    for _ in range(300):
        seqlen = round(chunk.seqlen ** draw.random())
        last = chunk.replace(seqlen=seqlen, q_len=round(min(chunk.q_len, seqlen) ** draw.random()))
        assert binary_of(last) in warmed, last.describe()


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
@pytest.mark.parametrize("warmed_batch", [1, 8, 64])
def test_a_decode_finds_its_default_compiled_at_other_batch_sizes(warmed_batch, arch):
    decode = AttentionProblem.from_fields({"phase": "decode", "head_dim": 256, "seqlen": 8192, "batch": warmed_batch})
    binary_of = functools.partial(default_binary, KNOWN_TARGETS[arch])
    others = {binary_of(decode.replace(batch=batch, seqlen=seqlen)) for batch in (1, 3, 20) for seqlen in (700, 5000)}
    assert len(others) == 2
    assert others <= set(map(binary_of, _ladder(decode)))


@pytest.mark.parametrize(
    ("multiprocessors", "kv_heads", "seqlen"),
    [(132, 1, 1600), (132, 8, 512), (132, 8, 1400), (132, 8, 9000), (132, 40, 2048), (114, 8, 1800), (132, 96, 1500)],
)
@pytest.mark.parametrize(("head_dim", "group"), [(128, 1), (64, 4), (128, 16), (64, 12), (256, 2)])
def test_a_decode_is_compiled_for_every_batch(multiprocessors, kv_heads, seqlen, head_dim, group):
    target = dataclasses.replace(KNOWN_TARGETS["sm90"], multiprocessors=multiprocessors)
    sizes = {"heads": group * kv_heads, "kv_heads": kv_heads, "head_dim": head_dim, "seqlen": seqlen}
    decode = AttentionProblem.from_fields({"phase": "decode", **sizes})
    binary_of = functools.partial(default_binary, target)
    batches = [*range(1, 200), 300, 700, 5000]
    calls = (
        decode.replace(batch=batch, seqlen=keys)
        for batch in batches
        for keys in (seqlen, seqlen * 3 // 4, min(seqlen, 1600))
    )
    assert set(map(binary_of, calls)) <= set(map(binary_of, _ladder(decode)))


@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_large_batch_warms_the_smallest_and_shortest_too(head_dim):
    decode = AttentionProblem.from_fields({"phase": "decode", "batch": 32, "head_dim": head_dim, "seqlen": 8192})
    binary_of = functools.partial(default_binary, KNOWN_TARGETS["sm90"])
    others = {binary_of(decode.replace(batch=batch, seqlen=seqlen)) for batch in (1, 8) for seqlen in (7, 200, 300)}
    assert others <= set(map(binary_of, _ladder(decode)))


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
def test_a_quantized_batch_too_short_for_stream_k_finds_its_default_compiled(arch):
    decode = AttentionProblem.from_fields({"phase": "decode", "head_dim": 128, "seqlen": 8192, "kv_quant": "q8_0"})
    binary_of = functools.partial(default_binary, KNOWN_TARGETS[arch])
    others = {binary_of(decode.replace(batch=batch, seqlen=seqlen)) for batch in (8, 40) for seqlen in (700, 1499)}
    assert others <= set(map(binary_of, _ladder(decode)))


def test_the_winners_of_other_batches_are_compiled_too():
    gpu, shape = Gpu(H100, KNOWN_TARGETS["sm90"]), {"seqlen": 8192, "head_dim": 128, "kv_quant": "none"}
    winners = [attention_winner(H100, problem=shape | {"batch": batch}) for batch in (1, 40)]
    Store(writable=True).add(dataclasses.replace(each, config=each.config | {"stages": 3}) for each in winners)
    lookup.reload()
    ladder = _ladder(ATTENTION.problem_from_json(winners[0].problem))
    served = [next(lookup.choices(ATTENTION, rung, gpu)).config for rung in ladder]
    assert all(each.config | {"stages": 3} in served for each in winners)


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
@pytest.mark.parametrize("heads", [16, 128])
def test_a_latent_decode_is_compiled_for_any_fewer_drafts(heads, arch):
    shape = {"heads": heads, "kv_heads": 1, "head_dim": 576, "v_head_dim": 512, "latent": True}
    drafts = AttentionProblem.from_fields({"phase": "decode", "batch": 8, "q_len": 8, "seqlen": 4096, **shape})
    binary_of = functools.partial(default_binary, KNOWN_TARGETS[arch])
    assert {binary_of(drafts.replace(q_len=q_len)) for q_len in range(1, 8)} <= set(map(binary_of, _ladder(drafts)))
