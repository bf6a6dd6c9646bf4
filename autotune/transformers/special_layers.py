"""Quantized layers for models whose cache holds more, or other, than each head's keys and values."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from autotune.api.append import is_rotated, rotate
from autotune.api.arguments import Cache
from autotune.transformers.layer import QuantizedLayer
from autotune.transformers.shared import Shared
from autotune_kernels.quant.rotation import hadamard


class LatentLayer(QuantizedLayer):  # type: ignore[no-untyped-call]
    """For MLA. Where the model caches its latents, it expands them itself, so it gets them back as tensors."""

    is_compileable = False

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        step, _ = super().update(key_states, value_states)
        if key_states.shape[1] > 1:  # it caches each head's keys
            return step, step
        self._flush()
        slots = slice(step.end - step.columns, step.end)
        return self._values_of(step.keys[:, slots]), self._values_of(step.values[:, slots])

    def _values_of(self, cache: Cache) -> Tensor:
        if isinstance(cache, Tensor):
            return cache.transpose(1, 2)
        values = cache.dequantize(self.dtype)
        if self.shared.rotates and is_rotated(cache.format):
            is_fp32 = self.dtype == torch.float32
            values = hadamard(values) if is_fp32 else rotate(values.flatten(0, 1)).view(values.shape)
        return values.transpose(1, 2)


class HybridLayer(QuantizedLayer, LinearAttentionLayer):  # type: ignore[misc, no-untyped-call]
    """Attention beside a recurrent state in one layer, as in Falcon-H1."""

    def __init__(self, shared: Shared, window: int | None, number_of_states: int) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)
        QuantizedLayer.__init__(self, shared, window)

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        (QuantizedLayer if args else LinearAttentionLayer).lazy_initialization(self, *args, **kwargs)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        QuantizedLayer.reset(self)

    def reorder_cache(self, beam_idx: Any) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        QuantizedLayer.reorder_cache(self, beam_idx)

    def activate_past_recording(self, **kwargs: Any) -> None:  # type: ignore[override]
        LinearAttentionLayer.activate_past_recording(self, **kwargs)
        QuantizedLayer.activate_past_recording(self)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        QuantizedLayer.crop(self, tokens_to_remove)


def forget_states(layer: Any) -> None:
    """Makes a recurrent layer allocate its tensors anew."""
    for name in ("conv_states", "recurrent_states"):
        setattr(layer, name, dict.fromkeys(getattr(layer, name)))
        setattr(layer, f"is_{name}_initialized", dict.fromkeys(getattr(layer, name), False))
