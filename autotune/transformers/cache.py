"""A transformers cache that stays quantized."""

from typing import Any

from transformers import Cache, PreTrainedConfig

from autotune.transformers.layer import Lengths, QuantizedLayer
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.quant.formats import kv_format_named

_WINDOW_FIELDS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


class QuantizedCache(Cache):
    """Keeps keys and values in a KV format, and hands them to the kernels as they are.

    `kv_quant` names one format, or K's and V's as in `q8_0/q4_0`. The model needs `attn_implementation="autotune"`.
    """

    layers: list[Any]

    def __init__(self, config: PreTrainedConfig, kv_quant: str = "q8_0") -> None:
        if not isinstance(config, PreTrainedConfig):
            raise InvalidInputError(f"QuantizedCache takes a model's config, not {type(config).__name__}")
        if config.is_encoder_decoder:
            raise UnsupportedError(f"a QuantizedCache cannot serve {config.model_type}, an encoder-decoder model")
        k_quant, _, v_quant = str(kv_quant).partition("/")
        formats = (kv_format_named(k_quant).name, kv_format_named(v_quant or k_quant).name)
        text, lengths = config.get_text_config(decoder=True), Lengths()
        layers: list[Any] = []
        for index, layer in enumerate(getattr(text, "per_layer_config", None) or [text] * text.num_hidden_layers):
            window = _window(config.model_type, layer, getattr(text, "layer_types", None), index)
            _check_head_dim(config.model_type, layer, formats[0])
            layers.append(QuantizedLayer(formats, window, lengths, config.model_type))
        super().__init__(layers=layers)

    @property
    def nbytes(self) -> int:
        """The memory that the cache holds, with its room to spare."""
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.layers if layer.is_initialized)


def _window(model_type: str, layer: PreTrainedConfig, layer_types: list[str] | None, index: int) -> int | None:
    if layer_types is None:
        return getattr(layer, "sliding_window", None) or getattr(layer, "attention_chunk_size", None)
    if layer_types[index] == "full_attention":
        return None
    if layer_types[index] not in _WINDOW_FIELDS:
        raise UnsupportedError(
            f"a QuantizedCache cannot serve {model_type}: its {layer_types[index]} layers keep other state"
        )
    return int(getattr(layer, _WINDOW_FIELDS[layer_types[index]]))


def _check_head_dim(model_type: str, layer: PreTrainedConfig, kv_quant: str) -> None:
    heads = getattr(layer, "num_attention_heads", None)
    if not heads:
        raise UnsupportedError(f"a QuantizedCache cannot serve {model_type}, which has no attention")
    try:
        kv_format_named(kv_quant).require_head_dim(getattr(layer, "head_dim", None) or layer.hidden_size // heads)
    except InvalidInputError as error:
        raise InvalidInputError(f"{model_type}: {error}; the fp8 formats take any even head_dim") from None
