"""Tiny random models on the real kernels, against eager attention in fp32."""

from unittest import mock

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import autotune
from autotune.transformers import QuantizedCache
from tests.transformers_plugin.tiny import (
    CONFIGS,
    SIZES,
    SLIDING,
    WINDOW,
    assert_close,
    assert_generates_as_eager,
    generate,
    models_for,
    prompt,
)

pytestmark = [
    pytest.mark.filterwarnings("error:.*attention mask itself", "ignore:`past_key_values` is deprecated"),
    pytest.mark.usefixtures("small_buffers"),
]


@pytest.mark.parametrize("kv_quant", [None, "none", "q8_0"])
@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt_oss"])
def test_left_padded_generation(name, kv_quant, device, no_masks):
    assert_generates_as_eager(*models_for(CONFIGS[name](), device), prompt(device), kv_quant)


def test_a_cache_that_slides_under_a_mask_that_does_not(device):
    """As in Moshi, or a Llama whose config has a `sliding_window`."""
    config = CONFIGS["llama"]()
    config.sliding_window = 6
    with mock.patch("autotune.transformers.layer._LEAST_SPARE_TOKENS", 32):
        assert_generates_as_eager(*models_for(config, device), prompt(device, [0], 5), "none")


def test_softcap(device):
    assert_generates_as_eager(*models_for(CONFIGS["gemma2"](), device), prompt(device), "none", new_tokens=2)


def test_beam_search(device):
    models = models_for(CONFIGS["gemma3"](), device)
    assert_generates_as_eager(*models, prompt(device, pads=[2]), "q8_0", num_beams=3)


def test_chunked_prefill(device, no_masks):
    models = models_for(CONFIGS["gemma3"](), device)
    assert_generates_as_eager(*models, prompt(device, (0, 11), 25), "q8_0/none", new_tokens=2, prefill_chunk_size=10)


def test_a_prompt_in_chunks_takes_its_room_once(device):
    ours, eager = models_for(CONFIGS["llama"](), device)
    cache, capacities = QuantizedCache(ours.config, "none"), set()
    ours.register_forward_hook(lambda *_: capacities.add(cache.layers[0].capacity))
    assert_generates_as_eager(ours, eager, prompt(device, [0], 80), "none", cache, new_tokens=2, prefill_chunk_size=20)
    assert capacities == {81}


def test_prompt_lookup_rolls_the_cache_back(device):
    inputs = {"input_ids": torch.arange(2, 64, device=device).repeat(2)[None, :70]}
    models = models_for(CONFIGS["gemma3"](), device)
    assert_generates_as_eager(*models, inputs, "none", new_tokens=5, prompt_lookup_num_tokens=3)


@pytest.mark.parametrize(("name", "kv_quant"), [("gpt_oss", "q8_0"), ("gemma2", None)])
def test_a_mask_with_holes(name, kv_quant, device):
    inputs = prompt(device)
    inputs["attention_mask"][:, 6] = 0
    assert_generates_as_eager(*models_for(CONFIGS[name](), device), inputs, kv_quant, new_tokens=3)


def test_a_static_cache(device, no_masks):
    models = models_for(CONFIGS["gemma3"](), device)
    assert_generates_as_eager(*models, prompt(device), None, cache_implementation="static", disable_compile=True)


def vision_models(device):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=CONFIGS["gemma3"](),
        vision_config={**vision, "image_size": 16, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=63,
    )
    return models_for(config, device, AutoModelForImageTextToText)


@pytest.mark.parametrize("kv_quant", [None, "q8_0"])
def test_an_image(kv_quant, device):
    inputs = prompt(device, pads=(0, 2))
    inputs["input_ids"][:, 3:7] = 63
    inputs["token_type_ids"] = (inputs["input_ids"] == 63).long()
    inputs["pixel_values"] = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0)).to(device)
    assert_generates_as_eager(*vision_models(device), inputs, kv_quant, new_tokens=2)


def test_text_needs_no_mask_in_a_vision_model(device, no_masks):
    inputs = prompt(device)
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    assert_generates_as_eager(*vision_models(device), inputs, "q8_0", new_tokens=2)


def test_packed_sequences(device):
    ours, eager = models_for(CONFIGS["llama"](), device)
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]], device=device)
    inputs = {"input_ids": prompt(device, [0])["input_ids"], "position_ids": positions, "use_cache": False}
    assert_close(ours(**inputs).logits, eager(**inputs).logits)


