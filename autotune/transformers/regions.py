"""Compiles a model's decoder layers, whose code is shared: it takes seconds, where the whole model takes minutes."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from transformers import CompileConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from autotune.transformers.cache import QuantizedCache
from autotune.transformers.layer import QuantizedLayer

_SWAPPING = threading.RLock()
# Inductor then also writes and tunes the matmuls of one row, and fuses them with their neighbours: a tenth of a step.
_DEFAULT = CompileConfig(mode="default", options={"coordinate_descent_tuning": True})


@contextmanager
def compiled_layers(model: Any, cache: QuantizedCache, config: CompileConfig | None) -> Iterator[None]:
    """That fuses the norms, the rotary embedding and the activations, which are otherwise dozens of launches.

    The graph breaks at the cache, which costs nothing once the step is captured.
    """
    config = config or _DEFAULT
    settings: dict[str, Any] = {"backend": config.backend, "dynamic": False}
    if config.backend == "inductor":
        options = config.options or torch._inductor.list_mode_options(config.mode)
        settings["options"] = options | {"triton.cudagraphs": False}
    with _SWAPPING, ExitStack() as stack:
        # A layer that cannot be compiled runs as it is, with torch's warning. Each batch size takes an entry or two.
        stack.enter_context(torch._dynamo.config.patch(suppress_errors=True, recompile_limit=64))
        # Or each layer's index would be a constant of its code.
        stack.enter_context(torch.compiler.config.patch(dynamic_sources=r".*\.layer_idx"))  # type: ignore[attr-defined]
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer) and _only_attends(layer, cache):
                stack.enter_context(_with_forward(layer, torch.compile(layer.forward, **settings)))
        yield


@contextmanager
def _with_forward(layer: torch.nn.Module, forward: Any) -> Iterator[None]:
    own = vars(layer).get("forward")  # accelerate puts one there
    layer.forward = forward
    try:
        yield
    finally:
        del layer.forward
        if own is not None:
            layer.forward = own


def _only_attends(layer: torch.nn.Module, cache: QuantizedCache) -> bool:
    """A recurrent layer looks its state up by its index, so each would be compiled anew."""
    indices = {getattr(module, "layer_idx", None) for module in layer.modules()} & set(range(len(cache.layers)))
    return all(type(cache.layers[index]) is QuantizedLayer for index in indices)  # type: ignore[index]
