"""Architectures whose code in transformers computes attention itself, so that there is no call to trace."""

from dataclasses import replace
from typing import Any

from autotune_sweeps.models import Layer, sliding

_DECODERS = ("bloom", "gpt_neo", "gpt_neox_japanese", "mpt", "openai-gpt", "trocr", "xglm")
_ENCODERS = ("deberta", "deberta-v2", "ibert", "megatron-bert", "mpnet", "rembert", "roformer", "squeezebert", "tapas")


def own_layers(config: Any) -> list[Layer]:
    """Empty for any other architecture. Each of these has one KV head for each head, which divide its width."""
    name = config.model_type
    if name not in (*_DECODERS, *_ENCODERS):
        return []
    heads = config.num_attention_heads
    head_dim = getattr(config, "attention_head_size", config.hidden_size // heads)
    layer = Layer(heads=heads, kv_heads=heads, head_dim=head_dim, v_head_dim=head_dim, caches=config.num_hidden_layers)
    if name in ("bloom", "mpt"):
        return [replace(layer, bias="alibi")]
    if name == "gpt_neo":
        layer = replace(layer, caches=1)
        local = replace(layer, window=sliding(config.window_size))
        return [local if kind == "local" else layer for kind in config.attention_layers]
    if name in _DECODERS or getattr(config, "is_decoder", False):
        return [layer]
    has_position_bias = name == "mpnet" or getattr(config, "relative_attention", False)
    return [replace(layer, causal=False, role="encoder", bias="mask" if has_position_bias else "none")]