def test_an_encoder_decoder_with_a_position_bias(device):
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    ours, eager = models_for(config, device, transformers.AutoModelForSeq2SeqLM)
    inputs = {**prompt(device), "decoder_input_ids": prompt(device, (0, 0), 3)["input_ids"]}
    assert_close(ours(**inputs).logits, eager(**inputs).logits)


ENCODER = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("pads", [(0, 0), (0, 4)])
def test_an_encoder_that_does_not_say_whether_it_is_causal(device, pads, dtype, no_masks):
    config = transformers.SplinterConfig(**ENCODER, initializer_range=0.1, question_token_id=3)
    ours, eager = models_for(config, device, transformers.AutoModel, dtype)
    assert_close(ours(**prompt(device, pads)).last_hidden_state, eager(**prompt(device, pads)).last_hidden_state)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize(
    "config",
    [
        transformers.Gemma3TextConfig(**SLIDING, use_bidirectional_attention=True),
        transformers.ModernBertConfig(**SIZES, local_attention=WINDOW, cls_token_id=1, sep_token_id=2),
    ],
    ids=["gemma3", "modernbert"],
)
def test_an_encoder_with_a_window(device, config, padding, request):
    if (
        not hasattr(transformers.models.gemma3.modeling_gemma3, "_bidirectional_window_overlay")
        or config.model_type == "modernbert"
    ):
        request.getfixturevalue("no_masks")  # earlier releases give Gemma 3 an overlay of its own
    ours, eager = models_for(config, device, transformers.AutoModel)
    inputs = prompt(device, (0, 0) if padding == "none" else (0, 4))
    if padding == "right":
        inputs = {name: tensor.flip(1) for name, tensor in inputs.items()}
    is_token = inputs["attention_mask"].bool()
    assert_close(ours(**inputs).last_hidden_state[is_token], eager(**inputs).last_hidden_state[is_token])


def test_an_encoder_that_says_it_is_causal(device):
    vision = {"hidden_size": 64, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.BridgeTowerConfig(text_config=ENCODER, vision_config=vision, **ENCODER)
    models = models_for(config, device, transformers.AutoModel)
    pixels = torch.randn(2, 3, 8, 8).to(device)
    ours, eager = (model(**prompt(device, (0, 0)), pixel_values=pixels.to(model.dtype)) for model in models)
    assert_close(ours.text_features, eager.text_features)
    assert_close(ours.image_features, eager.image_features)


@pytest.mark.parametrize("kv_quant", [None, "q8_0"])
@pytest.mark.parametrize("trained", ["k_proj", "v_proj", "sinks"])
def test_an_fp32_model_refuses_gradients_of_any_input(device, trained, kv_quant):
    model, _ = models_for(CONFIGS["gpt_oss"](), device, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(f"layers.1.self_attn.{trained}" in name)
    cache = kv_quant and QuantizedCache(model.config, kv_quant)
    with torch.enable_grad(), pytest.raises(autotune.UnsupportedError, match="needs gradients"):
        model(**prompt(device), past_key_values=cache)


def test_an_fp32_model_gets_the_reference_and_a_warning(device):
    ours, eager = models_for(CONFIGS["gpt_oss"](), device, dtype=torch.float32)
    with pytest.warns(RuntimeWarning, match="fp32 model"):
        result = generate(ours, prompt(device), QuantizedCache(ours.config, "none"))
    torch.testing.assert_close(result.logits, generate(eager, prompt(device)).logits, atol=1e-4, rtol=0)


def test_a_model_with_attention_of_its_own_is_still_masked(device):
    ours, eager = models_for(transformers.BloomConfig(vocab_size=64, hidden_size=64, n_layer=1, n_head=2), device)
    with pytest.warns(RuntimeWarning, match="attention mask itself"):
        logits = ours(**prompt(device)).logits
    assert_close(logits[:, 4:], eager(**prompt(device)).logits[:, 4:])
    with pytest.raises(autotune.UnsupportedError, match="model type bloom reads its cached keys itself"):
        generate(ours, prompt(device), QuantizedCache(ours.config))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_the_cache_is_refused_under_another_attention(implementation):
    model = AutoModelForCausalLM.from_config(CONFIGS["llama"](), attn_implementation=implementation)
    with pytest.raises(autotune.UnsupportedError, match=r'llama .* attn_implementation="autotune"'):
        generate(model, prompt("cpu"), QuantizedCache(model.config))
