"""A transformers cache that stays quantized."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedConfig, cache_utils

from autotune.api import checks
from autotune.dispatch import warn_once
from autotune.transformers.layer import QuantizedLayer
from autotune.transformers.shared import DeviceLength, Shared
from autotune.transformers.special_layers import HybridLayer, LatentLayer, forget_states
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.quant.formats import kv_format_named
from autotune_sweeps.caches import DEFAULT_KV_QUANT

_ATTENTION = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_HYBRID = (cache_utils.LinearAttentionAndFullAttentionLayer, cache_utils.LinearAttentionAndSlidingWindowAttentionLayer)


class QuantizedCache(Cache):
    """Keeps keys and values in a KV format, and hands them to the kernels as they are.

    `kv_quant` names one format, or K's and V's as in `q8_0/q4_0`. The model needs `attn_implementation="autotune"`.
    With `max_cache_len`, the most tokens that a sequence may reach, `generate` replays its decode step as a CUDA graph.
    `rotate` gives block formats the Hadamard rotation. Layers that keep other state stay transformers' own.
    """

    layers: list[Any]

    def __new__(cls, config: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_pair = cls is QuantizedCache and getattr(config, "is_encoder_decoder", False)
        return super().__new__(_EncoderDecoderCache if is_pair else cls)

    def __init__(
        self,
        config: PreTrainedConfig,
        kv_quant: str = DEFAULT_KV_QUANT,
        max_cache_len: int | None = None,
        rotate: bool = True,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise InvalidInputError(f"QuantizedCache takes a model's config, not {type(config).__name__}")
        if max_cache_len is not None and (max_cache_len := checks.whole("max_cache_len", max_cache_len)) < 1:
            raise InvalidInputError(f"max_cache_len must be at least 1, not {max_cache_len}")
        k_quant, _, v_quant = str(kv_quant).partition("/")
        formats = (kv_format_named(k_quant).name, kv_format_named(v_quant or k_quant).name)
        self.shared = Shared(config.model_type, formats, bool(rotate), max_cache_len)
        text = config.get_text_config(decoder=True)
        configs = getattr(text, "per_layer_config", None) or [text] * text.num_hidden_layers
        layers = [self._quantized(*each) for each in zip(DynamicCache(config=config).layers, configs, strict=False)]
        Cache.__init__(self, layers=layers)
        self.quantized_layers: list[QuantizedLayer] = [each for each in layers if isinstance(each, QuantizedLayer)]
        if not self.quantized_layers:
            raise UnsupportedError(f"a QuantizedCache cannot serve {config.model_type}: no layer has plain attention")
        self._position: DeviceLength | None = None
        self._is_in_graph = False
        if max_cache_len is not None and (config.is_encoder_decoder or not all(each.is_compileable for each in layers)):
            warn_once(
                f"autotune cannot replay {config.model_type} as a CUDA graph: max_cache_len only bounds its cache"
            )

    def _quantized(self, layer: Any, config: PreTrainedConfig) -> Any:
        """What stands for a layer of transformers' own cache."""
        if type(layer) not in (*_ATTENTION, *_HYBRID):
            return layer
        _check_head_dims(self.shared, config)
        window = getattr(layer, "sliding_window", None)
        if type(layer) in _HYBRID:
            return HybridLayer(self.shared, window, layer.number_of_states)
        return (LatentLayer if getattr(config, "kv_lora_rank", None) else QuantizedLayer)(self.shared, window)

    @property
    def nbytes(self) -> int:
        """The memory that the quantized layers hold, with their room to spare."""
        return sum(layer.nbytes for layer in self.quantized_layers)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """Never traced, so one compiled layer serves every index and every length."""
        return self.layers[layer_idx].update(key_states, value_states, *args, **kwargs)

    def reset(self) -> None:
        for layer in self.layers:
            if isinstance(layer, cache_utils.LinearAttentionLayer) and layer.record_past:  # after assisted generation
                layer.record_past = False
                forget_states(layer)
        super().reset()  # type: ignore[no-untyped-call]

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """A recurrent layer keeps its tensors through `reset`, which suits a graph, but not another batch size."""
        layer = self.layers[layer_idx]
        if not any(layer.has_previous_state.values()):
            states = (*layer.conv_states.values(), *layer.recurrent_states.values())
            if any(each is not None and len(each) != len(conv_states) for each in states):
                forget_states(layer)
        return super().update_conv_state(conv_states, layer_idx, *args, **kwargs)

    def _attention_layer(self, layer_idx: int) -> Any:
        is_ours = layer_idx < len(self.layers) and isinstance(self.layers[layer_idx], QuantizedLayer)
        if is_ours and layer_idx > 0:
            return self.layers[layer_idx]
        # In earlier releases, RecurrentGemma's first layers are said to attend, and stay empty.
        return next((layer for layer in self.quantized_layers if layer.seen), self.quantized_layers[0])

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return int(self._attention_layer(layer_idx).seen)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """Inside a CUDA graph it is a tensor, as a static cache's always is."""
        seen = self.get_query_offset(layer_idx)
        if not self._is_in_graph:
            return seen
        if self._position is None:
            self._position = DeviceLength((), torch.int64, self.quantized_layers[0].keys.device)
        return self._position.set(self._seen_before) + (seen - self._seen_before)

    def prepare_decode(self) -> list[QuantizedLayer]:
        """Does the host's part of a decode step. Returns the layers that take a token in it."""
        layers = [layer for layer in self.quantized_layers if layer.is_initialized]  # others share their keys
        for layer in layers:
            layer.make_room(1)
        self._seen_before = layers[0].seen
        if self._position is not None:
            self._position.set(self._seen_before)
        return layers

    @contextmanager
    def in_graph(self) -> Iterator[None]:
        """Follows `prepare_decode`, around a step that is captured or that leads up to that."""
        self._is_in_graph, self.shared.reads_host_lengths = True, False
        try:
            yield
        finally:
            self._is_in_graph = False


class _DecoderCache(QuantizedCache):
    is_compileable = False


class _EncoderDecoderCache(EncoderDecoderCache, QuantizedCache):
    """The decoder's own keys are quantized. Those of cross-attention are not: models read them themselves."""

    def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
        own = _DecoderCache(config, *args, **kwargs)
        EncoderDecoderCache.__init__(self, own, DynamicCache(config=config))
        self.layers, self.quantized_layers = own.layers, own.quantized_layers

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call]
        self.cross_attention_cache = DynamicCache()  # in earlier releases, its reset() keeps the length

    def check_dynamic_cache(self, method: str) -> None:
        """Both halves can do all that a dynamic cache does."""


def _check_head_dims(shared: Shared, config: Any) -> None:
    """As far as the config tells. The first step checks the tensors."""
    heads = getattr(config, "num_attention_heads", None)
    head_dim = getattr(config, "head_dim", None) or getattr(config, "d_kv", None)
    if getattr(config, "kv_lora_rank", None) or not (head_dim or heads):
        return
    try:
        kv_format_named(shared.formats[0]).require_head_dim(head_dim or config.hidden_size // heads)
    except InvalidInputError as error:
        raise InvalidInputError(f"{shared.model_type}: {error}; the fp8 formats take any even head_dim") from None
