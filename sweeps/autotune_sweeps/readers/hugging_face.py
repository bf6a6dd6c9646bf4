"""Hugging Face configs, through transformers' own classes, which know the fields that a file leaves out."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from logging import ERROR
from pathlib import Path
from typing import Any

from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.op import Json
from autotune_sweeps import limits
from autotune_sweeps.grid import Reading, located
from autotune_sweeps.models import Layer, Usage, context_for, reading_of_model, sliding

_NEEDS_EXTRA = "reading a Hugging Face model needs transformers: install autotune with its `hf` extra"
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_decoder_attention_heads", "decoder_attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "multi_query_group_num")
_HEAD_DIM = ("attention_head_dim", "head_dim", "kv_channels", "d_kv", "d_head", "dim_head", "attention_head_size")
_WINDOW = ("sliding_window", "sliding_window_size", "attention_window_size", "window_size")
_CONTEXT = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length", "n_positions")
_LAYER_TYPES = ("layer_types", "layers_block_type", "attention_layers")
# Config classes build a list as long as each number under such a key.
_LAYER_COUNT = re.compile(
    r"n_layer|(n|num)_(\w+_)?layers|(\w+coder_)?layers|num_blocks|depths?|attention_types|first_k_dense_replace"
    r"|\w+_layer_step|out_indices|mesh_splits"
)

_FULL = ("full_attention", "attention", "global", "hybrid")
_SLIDING = ("sliding_attention", "local", "hybrid_sliding", "reference_sliding_attention")
_WITHOUT_ATTENTION = ("linear_attention", "mamba", "recurrent", "conv", "mlp", "moe")
# What a model's code knows, and its config does not say.
_WITH_SINKS = ("gpt_oss", "granite_swa", "granitemoe_swa", "flint", "deepseek_v4", "hy_v4", "openai_privacy_filter")
_WITH_ALIBI = ("bloom", "mpt")
_RECURRENT = ("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm")


def download_config(model_id: str) -> Path:
    """From the hub, or its local cache. Only config.json is fetched."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise UnsupportedError(f"{model_id} is no file, and {_NEEDS_EXTRA}") from error
    try:
        return Path(hf_hub_download(model_id, "config.json"))
    except Exception as error:  # the hub's errors have no common base, and differ by its HTTP library
        raise InvalidInputError(
            f"no such file or folder, and Hugging Face gave no config.json for it ({_first_line(error)}): "
            "check the name, and for a gated model run `hf auth login`"
        ) from error


def read_config(document: Json, context: int | None) -> Reading:
    notes: list[str] = []
    document = _bounded(document)
    with _quiet_transformers():
        try:
            whole = _config_object(document, notes)
            config = whole.get_text_config(decoder=True)
            layers = list(_layers(config, notes))
            limit = _first(config, _CONTEXT)
            usage = Usage(
                context=context_for(limit if limit and limit > 0 else None, context, notes), dtype=_dtype(whole)
            )
        except InvalidInputError:
            raise
        except Exception as error:  # each config class checks its fields, and fails in a way of its own
            raise InvalidInputError(f"transformers cannot use this config: {' '.join(str(error).split())}") from error
    if whole.is_encoder_decoder:
        notes.append("only the decoder's self-attention is swept: record a run to tune the rest")
    return reading_of_model(layers, usage, notes)


def _bounded(value: Any, key: str = "") -> Any:
    """Checks each count of layers. Drops `num_labels`, which changes no problem but builds a list as long."""
    if isinstance(value, dict):
        return {name: _bounded(each, name) for name, each in value.items() if name != "num_labels"}
    is_count = _LAYER_COUNT.fullmatch(key) is not None
    with located(key):
        if isinstance(value, list) and key in _LAYER_TYPES:
            limits.require_layers(len(value))
        elif is_count and isinstance(value, int | float):
            limits.require_layers(value)
    return [_bounded(each, key if is_count else "") for each in value] if isinstance(value, list) else value


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its warnings are about tokens and rotary settings, which change no problem."""
    try:
        from transformers import PreTrainedConfig, logging  # noqa: F401  (version 4 lacks the first)
    except ImportError as error:
        raise UnsupportedError(_NEEDS_EXTRA) from error
    verbosity = logging.get_verbosity()
    logging.set_verbosity(ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)


def _config_object(document: Json, notes: list[str]) -> Any:
    """Builds the class by its name. Code that a model brings along is never run."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    model_type = document.get("model_type")
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        return CONFIG_MAPPING[model_type].from_dict(json.loads(json.dumps(document), object_hook=_special_float))
    for key in ("text_config", "llm_config", "language_config"):
        if isinstance(nested := document.get(key), dict):
            return _config_object(nested, notes)
    if not any(name in document for name in _HEADS):
        raise InvalidInputError("this JSON is no model's config: it has no known model_type and no num_attention_heads")
    notes.append(f"transformers does not know model_type {model_type!r}, so only the fields in the file are used")
    config = PreTrainedConfig()
    vars(config).update({"vocab_size": 1} | document)
    return config


