"""Whether the lengths that `warmup` compiles for reach the binaries of the lengths between them."""

import dataclasses
import functools
import random

import pytest

from autotune import lookup
from autotune.api.warmup import _ladder, _load_all_forms
from autotune.devices import Gpu
from autotune_db import Store
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.space import binary_key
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
        return binary_key(ATTENTION.default_configs(problem, KNOWN_TARGETS[arch])[0])

    warmed = set(map(binary_of, _ladder(chunk, KNOWN_TARGETS[arch])))
    draw = random.Random(0)
    for _ in range(300):
        seqlen = round(chunk.seqlen ** draw.random())
        last = chunk.replace(seqlen=seqlen, q_len=round(min(chunk.q_len, seqlen) ** draw.random()))
        assert binary_of(last) in warmed, last.describe()


@pytest.mark.parametrize(("q_len", "seqlen"), [(512, 8192), (2048, 2048)])
def test_lengths_that_a_winner_with_its_heads_apart_does_not_serve_are_compiled_too(q_len, seqlen):
    tuned = AttentionProblem.from_fields({"head_dim": 128, "q_len": q_len, "seqlen": seqlen})
    target = KNOWN_TARGETS["sm90"]
    winner = ATTENTION.default_configs(tuned, target)[0] | {"packs_heads": False}

    def binary_of(problem):
        serves = ATTENTION.carries_over(winner, tuned, problem, target)
        return binary_key(winner if serves else ATTENTION.default_configs(problem, target)[0])

    shorter = [tuned.replace(q_len=count, seqlen=count if q_len == seqlen else seqlen) for count in range(128, q_len)]
    assert set(map(binary_of, shorter)) <= set(map(binary_of, _ladder(tuned, target)))


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
@pytest.mark.parametrize("warmed_batch", [1, 8, 64])
def test_a_decode_finds_its_default_compiled_at_other_batch_sizes(warmed_batch, arch):
    decode = AttentionProblem.from_fields({"phase": "decode", "head_dim": 256, "seqlen": 8192, "batch": warmed_batch})
    binary_of = functools.partial(default_binary, KNOWN_TARGETS[arch])
    others = {binary_of(decode.replace(batch=batch, seqlen=seqlen)) for batch in (1, 3, 20) for seqlen in (700, 5000)}
    assert len(others) == 2
    assert others <= set(map(binary_of, _ladder(decode, KNOWN_TARGETS[arch])))


