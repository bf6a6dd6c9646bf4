"""Hybrid, MLA and encoder-decoder models, and continuous batching."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM

import autotune
from autotune.transformers import QuantizedCache
from autotune.workloads import load_workload
from tests.transformers_plugin.tiny import (
    CONFIGS,
    SIZES,
    RoundTripCache,
    assert_close,
    assert_generates_as_eager,
    generate,
    models_for,
    prompt,
)

pytestmark = [
    pytest.mark.filterwarnings("error:autotune cannot replay", "ignore:.*`past_key_values` is deprecated"),
    pytest.mark.usefixtures("small_buffers"),
]

DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
HYBRIDS = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | {"mlp_only_layers": [0, 1]},
    "nemotron_h": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "attention", "mlp"],
        **{"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8},
    },
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 32},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        **{"sliding_window": 6, "global_head_dim": 64, "hidden_size_per_layer_input": 0, "initializer_range": 0.02},
    },
}
MLA = {"kv_lora_rank": 32, "q_lora_rank": 16, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}
BART = {"vocab_size": 64, "d_model": 64, "eos_token_id": None, "forced_eos_token_id": None, "init_std": 0.1} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 32, "d_ff": 32, "num_layers": 1, "num_heads": 2, "eos_token_id": None}


def test_layers_that_share_keys_and_drop_queries_skip_the_padding(device):
    config = AutoConfig.for_model("gemma4_text", **SIZES | HYBRIDS["gemma4_text"] | {"initializer_range": 0.1})
    assert_generates_as_eager(*models_for(config, device), prompt(device, (0, 3), 5), "none", new_tokens=1)


@pytest.mark.parametrize("name", ["qwen3_5_text", "falcon_h1"])
def test_a_hybrid_takes_another_batch_after_reset(name, device):
    ours, eager = models_for(AutoConfig.for_model(name, **SIZES | HYBRIDS[name]), device)
    cache = QuantizedCache(ours.config, "none", 16)
    generate(ours, prompt(device, tokens=5), cache, 1)
    cache.reset()
    assert_generates_as_eager(ours, eager, prompt(device, [0], 3), "none", cache, new_tokens=2, disable_compile=True)
    for layer in cache.layers:  # as assisted generation leaves them
        layer.activate_past_recording()
    cache.reset()
    assert cache.is_compileable


@pytest.mark.parametrize("max_cache_len", [None, 16])
@pytest.mark.parametrize("name", HYBRIDS)
def test_attention_layers_are_quantized_and_others_pass_through(name, max_cache_len, device, no_masks, compiling):
    ours, eager = models_for(AutoConfig.for_model(name, **SIZES | HYBRIDS[name]), device)
    cache = QuantizedCache(ours.config, max_cache_len=max_cache_len)
    options = {"new_tokens": 5, **compiling} if max_cache_len else {"new_tokens": 2}
    assert_generates_as_eager(ours, eager, prompt(device), "q8_0", cache, **options)
    assert {layer.keys.format for layer in cache.quantized_layers if layer.is_initialized} == {"q8_0"}
    if max_cache_len:
        cache.reset()
        assert_generates_as_eager(ours, eager, prompt(device, (1, 0), 5), "q8_0", cache, new_tokens=3, **compiling)


@pytest.mark.parametrize("kv_quant", ["q8_0", "none"])
def test_mla_keeps_its_latents_quantized(kv_quant, device, no_masks):
    config = transformers.DeepseekV3Config(**SIZES | MLA | {"num_key_value_heads": 2})
    ours, eager = models_for(config, device)
    cache = QuantizedCache(ours.config, kv_quant)
    assert_generates_as_eager(ours, eager, prompt(device), kv_quant, cache)
    assert isinstance(cache.layers[0].keys, autotune.QuantizedKV) == (kv_quant == "q8_0")


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(("name", "fields"), [("bart", BART), ("t5", T5)])
def test_an_encoder_decoder(name, fields, beams, device, request):
    ours, eager = models_for(AutoConfig.for_model(name, **fields), device, AutoModelForSeq2SeqLM)
    cache, options = QuantizedCache(ours.config), {"decoder_start_token_id": 1, "num_beams": beams, "new_tokens": 3}
    if name == "bart":
        request.getfixturevalue("no_masks")
    for tokens in (9, 6):
        inputs = {key: tensor.flip(1) for key, tensor in prompt(device, tokens=tokens).items()}
        rounding = transformers.EncoderDecoderCache(RoundTripCache(eager.config, "q8_0"), transformers.DynamicCache())
        cache.reset()
        result, expected = generate(ours, inputs, cache, **options), generate(eager, inputs, rounding, **options)
        assert_close(torch.stack(result.logits), torch.stack(expected.logits), "q8_0")
    assert isinstance(cache, QuantizedCache)
    assert copy.deepcopy(cache).nbytes == cache.nbytes > 0


@pytest.mark.parametrize(("model_type", "name"), [("sam", "Sam"), ("git", "Git")])
def test_a_model_that_cannot_take_our_attention_says_so(model_type, name):
    message = rf'{name}\w* \(.*\) cannot take attn_implementation="autotune"'
    with torch.device("meta"):
        with pytest.raises(autotune.UnsupportedError, match=message):
            AutoModel.from_config(AutoConfig.for_model(model_type), attn_implementation="autotune")
        assert AutoModel.from_config(AutoConfig.for_model(model_type), attn_implementation="eager")


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_continuous_batching_runs_on_steps(name, device, no_masks, tmp_path):
    ours, eager = models_for(CONFIGS[name](), device)
    prompts = [prompt("cpu", [0], tokens)["input_ids"][0].tolist() for tokens in (3, 21, 9)]
    fields = transformers.ContinuousBatchingConfig.__dataclass_fields__
    sizes = {"num_blocks": 32, "max_batch_tokens": 16, "page_size" if "page_size" in fields else "block_size": 16}
    with autotune.record(tmp_path / "calls.jsonl"):
        results = ours.generate_batch(
            prompts,
            transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(**sizes),
            progress_bar=False,
        )
    assert len(results) == len(prompts)
    for result in results.values():
        expected = generate(eager, {"input_ids": torch.tensor([result.prompt_ids], device=device)}).sequences
        assert result.generated_tokens == expected[0, -4:].tolist()
    problems = load_workload([tmp_path / "calls.jsonl"]).problems
    assert {problem.page_size for problem in problems if problem.is_step} == ({16} if name == "llama" else {1, 16})
    assert ours.config._attn_implementation == "autotune"
