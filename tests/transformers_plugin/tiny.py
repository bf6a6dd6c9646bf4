"""Tiny random models, and how they are held to eager attention in fp32."""

import copy

import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache

import autotune
from autotune.transformers import QuantizedCache
from autotune_kernels.quant.rotation import hadamard

CACHE = "cache" if "cache" in transformers.LlamaModel.forward.__annotations__ else "past_key_values"
WINDOW = 6
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
SLIDING = {**SIZES, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES),
    "gemma3": lambda: transformers.Gemma3TextConfig(**SLIDING, query_pre_attn_scalar=24),
    "gemma2": lambda: transformers.Gemma2Config(**SLIDING, query_pre_attn_scalar=8, attn_logit_softcapping=1.0),
    # Every expert takes every token, or rounding would change the routing.
    "gpt_oss": lambda: transformers.GptOssConfig(**SLIDING, num_local_experts=2, num_experts_per_tok=2),
}


def models_for(config, device, auto_class=AutoModelForCausalLM, dtype=torch.float16):
    """The model on our kernels, and its twin with eager attention in fp32."""
    torch.manual_seed(0)
    options = {"experts_implementation": "eager"} if config.model_type == "gpt_oss" else {}
    ours, eager = (
        auto_class.from_config(copy.deepcopy(config), attn_implementation=name, dtype=precision, **options).eval()
        for name, precision in (("autotune", dtype), ("eager", torch.float32))
    )
    for name, parameter in ours.named_parameters():
        if name.endswith(("sinks", "mm_input_projection_weight")):
            parameter.normal_(1.0, 1.0)
        elif config.model_type == "gemma4_text" and name.endswith("q_norm.weight"):  # it has no other softmax scale
            parameter.fill_(parameter.numel() ** -0.5)
    eager.load_state_dict(ours.state_dict())
    return ours.to(device), eager.to(device)


def prompt(device, pads=(0, 4), tokens=9):
    ids = torch.randint(2, 60, (len(pads), tokens), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(tokens) >= torch.tensor(pads)[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


class RoundTripCache(DynamicCache):
    """What eager attention sees if its cache is quantized."""

    def __init__(self, config, kv_quant, rotate=True):
        super().__init__(config=config)
        self.formats, self.rotate = (kv_quant.split("/") * 2)[:2], rotate

    def stored(self, states, name):
        turn = hadamard if self.rotate and not name.startswith("fp8") else torch.clone
        return turn(autotune.quantize_kv(turn(states), name).dequantize())

    def update(self, key_states, value_states, *args, **kwargs):
        states = [
            part if name == "none" else self.stored(part.cpu(), name).to(part.device)
            for part, name in zip((key_states, value_states), self.formats, strict=True)
        ]
        return super().update(*states, *args, **kwargs)


def generate(model, inputs, cache=None, new_tokens=4, **options):
    options |= {CACHE: cache} if cache is not None else {}
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True} | options
    return model.generate(**inputs, max_new_tokens=new_tokens, **options)


def assert_close(logits, expected, kv_quant="none"):
    # fp16 moves a few keys over the edge between two codes.
    share = 0.005 if kv_quant in (None, "none") else 0.02
    torch.testing.assert_close(logits.float(), expected.float(), atol=share * expected.abs().max(), rtol=0)


def assert_generates_as_eager(ours, eager, inputs, kv_quant, cache=None, **options):
    before = autotune.stats()
    cache = kv_quant and QuantizedCache(ours.config, kv_quant) if cache is None else cache
    result = generate(ours, inputs, cache, **options)
    assert {source for source, calls in autotune.stats().items() if calls > before[source]} == {"default"}
    options.pop("compile_config", None)
    if options.keys().isdisjoint({"num_beams", "prompt_lookup_num_tokens"}):  # or a near tie would part their ways
        options["prefix_allowed_tokens_fn"] = lambda row, ids: [result.sequences[row, len(ids)].item()]
    expected = generate(eager, inputs, kv_quant and RoundTripCache(eager.config, kv_quant), **options)
    assert torch.equal(result.sequences, expected.sequences)
    assert_close(torch.stack(result.logits), torch.stack(expected.logits), kv_quant)