@pytest.mark.parametrize(
    ("multiprocessors", "kv_heads", "seqlen"),
    [(132, 1, 1600), (132, 8, 512), (132, 8, 1400), (132, 8, 9000), (132, 40, 2048), (114, 8, 1800), (132, 96, 1500)],
)
@pytest.mark.parametrize(
    ("head_dim", "group", "bandwidth"), [(128, 1, 0), (64, 4, 3350e9), (128, 16, 2000e9), (64, 12, 4814e9), (256, 2, 0)]
)
def test_a_decode_is_compiled_for_every_batch(multiprocessors, kv_heads, seqlen, head_dim, group, bandwidth):
    target = dataclasses.replace(KNOWN_TARGETS["sm90"], multiprocessors=multiprocessors, memory_bandwidth=bandwidth)
    sizes = {"heads": group * kv_heads, "kv_heads": kv_heads, "head_dim": head_dim, "seqlen": seqlen}
    decode = AttentionProblem.from_fields({"phase": "decode", **sizes})
    binary_of = functools.partial(default_binary, target)
    batches = [*range(1, 200), 300, 700, 5000]
    calls = (
        decode.replace(batch=batch, seqlen=keys)
        for batch in batches
        for keys in (seqlen, seqlen * 3 // 4, min(seqlen, 1600))
    )
    assert set(map(binary_of, calls)) <= set(map(binary_of, _ladder(decode, target)))


@pytest.mark.parametrize(
    ("multiprocessors", "bandwidth", "fields"),
    [
        (132, 4814e9, {"head_dim": 128, "v_head_dim": 64}),
        (132, 4814e9, {"head_dim": 128, "v_head_dim": 64, "page_size": 16}),
        (78, 4022e9, {"head_dim": 64}),
    ],
    ids=str,
)
def test_a_default_that_only_a_few_batches_get_is_compiled(multiprocessors, bandwidth, fields):
    target = dataclasses.replace(KNOWN_TARGETS["sm90"], multiprocessors=multiprocessors, memory_bandwidth=bandwidth)
    decode = AttentionProblem.from_fields({"phase": "decode", "seqlen": 2048} | fields)
    binary_of = functools.partial(default_binary, target)
    calls = (decode.replace(batch=batch) for batch in range(1, 200))
    assert set(map(binary_of, calls)) <= set(map(binary_of, _ladder(decode, target)))


@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_large_batch_warms_the_smallest_and_shortest_too(head_dim):
    decode = AttentionProblem.from_fields({"phase": "decode", "batch": 32, "head_dim": head_dim, "seqlen": 8192})
    binary_of = functools.partial(default_binary, KNOWN_TARGETS["sm90"])
    others = {binary_of(decode.replace(batch=batch, seqlen=seqlen)) for batch in (1, 8) for seqlen in (7, 200, 300)}
    assert others <= set(map(binary_of, _ladder(decode, KNOWN_TARGETS["sm90"])))


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
def test_a_quantized_batch_too_short_to_balance_finds_its_default_compiled(arch):
    decode = AttentionProblem.from_fields({"phase": "decode", "head_dim": 128, "seqlen": 8192, "kv_quant": "q8_0"})
    binary_of = functools.partial(default_binary, KNOWN_TARGETS[arch])
    others = {binary_of(decode.replace(batch=batch, seqlen=seqlen)) for batch in (8, 40) for seqlen in (700, 1499)}
    assert others <= set(map(binary_of, _ladder(decode, KNOWN_TARGETS[arch])))


def test_lengths_too_short_for_a_balanced_winner_find_their_default_compiled():
    tuned = AttentionProblem.from_fields({"phase": "decode", "batch": 8, "head_dim": 128, "seqlen": 4096})
    target = KNOWN_TARGETS["sm90"]
    winner = ATTENTION.default_configs(tuned, target)[0] | {"stages": 2, "splits_per_sm": 1}
    shorter = tuned.replace(seqlen=2000)
    assert not ATTENTION.carries_over(winner, tuned, shorter, target)
    unserved = [rung for rung in _ladder(tuned, target) if not ATTENTION.carries_over(winner, tuned, rung, target)]
    assert default_binary(target, shorter) in {default_binary(target, rung) for rung in unserved}


def test_a_default_that_takes_over_from_a_winner_at_some_batches_is_compiled(monkeypatch):
    shape, gpu = {"batch": 40, "seqlen": 8192, "head_dim": 128, "kv_quant": "none"}, Gpu(H100, KNOWN_TARGETS["sm90"])
    winner = attention_winner(H100, problem=shape)
    tuned = ATTENTION.problem_from_json(winner.problem)
    default = ATTENTION.default_configs(tuned, gpu.target)[0]
    lean = default | {"block_n": 32, "stages": 2, "splits_per_sm": 2}
    Store(writable=True).add([dataclasses.replace(winner, config=lean)])
    lookup.reload()
    choice = next(lookup.choices(ATTENTION, tuned.replace(batch=38), gpu))
    assert (choice.source, choice.config) == ("default", default)

    planned = []
    monkeypatch.setattr(ATTENTION, "plan", lambda problem, config, *_: planned.append(config))
    monkeypatch.setattr("autotune.api.warmup.load_plan", lambda *_: None)
    _load_all_forms(tuned, gpu)
    assert planned[:2] == [lean, default]
