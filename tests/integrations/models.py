"""Tiny random models, and what transformers makes of them."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import autotune
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.quant.rotation import hadamard

VOCABULARY = 128
WINDOW = 24
FP8_SCALES = (0.004, 0.007)
"""So small that they clip the larger keys and values, which shows whether they were used."""

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,  # so that attention is far from uniform
}
_DECODER = _SIZES | {"num_key_value_heads": 2, "head_dim": 64}
_SLIDING = _DECODER | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = _SIZES | {"num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 64, "first_k_dense_replace": 2}
_FP8_SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}

CONFIGS = {
    "llama": _DECODER,
    "gemma2": _SLIDING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gemma3_text": _SLIDING | {"query_pre_attn_scalar": 32},
    "gemma4_text": _SLIDING
    | {
        "num_hidden_layers": 4,
        "layer_types": 2 * _SLIDING["layer_types"],
        "num_kv_shared_layers": 2,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 0,
    },
    "llama4_text": _DECODER
    | {
        "attention_chunk_size": 32,
        "no_rope_layers": [1, 0],
        "interleave_moe_layer_step": 3,
        "intermediate_size_mlp": 128,
    },
    "granite_swa": _SLIDING | {"hidden_size": 256, "attention_multiplier": 0.1},
    "lfm2": _DECODER
    | {"hidden_size": 256, "conv_dim": 256, "block_dim": 256, "layer_types": ["conv", "full_attention"]},
    "gpt_oss": _SLIDING | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3_5_text": _DECODER
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT | {"index_topk": 64},
    "bloom": {"vocab_size": VOCABULARY, "hidden_size": 128, "n_layer": 2, "n_head": 4, "initializer_range": 0.1},
    "bert": _SIZES,
}


def build(model_type):
    """In fp32, with weights that both 16-bit types hold exactly."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type])
    maker = transformers.AutoModel if model_type == "bert" else transformers.AutoModelForCausalLM
    model = maker.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.uniform_(1, 4)
        if model_type == "gemma4_text" and name.endswith("q_norm.weight"):
            weight.fill_(0.2)  # its scores have no other scale
        if name.endswith("linear_attn.A_log"):
            weight.fill_(-3)  # a head that forgets at once is a normalized q·k, which bf16 gets wrong near 0
        weight.copy_(weight.bfloat16().half())
    return model


def save(model, folder):
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"t{token}": token for token in range(VOCABULARY)}, unk_token="t0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)


def add_fp8_scales(folder):
    """As llm-compressor saves them."""
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    scheme = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    config["quantization_config"] = scheme | {"kv_cache_scheme": _FP8_SCHEME}
    for layer in range(config["num_hidden_layers"]):
        for side, scale in zip("kv", FP8_SCALES, strict=True):
            weights[f"model.layers.{layer}.self_attn.{side}_scale"] = torch.tensor([scale])
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")


def set_latent_scales(engines_model):
    """vLLM renames a checkpoint's scales so that an MLA layer gets none."""
    for module in engines_model.modules():
        if hasattr(module, "kv_lora_rank") and hasattr(module, "_k_scale"):
            module._k_scale.fill_(FP8_SCALES[0])


class _RoundingCache(transformers.DynamicCache):
    def __init__(self, config, formats, fp8_scales):
        super().__init__(config=config)
        self._sides = list(zip(formats, fp8_scales, strict=True))

    def update(self, keys, values, *others, **named):
        rounded = (_stored(x, *side) for x, side in zip((keys, values), self._sides, strict=True))
        return super().update(*rounded, *others, **named)


def _stored(x, name, fp8_scale):
    if KV_FORMATS[name].has_blocks:
        return hadamard(autotune.quantize_kv(hadamard(x), name).dequantize())
    return x if name == "none" else autotune.quantize_kv(x / fp8_scale, name).dequantize() * fp8_scale


def log_probabilities(model, prompt, answer, formats=("none", "none"), fp8_scales=(1.0, 1.0)):
    """[the answer's tokens, vocabulary], where keys and values have been through these formats."""
    from autotune.transformers.weightless import pytorch_fallbacks  # an engine's process is spared the plug-in

    argument = "cache" if "cache" in transformers.LlamaModel.forward.__annotations__ else "past_key_values"
    cache = {argument: _RoundingCache(model.config, formats, fp8_scales)}
    with pytorch_fallbacks():
        logits = model(torch.tensor([prompt + answer[:-1]]), **cache).logits
    return logits[0, len(prompt) - 1 :].log_softmax(-1)
