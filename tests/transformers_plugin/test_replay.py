"""A cache with `max_cache_len`. Without a GPU, a step takes the graph's inputs and compiled layers, and runs."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import transformers

import autotune
from autotune.transformers import QuantizedCache, cuda_graphs, replay
from tests.transformers_plugin.tiny import (
    CACHE,
    CONFIGS,
    SIZES,
    assert_close,
    assert_generates_as_eager,
    generate,
    models_for,
    prompt,
)

pytestmark = [pytest.mark.filterwarnings("error:autotune cannot replay"), pytest.mark.usefixtures("small_buffers")]


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], cuda_graphs.capture
    monkeypatch.setattr(cuda_graphs, "capture", lambda *args: made.append(None) or capture(*args))
    return made


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_later_tokens_and_prompts_reuse_the_step(name, device, compiling, compiles, captures, no_masks):
    ours, eager = models_for(CONFIGS[name](), device)
    cache = QuantizedCache(ours.config, max_cache_len=24)
    assert_generates_as_eager(ours, eager, prompt(device, (0, 0), 4), "q8_0", cache, new_tokens=7, **compiling)
    graph, count = replay._graphs[cache], len(compiles)
    cache.reset()
    options = {"new_tokens": 5, "prefill_chunk_size": 8, **compiling}
    assert_generates_as_eager(ours, eager, prompt(device, (0, 15), 17), "q8_0", cache, **options)
    assert replay._graphs[cache] is graph
    assert len(compiles) == count > 0
    assert len(captures) == (device == "cuda")


def test_layers_share_their_compiled_code(device, compiling, compiles):
    counts = []
    for layers in (1, 4):
        model, _ = models_for(transformers.LlamaConfig(**SIZES | {"num_hidden_layers": layers}), device)
        generate(model, prompt(device, [0], 2), QuantizedCache(model.config, max_cache_len=8), 3, **compiling)
        counts.append(len(compiles))
    assert counts[0] == counts[1] > 0


def test_quantized_weights_do_not_stop_it(device, compiling, compiles):
    model, _ = models_for(CONFIGS["llama"](), device)
    model.hf_quantizer = type("FourBit", (), {"is_compileable": False})()
    generate(model, prompt(device, [0], 2), QuantizedCache(model.config, max_cache_len=8), 3, **compiling)
    assert compiles


@pytest.mark.parametrize("change", ["weight", "setting", "config", "tensor in a dict", "batch"])
def test_a_changed_model_or_batch_gets_a_new_graph(change, device, compiling):
    ours, eager = models_for(CONFIGS["llama"](), device)
    cache, inputs = QuantizedCache(ours.config, "none", max_cache_len=8), prompt(device, [0], 3)
    ours.lm_head.steering = {"vector": torch.zeros(4)}
    generate(ours, inputs, cache, **compiling)
    graph = replay._graphs[cache]
    for model in (ours, eager):
        if change == "weight":
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
        elif change == "setting":
            model.model.layers[0].self_attn.scaling = 1.0
        elif change == "config":
            model.config.num_hidden_layers = 1
        elif change == "tensor in a dict":
            model.lm_head.steering = {"vector": torch.ones(4)}
    inputs = prompt(device, (0, 1), 3) if change == "batch" else inputs
    cache.reset()
    assert_generates_as_eager(ours, eager, inputs, "none", cache, **compiling)
    assert replay._graphs[cache] is not graph


@pytest.mark.parametrize(("cause", "message"), [("hook", "forward hook on lm_head"), ("hole", "attention mask")])
def test_what_cannot_be_replayed_still_runs_and_says_why(cause, message, device, compiling):
    ours, eager = models_for(CONFIGS["llama"](), device)
    inputs, calls = prompt(device), []
    if cause == "hook":
        ours.lm_head.register_forward_hook(lambda *args: calls.append(None))
    else:
        inputs["attention_mask"][:, 6] = 0
    with pytest.warns(RuntimeWarning, match=f"cannot replay llama .* {message}"):
        assert_generates_as_eager(ours, eager, inputs, "none", QuantizedCache(ours.config, "none", 16), **compiling)
    assert len(calls) == 4 * (cause == "hook")


def test_a_global_hook_is_not_skipped(device, compiling):
    model, _ = models_for(CONFIGS["llama"](), device)
    cache, inputs = QuantizedCache(model.config, "none", 8), prompt(device, [0], 3)
    generate(model, inputs, cache, 2, **compiling)
    cache.reset()
    hook = torch.nn.modules.module.register_module_forward_hook(lambda *args: None)
    with hook, pytest.warns(RuntimeWarning, match="global forward hooks"):
        generate(model, inputs, cache, 2, **compiling)


def test_a_model_with_state_outside_its_cache_is_not_replayed(device, compiling):
    config = transformers.RecurrentGemmaConfig(**SIZES | {"num_hidden_layers": 3}, lru_width=64)
    model, _ = models_for(config, device)
    with pytest.warns(RuntimeWarning, match="cannot replay recurrent_gemma"):
        generate(model, prompt(device, [0], 3), QuantizedCache(config, "none", 8), **compiling)


def test_a_model_that_adds_a_bias_sees_its_padding_at_every_step(device, compiling):
    ours, eager = models_for(CONFIGS["llama"](), device)
    for layer in ours.model.layers:

        def with_bias(*args, forward=layer.self_attn.forward, **inputs):
            return forward(*args, position_bias=ours.lm_head.weight.new_zeros(1, 1, 1, 1), **inputs)

        layer.self_attn.forward = with_bias
    cache = QuantizedCache(ours.config, "none", 16)
    with pytest.warns(RuntimeWarning, match="a mask or a bias of its own"):
        assert_generates_as_eager(ours, eager, prompt(device), "none", cache, **compiling)


@pytest.mark.gpu
def test_a_model_that_waits_for_the_gpu_is_not_captured(device, captures):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ours, eager = models_for(transformers.LlamaConfig(**SIZES, rope_parameters=rope), device)
    with pytest.warns(RuntimeWarning, match="waits for the GPU at .*modeling_rope_utils"):
        assert_generates_as_eager(ours, eager, prompt(device), "none", QuantizedCache(ours.config, "none", 16))
    assert not captures


@pytest.mark.gpu
def test_inductor_and_sampling_and_hidden_states(device, captures):
    ours, _ = models_for(CONFIGS["gemma3"](), device)
    results = []
    for max_cache_len in (None, 4096):
        torch.manual_seed(0)
        cache = QuantizedCache(ours.config, "none", max_cache_len)
        options = {"do_sample": True, "top_k": 1, "output_hidden_states": True}
        results.append(generate(ours, prompt(device), cache, new_tokens=12, **options))
    assert captures
    growing, static = (torch.stack([torch.stack(step) for step in each.hidden_states[1:]]) for each in results)
    assert_close(static, growing)


def test_a_model_that_counts_positions_itself(device, compiling):
    ours, eager = models_for(CONFIGS["llama"](), device)
    for model in (ours, eager):
        forward = model.model.forward
        model.model.forward = lambda forward=forward, **inputs: forward(**inputs | {"position_ids": None})
    cache = QuantizedCache(ours.config, "none", 16)
    assert_generates_as_eager(ours, eager, prompt(device, [0], 3), "none", cache, new_tokens=6, **compiling)


@pytest.mark.skipif(not hasattr(transformers.generation.utils, "DeferredStopCheck"), reason="a later release's")
def test_a_step_past_the_end_is_taken_back(device, compiling, monkeypatch):
    """On a GPU, transformers looks for the end of the text a step late, so that the host need not wait."""
    monkeypatch.setattr(transformers.generation.utils.DeferredStopCheck, "is_supported", lambda *args, **named: True)
    if device == "cpu":
        monkeypatch.setattr(torch, "Event", mock.Mock())
    ours, eager = models_for(CONFIGS["gemma3"](), device)
    cache = QuantizedCache(ours.config, "none", 32)
    at_15 = transformers.StoppingCriteriaList([lambda ids, *args, **named: ids.new_tensor([ids.shape[1] >= 15]).bool()])
    ids = generate(ours, prompt(device, [0]), cache, 20, stopping_criteria=at_15, **compiling).sequences
    assert (ids.shape[1], cache.get_seq_length()) == (15, 14)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert_generates_as_eager(ours, eager, inputs, "none", cache, new_tokens=2, **compiling)


@pytest.mark.parametrize("tokens", [9, 12])
def test_overflow_is_an_error_and_loses_nothing(tokens, device, compiling):
    model, _ = models_for(CONFIGS["gemma3"](), device)
    cache = QuantizedCache(model.config, max_cache_len=11)
    with pytest.raises(autotune.InvalidInputError, match="max_cache_len=11"):
        generate(model, prompt(device, [0], tokens), cache, **compiling)
    assert {layer.seen for layer in cache.layers} == {11 if tokens == 9 else 0}


def test_a_copy_goes_on_by_itself_and_a_dropped_cache_is_freed(device, compiling):
    model, _ = models_for(CONFIGS["gemma3"](), device)
    cache = QuantizedCache(model.config, max_cache_len=24)
    ids = generate(model, prompt(device, [0]), cache, **compiling).sequences
    inputs, twin = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, copy.deepcopy(cache)
    first, second = (torch.stack(generate(model, inputs, each, **compiling).logits) for each in (cache, twin))
    assert_close(second, first)
    codes = weakref.ref(cache.layers[1].keys.codes)
    del cache
    gc.collect()
    assert codes() is None


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=["beams", "lookup"])
def test_other_ways_to_generate(options, device):
    ours, eager = models_for(CONFIGS["gemma3"](), device)
    inputs = {"input_ids": torch.arange(2, 12, device=device).repeat(2)[None, :17]}
    assert_generates_as_eager(ours, eager, inputs, "none", QuantizedCache(ours.config, "none", 32), **options)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_transformers_compiles_its_own_static_cache_whole_and_with_no_mask(name, device, compiling, no_masks):
    compiling["compile_config"].fullgraph = True
    options = {"cache_implementation": "static", "prefill_chunk_size": 5, "new_tokens": 3, **compiling}
    assert_generates_as_eager(*models_for(CONFIGS[name](), device), prompt(device, tokens=10), None, **options)


def test_a_compiled_forward_needs_no_mask_either(device, no_masks):
    ours, eager = models_for(CONFIGS["llama"](), device)
    ids, cache = prompt(device, [0])["input_ids"], {CACHE: transformers.StaticCache(ours.config, 32)}
    ours(ids[:, :8], **cache)
    logits = torch.compile(ours, backend="aot_eager", fullgraph=True)(ids[:, 8:], **cache).logits
    assert_close(logits, eager(ids).logits[:, 8:])
