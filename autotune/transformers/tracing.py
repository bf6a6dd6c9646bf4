"""The attention layers of a model, from the calls that it makes on the meta device."""

import importlib
import inspect
import itertools
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import MODEL_MAPPING, AttentionInterface, AttentionMaskInterface

from autotune.transformers.attention import needs_no_mask, picks_keys
from autotune.transformers.masks import make_mask
from autotune.transformers.weightless import Weightless, pytorch_fallbacks
from autotune.transformers.window_mask import WindowMask
from autotune_kernels.attention.problem import UNBOUNDED
from autotune_kernels.errors import UnsupportedError
from autotune_sweeps import limits
from autotune_sweeps.models import Layer

_IMPLEMENTATION = "autotune_tracing"
# Primes, so that a call's lengths tell where its queries and its keys come from.
_TOKENS, _ENCODER_TOKENS = 7, 13
_LONGEST_MASK = 2**20
_AUDIO_SAMPLES = 16_000
_ANY_LENGTH = ("input_ids", "input_values")


@dataclass
class _Trace:
    length: int
    notes: list[str]
    calls: list[Layer] = field(default_factory=list)
    is_causal: bool = False
    """Whether the model has asked for a causal mask."""
    masks: list[tuple[Tensor, Tensor | None]] = field(default_factory=list)
    """Each mask that the model got, and the one that it would get at `length`."""


_trace: ContextVar[_Trace] = ContextVar("trace")


def trace_layers(config: Any, length: int, notes: list[str]) -> list[Layer]:
    """Each layer that calls autotune, for one unpadded input of up to `length` tokens."""
    model = _on_meta_device(config)
    _trace.set(trace := _Trace(min(length, _LONGEST_MASK), notes))
    with torch.no_grad(), pytorch_fallbacks(), Weightless():
        model(**_inputs(model))
    has_cache = not {"cache", "past_key_values"}.isdisjoint(inspect.signature(model.forward).parameters)
    layers = [_in_its_role(call, model, has_cache) for call in trace.calls]
    if config.is_encoder_decoder:
        silent = {"encoder", "decoder"} - {"encoder" if layer.role == "encoder" else "decoder" for layer in layers}
        notes += (f"left out the {half}, which computes its attention itself" for half in sorted(silent))
    return layers


def _on_meta_device(config: Any) -> Any:
    count = itertools.count(1)

    def count_module(*_: object) -> None:
        limits.require_within(next(count), limits.MAX_MODULES, "modules in a model")

    with register_module_module_registration_hook(count_module), torch.device("meta"):
        model = _model_class(config)._from_config(config, attn_implementation=_IMPLEMENTATION, dtype=torch.bfloat16)
    return model.eval()


def _model_class(config: Any) -> Any:
    """The model without a head. A part of a larger model is in no mapping, and is found beside its config."""
    with suppress(KeyError, ValueError):
        found = MODEL_MAPPING[type(config)]
        return found[0] if isinstance(found, tuple) else found
    module = importlib.import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    for name, each in sorted(vars(module).items(), key=lambda item: not item[0].endswith("Model")):
        if "PreTrained" not in name and getattr(each, "config_class", None) is type(config):
            return each
    raise UnsupportedError(f"transformers has no model for {type(config).__name__} alone")


def _inputs(model: Any) -> dict[str, Tensor]:
    def tokens(count: int) -> Tensor:
        return torch.full((1, count), 3)

    def values(*shape: int) -> Tensor:
        return torch.empty(1, *shape, dtype=torch.bfloat16, device="meta")

    config, name = model.config, model.main_input_name
    inputs = {"decoder_input_ids": tokens(_TOKENS)} if config.is_encoder_decoder else {}
    config = getattr(config, "encoder", config)
    if name == "input_ids":
        return inputs | {name: tokens(_ENCODER_TOKENS if inputs else _TOKENS)}
    if name == "input_values":
        return inputs | {name: values(_AUDIO_SAMPLES)}
    if name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return inputs | {name: values(config.num_mel_bins, 2 * config.max_source_positions)}
    if name == "pixel_values" and (size := getattr(config, "image_size", None)):
        height, width = (size, size) if isinstance(size, int) else size
        return inputs | {name: values(getattr(config, "num_channels", 3), height, width)}
    raise UnsupportedError(f"its config does not give the size of its {name}")


def _in_its_role(call: Layer, model: Any, has_cache: bool) -> Layer:
    assert call.sizes
    batch, q_len, seqlen = call.sizes
    has_one_size = model.main_input_name not in _ANY_LENGTH
    if model.config.is_encoder_decoder and q_len == _TOKENS:
        if seqlen == _TOKENS:
            return replace(call, role="decoder", sizes=None)
        return replace(call, role="cross", sizes=(batch, 1, seqlen) if has_one_size else None)
    role = call.role if has_cache and not model.config.is_encoder_decoder else "encoder"
    return replace(call, role=role, sizes=call.sizes if has_one_size else None)


def _note_call(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Stands in for `attention_forward`."""
    trace = _trace.get()
    batch, heads, q_len, head_dim = query.shape
    rank = getattr(module, "kv_lora_rank", None)
    looks_back = attention_mask is not None and (trace.is_causal or getattr(module, "is_causal", False))
    layer = Layer(
        heads=heads,
        kv_heads=key.shape[1],
        head_dim=head_dim,
        v_head_dim=value.shape[-1],
        softcap=bool(kwargs.get("softcap")),
        sinks=kwargs.get("s_aux") is not None or kwargs.get("sinks") is not None,
        latent=(rank + getattr(module, "qk_rope_head_dim", 0), rank) if rank else None,
        role="decoder" if looks_back else "encoder",
        sizes=(batch, q_len, key.shape[2]),
        caches=0 if getattr(module, "is_kv_shared_layer", False) else 1,
    )
    if picks_keys(kwargs):
        trace.calls.append(layer)
        trace.notes.append("its sparse layers, which transformers cannot run on autotune, are tuned as full attention")
    else:
        masks = [attention_mask, *(longer for mask, longer in trace.masks if mask is attention_mask)]
        trace.calls += (
            _under(mask, kwargs.get("position_bias"), replace(layer, caches=0) if place else layer)
            for place, mask in enumerate(masks)
        )
    return torch.empty(batch, q_len, heads, value.shape[-1], dtype=query.dtype, device="meta"), None


def _under(mask: Tensor | None, position_bias: Tensor | None, layer: Layer) -> Layer:
    if not needs_no_mask(mask, position_bias):
        return replace(layer, causal=False, bias="none" if mask is None and position_bias is None else "mask")
    left, right = mask.window
    window = None if left == UNBOUNDED else mask.window
    return replace(layer, causal=right == 0, window=window, role=layer.role if right == 0 else "encoder")


def _note_mask(**options: Any) -> Tensor | None:
    """Stands in for `make_mask`. A chunk or an overlay may hide nothing until the input is long."""
    trace = _trace.get()
    options["device"] = "cpu"
    if (mask := make_mask(**options)) is None:
        return None
    trace.is_causal |= isinstance(mask, WindowMask) and mask.window[1] == 0
    if trace.length > options["kv_length"] == options["q_length"]:
        options.update(kv_length=trace.length, q_offset=trace.length - options["q_length"], attention_mask=None)
        with suppress(IndexError):  # an overlay that looks up the tokens at hand
            trace.masks.append((mask, make_mask(**options)))
    return mask


AttentionInterface.register(_IMPLEMENTATION, _note_call)
AttentionMaskInterface.register(_IMPLEMENTATION, _note_mask)
