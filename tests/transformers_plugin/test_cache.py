import copy
import runpy

import pytest
import torch
import transformers

import autotune
from autotune.transformers import QuantizedCache
from autotune_kernels.quant.rotation import hadamard


def sliding_cache(window=40, **options):
    config = transformers.MistralConfig(num_hidden_layers=1, head_dim=32, sliding_window=window)
    return QuantizedCache(config, "none", **options)


def feed(cache, positions, device):
    """Each token's keys hold its position."""
    states = torch.tensor(positions, dtype=torch.float16, device=device)[:, None].expand(1, 1, -1, 32)
    return cache.update(states, states, 0)[0]


def held(cache):
    cache.crop(0)
    layer = cache.layers[0]
    return layer.keys[0, : layer.stored, 0, 0].tolist()


def test_a_sliding_layer_keeps_its_window_in_buffers_of_one_shape(device):
    cache = sliding_cache()
    feed(cache, range(200), device)
    assert held(cache) == list(range(161, 200))
    shapes = {feed(cache, [position], device).keys.shape for position in range(200, 250)}
    assert shapes == {(1, 80, 1, 32)}
    assert held(cache)[-39:] == list(range(211, 250))
    assert (cache.get_seq_length(), cache.get_mask_sizes(1, 0)) == (250, (40, 211))


def test_crop_goes_back_only_as_far_as_it_can(device):
    cache = sliding_cache()
    feed(cache, range(200), device)
    with pytest.raises(autotune.UnsupportedError, match="cannot go back 5 tokens"):
        cache.crop(-5)
    cache.activate_past_recording()
    feed(cache, range(200, 300), device)
    cache.crop(torch.tensor(-90))
    assert type(cache.get_seq_length()) is int
    assert held(cache) == list(range(171, 210))


def test_a_copy_is_independent_and_reset_takes_another_batch(device):
    cache = sliding_cache()
    feed(cache, range(5), device)
    twin = copy.deepcopy(cache)
    feed(twin, [5], device)
    assert (held(cache), held(twin)) == ([0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5])
    cache.batch_repeat_interleave(2)
    with pytest.raises(autotune.InvalidInputError, match="holds a batch of 2, not 1"):
        feed(cache, [5], device)
    cache.reset()
    feed(cache, [9], device)
    assert held(cache) == [9]


def test_a_transformers_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.15.0")
    with pytest.raises(ImportError, match=r"transformers 5\.15\.0: pip install 'transformers>=5"):
        runpy.run_path(autotune.transformers.__file__)


def test_chunks_of_a_prompt_share_their_buffers_and_decoding_gives_the_room_back(device):
    cache = sliding_cache(window=100)
    steps = [feed(cache, range(first, first + 20), device) for first in range(0, 400, 20)]
    assert len({step.keys.data_ptr() for step in steps}) <= 3
    assert feed(cache, [400], device).keys.shape[1] == 144 < steps[-1].keys.shape[1]
    assert held(cache) == list(range(301, 401))


def test_with_max_cache_len_every_decode_finds_the_same_buffers(device):
    cache, buffers = sliding_cache(max_cache_len=10**6), []
    for tokens in (200, 7):
        cache.reset()
        feed(cache, range(tokens), device)
        buffers += [feed(cache, [position], device).keys for position in range(tokens, tokens + 50)]
        assert held(cache)[-39:] == list(range(tokens + 11, tokens + 50))
    assert all(each is buffers[0] for each in buffers)
    assert cache.nbytes == 2 * 80 * 32 * 2


@pytest.mark.parametrize("rotate", [True, False])
def test_block_formats_are_rotated_unless_told_not_to_be(rotate, device):
    cache = QuantizedCache(transformers.LlamaConfig(num_hidden_layers=1, head_dim=96), "q4_0/fp8_e4m3", rotate=rotate)
    states = torch.randn(1, 2, 5, 96, generator=torch.Generator().manual_seed(0)).half()
    cache.update(states.to(device), states.to(device), 0)
    cache.crop(0)
    layer, rows = cache.layers[0], states.transpose(1, 2)
    expected = autotune.quantize_kv(hadamard(rows) if rotate else rows, "q4_0")
    assert torch.equal(layer.keys[:, :5].to_ggml().cpu(), expected.to_ggml())
    assert torch.equal(layer.values[:, :5].codes.cpu(), autotune.quantize_kv(rows, "fp8_e4m3").codes)


@pytest.mark.parametrize("max_cache_len", [0, -1, 2.5, "4k"])
def test_a_bad_max_cache_len_is_refused(max_cache_len):
    with pytest.raises(autotune.InvalidInputError, match="max_cache_len must be"):
        sliding_cache(max_cache_len=max_cache_len)


@pytest.mark.parametrize("max_cache_len", [False, True])
@pytest.mark.parametrize("tokens", [2505, 32768])
def test_gemma3_12b_in_q8_0_takes_at_most_55_percent(tokens, max_cache_len):
    config = transformers.Gemma3TextConfig(num_hidden_layers=48, head_dim=256, sliding_window=1024)
    cache = QuantizedCache(config, max_cache_len=tokens if max_cache_len else None)
    states = torch.empty(1, 8, tokens, 256, dtype=torch.bfloat16, device="meta")
    for layer in cache.layers:
        layer.update(states, states)
        layer.finish_step()
    sixteen_bit = (40 * 1024 + 8 * tokens) * 2 * 8 * 256 * 2
    assert 17 / 32 <= cache.nbytes / sixteen_bit <= 0.55


@pytest.mark.parametrize(
    ("config", "kv_quant", "message"),
    [
        (transformers.MambaConfig(), "q8_0", "cannot serve mamba"),
        (transformers.PhiConfig(hidden_size=2560), "q4_0", "phi: KV format q4_0 cannot hold head_dim 80"),
        (transformers.LlamaConfig(), "q8_0/q3", "unknown KV format 'q3'"),
        ("gpt2", "q8_0", "takes a model's config, not str"),
    ],
)
def test_what_cannot_work_is_refused_by_name(config, kv_quant, message):
    with pytest.raises(autotune.AutotuneError, match=message):
        QuantizedCache(config, kv_quant)
