"""A tiny model with real weights calls the kinds of problem that a sweep of its config lists, and no others."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

import autotune
import autotune.transformers
from autotune.transformers.weightless import pytorch_fallbacks
from autotune.workloads import load_workload
from autotune_sweeps import parse_axes
from tests.transformers_plugin.tiny import CACHE

TOKENS = 20  # more than a decode, and than a window
BASE = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
MHA = BASE | {"intermediate_size": 32}
GQA = MHA | {"num_key_value_heads": 2, "head_dim": 16}
MIXED = GQA | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
ROUTED = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
PER_LAYER = {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
BART = {"vocab_size": 64, "d_model": 32, "pad_token_id": 0} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
VIT = MHA | {"image_size": 20, "patch_size": 4}

DECODERS = {
    "llama": GQA,
    "mistral": GQA | {"sliding_window": 8},
    "mixtral": GQA | EXPERTS,
    "qwen2": GQA | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": GQA,
    "qwen3_next": GQA
    | {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1], "linear_num_value_heads": 16},
    "gemma": GQA,
    "gemma2": MIXED,
    "gemma3_text": MIXED,
    "gemma4_text": MIXED | PER_LAYER | {"global_head_dim": 32},
    "gpt_oss": MIXED | EXPERTS,
    "mimo_v2_flash": MIXED | ROUTED | {"num_key_value_heads": 1, "head_dim": 24, "v_head_dim": 16},
    "deepseek_v3": MHA | MLA | {"num_key_value_heads": 4},
    "llama4_text": GQA | EXPERTS | {"attention_chunk_size": 8, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32},
    "cohere2": MIXED,
    "olmo2": GQA,
    "olmo3": MIXED,
    "phi": MHA,
    "phi3": GQA | {"sliding_window": 8},
    "glm4": GQA,
    "granite": GQA,
    "starcoder2": GQA | {"sliding_window": 8},
    "lfm2": GQA | {"layer_types": ["conv", "full_attention"]},
    "doge": GQA,
    "gpt2": BASE,
    "gpt_bigcode": BASE,
    "gpt_neox": MHA,
    "opt": BASE | {"ffn_dim": 32},
    "stablelm": GQA,
}
ENCODERS = {
    "bert": MHA,
    "roberta": MHA,
    "distilbert": BASE | {"hidden_dim": 32},
    "modernbert": MHA | {"local_attention": 8},
    "gemma3_text": MIXED | {"use_bidirectional_attention": True},
}
ENCODER_DECODERS = {"t5": T5, "bart": BART, "t5gemma": {"encoder": MIXED, "decoder": MIXED, "vocab_size": 64}}
TOWERS = {"vit": VIT, "siglip_vision_model": VIT, "dinov2": VIT}

IDS = torch.arange(3, 3 + TOKENS)[None]
PIXELS = {"pixel_values": torch.ones(1, 3, 20, 20, dtype=torch.bfloat16)}


def generate(model, **inputs):
    model.generate(**inputs, min_new_tokens=2, max_new_tokens=2, do_sample=False, decoder_start_token_id=1)


def case(fields, auto_class, run):
    return [pytest.param({"model_type": name} | own, auto_class, run, id=name) for name, own in fields.items()]


CASES = [
    *case(DECODERS, AutoModelForCausalLM, lambda model: generate(model, input_ids=IDS)),
    *case(ENCODERS, AutoModel, lambda model: model(input_ids=IDS)),
    *case(ENCODER_DECODERS, AutoModelForSeq2SeqLM, lambda model: generate(model, input_ids=IDS, decoder_input_ids=IDS)),
    *case(TOWERS, AutoModel, lambda model: model(**PIXELS)),
    *case({"clip": {"text_config": MHA, "vision_config": VIT}}, AutoModel, lambda model: model(IDS, **PIXELS)),
    *case(
        {"gemma3": {"text_config": MIXED, "vision_config": VIT, "mm_tokens_per_image": 1}},
        AutoModelForImageTextToText,
        lambda model: generate(model, input_ids=IDS),
    ),
]


def kinds_in(path):
    """Everything but the batch and the lengths."""
    return {
        (problem.phase, problem.replace(batch=1, seqlen=64, q_len=64).describe())
        for problem in load_workload([path]).problems
        if not problem.is_quantized
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("document", "auto_class", "run"), CASES)
def test_what_is_swept_is_what_is_called(document, auto_class, run, tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.api.function.runs_kernels", lambda device: False)  # the reference is quicker
    (tmp_path / "config.json").write_text(json.dumps(document))
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="autotune", dtype=torch.bfloat16).eval()
    with torch.no_grad(), pytorch_fallbacks(), autotune.record(tmp_path / "calls.jsonl"):
        run(model)

    # Engines decode MLA on the latent cache, which transformers expands.
    latent = {("decode", "prefill bf16 b1 h4/1 d24/16 s64")} if "kv_lora_rank" in document else set()
    assert kinds_in(tmp_path) == kinds_in(tmp_path / "calls.jsonl") | latent


def test_the_default_cache_is_swept_unless_a_format_or_an_engine_is_named(tmp_path):
    def formats(document, axes=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(document))
        return {problem.k_quant for problem in load_workload([tmp_path], parse_axes(axes or {}), **options).problems}

    llama = {"model_type": "llama"} | GQA | {"head_dim": 32}
    assert formats(llama) == {"none", "q8_0"}
    assert formats(llama, {"kv_quant": "q4_0"}) == {"q4_0"}
    assert formats(llama, engine="vllm") == formats(llama, {"head_dim": 80}) == {"none"}
    assert formats({"model_type": "bert"} | MHA | {"num_attention_heads": 2}) == {"none"}


@pytest.mark.filterwarnings("error", "ignore:autotune runs its slow PyTorch reference")
def test_the_documented_example_calls_what_its_sweep_tunes_and_warns_of_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.api.function.runs_kernels", lambda device: False)
    config = transformers.LlamaConfig(**GQA | {"head_dim": 32})
    config.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="autotune", dtype=torch.bfloat16)
    manual = (Path(__file__).parents[2] / "docs" / "transformers.md").read_text("utf-8")
    example = re.search(r"^cache = .*?\n.*?generate.*?\n", manual, re.MULTILINE)[0]
    with autotune.record(tmp_path / "calls.jsonl"):
        code = example.replace("cache=cache", f"{CACHE}=cache")
        exec(code, {"autotune": autotune, "model": model, "inputs": {"input_ids": IDS}})
    called, swept = (
        {str(each.kind()) for each in load_workload([path]).problems} for path in (tmp_path / "calls.jsonl", tmp_path)
    )
    assert called < swept
