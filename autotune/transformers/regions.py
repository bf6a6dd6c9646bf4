"""Compiles a model's decoder layers, whose code is shared: it takes seconds, where the whole model takes minutes."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from transformers import CompileConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from autotune.transformers.cache import QuantizedCache
from autotune.transformers.layer import QuantizedLayer

_SWAPPING = threading.RLock()


@contextmanager
def compiled_layers(model: Any, cache: QuantizedCache, config: CompileConfig) -> Iterator[None]:
    """That fuses the norms, the rotary embedding and the activations, which take a fifth of a replayed step.

    The graph breaks at the cache, which costs nothing once the step is captured.
    """
    settings: dict[str, Any] = {"backend": config.backend, "dynamic": False}
    if config.backend == "inductor":
        options = config.options or torch._inductor.list_mode_options(config.mode)
        settings["options"] = options | {"triton.cudagraphs": False}
    with _SWAPPING, ExitStack() as stack:
        # A layer that cannot be compiled runs as it is, with torch's warning. Each batch size takes an entry or two.
        stack.enter_context(torch._dynamo.config.patch(suppress_errors=True, recompile_limit=64))
        stack.enter_context(torch.compiler.config.patch(dynamic_sources=r".*\.layer_idx"))  # so that layers share code
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer) and _only_attends(layer, cache):
                stack.enter_context(patch.object(layer, "forward", torch.compile(layer.forward, **settings)))
        yield


def _only_attends(layer: torch.nn.Module, cache: QuantizedCache) -> bool:
    """A recurrent layer looks its state up by its index, so each would be compiled anew."""
    indices = {getattr(module, "layer_idx", None) for module in layer.modules()} & set(range(len(cache.layers)))
    return all(type(cache.layers[index]) is QuantizedLayer for index in indices)  # type: ignore[index]