def _special_float(value: Json) -> Any:
    """How transformers writes an infinity in JSON."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _dtype(config: Any) -> str:
    named = config.dtype or config.get_text_config(decoder=True).dtype or vars(config).get("torch_dtype")
    return "fp16" if str(named).removeprefix("torch.") == "float16" else "bf16"


def _layers(config: Any, notes: list[str]) -> Iterator[Layer]:
    if config.model_type in _RECURRENT:
        return
    if not hasattr(config, "vocab_size"):
        raise InvalidInputError(f"{config.model_type} has no text layers to read: use autotune.record on a run instead")
    per_layer = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else None
    layer_types = _first(config, _LAYER_TYPES) or [None] * len(per_layer or [config])
    for index, layer_type in enumerate(layer_types):
        own = per_layer[index] if per_layer else config
        if layer_type in _WITHOUT_ATTENTION or "attention" in (getattr(own, "skip", None) or ()):
            continue
        if layer_type not in (None, *_FULL, *_SLIDING):
            notes.append(f"its {layer_type} layers are tuned as full attention")
        slides = layer_type in _SLIDING or (layer_type is None and getattr(own, "use_sliding_window", True))
        yield _layer(own, index, _first(own, _WINDOW) if slides else None)


def _layer(config: Any, index: int, window: int | None) -> Layer:
    def size(*names: str) -> Any:
        """Sliding layers may have sizes of their own, and any size may be a list with one for each layer."""
        value = (window and _first(config, [f"swa_{name}" for name in names])) or _first(config, names)
        return value[index] if isinstance(value, list | tuple) else value

    heads = (window and size("num_sliding_attention_heads")) or size("num_attention_heads_per_layer", *_HEADS)
    if not heads:
        raise InvalidInputError(f"this {config.model_type} config has no num_attention_heads")
    kv_heads, latent = _kv_heads(config, size(*_KV_HEADS) or heads, heads), None
    head_dim = size(*_HEAD_DIM) or size("true_hidden_size", "hidden_size", "n_embd", "d_model") // heads
    if rank := size("kv_lora_rank"):  # MLA, whose head_dim is only the rotary part
        rotary = size("qk_rope_head_dim") or 0
        kv_heads, head_dim, latent = heads, size("qk_nope_head_dim") + rotary, (rank + rotary, rank)
    is_mimo_sliding = config.model_type == "mimo_v2_flash" and bool(window)
    causal = not _is_encoder(config)
    if window and not causal and not getattr(config, "use_bidirectional_attention", None):
        window += 1  # an encoder's window leaves out the query's own token
    return Layer(
        heads=heads,
        kv_heads=2 * kv_heads if is_mimo_sliding else kv_heads,
        head_dim=head_dim,
        v_head_dim=size("v_head_dim") or head_dim,
        window=sliding(window, causal=causal) if window and window > 0 else None,
        causal=causal,
        softcap=bool(size("attn_logit_softcapping")),
        sinks=config.model_type.startswith(_WITH_SINKS) or is_mimo_sliding,
        bias="alibi" if config.model_type in _WITH_ALIBI or size("alibi") else "none",
        latent=latent,
    )


def _kv_heads(config: Any, stated: int, heads: int) -> int:
    if getattr(config, "new_decoder_architecture", False) or not hasattr(config, "multi_query"):
        return int(getattr(getattr(config, "attn_config", None), "kv_n_heads", stated))
    return 1 if config.multi_query else heads


def _is_encoder(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if getattr(config, "use_bidirectional_attention", None) in (True, "all") or not getattr(config, "is_causal", True):
        return True
    is_decoder = getattr(config, "is_decoder", False) or config.is_encoder_decoder
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder


def _first(config: Any, names: list[str] | tuple[str, ...]) -> Any:
    return next((value for name in names if (value := getattr(config, name, None))), None)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
