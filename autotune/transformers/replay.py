"""Replays the decode step of `generate` as a CUDA graph.

transformers' own route compiles the whole model with `mode="reduce-overhead"`. It refuses 4-bit weights, takes minutes,
compiles again for the chunks of a prompt, and checks every weight and buffer before each step.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from transformers import Cache, CompileConfig, PreTrainedConfig

from autotune.dispatch import warn_once
from autotune.dispatch.preparing import has_no_memory
from autotune.transformers import cuda_graphs
from autotune.transformers.cache import QuantizedCache
from autotune.transformers.layer import QuantizedLayer
from autotune.transformers.regions import compiled_layers
from autotune.transformers.window_mask import WindowMask
from autotune_kernels.runtime.causes import cause_of

_NO_PADDING = 2**30
_SETTINGS = (bool, int, float, str)
_CONTAINERS = (list, tuple, dict)
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))

_graphs: weakref.WeakKeyDictionary[QuantizedCache, "_Graph"] = weakref.WeakKeyDictionary()


class Replayer:
    """Stands for the model during one `generate`."""

    def __init__(self, model: Any, config: CompileConfig | None) -> None:
        self._model, self._config = model, config
        self._graph: _Graph | None = None

    def __call__(self, cache: QuantizedCache, inputs: dict[str, Any]) -> Any:
        ids = inputs.get("input_ids")
        if ids is None or ids.shape[1] != 1 or cache.get_query_offset() == 0:  # a chunk of the prompt
            return self._model(**inputs)
        leaves, structure = tree_flatten(inputs)
        if any(type(mask) is Tensor for mask in tree_leaves(inputs.get("attention_mask"))):
            return self._without_graph("its attention mask is a whole tensor, not a window and left padding", inputs)
        layers = cache.prepare_decode()
        signature = structure, [_layout(leaf) for leaf in leaves]
        graph = self._graph
        if graph is None or not graph.serves(signature, layers):
            if graph is not None and graph.signature != signature:
                return self._without_graph("its inputs change shape from step to step", inputs)
            state = self._config and self._config.to_dict(), _state_of(self._model, cache)
            graph = _graphs.get(cache)
            if graph is None or graph.state != state or not graph.serves(signature, layers):
                graph = _graphs[cache] = _Graph(signature, state, layers, leaves, _obstacle_in(self._model))
            self._graph = graph
        if graph.obstacle:
            return self._without_graph(graph.obstacle, inputs)
        if not graph.is_probed:
            return self._probe(graph, cache, layers, inputs)
        graph.take(leaves)
        if graph.replay is None:
            return self._capture(graph, cache, layers)
        graph.replay()
        for layer in layers:
            layer.advance(1)
        return graph.outputs(cache)

    def _without_graph(self, why: str, inputs: dict[str, Any]) -> Any:
        warn_once(f"autotune cannot replay {self._model.config.model_type} as a CUDA graph, so it is slower: {why}")
        return self._model(**inputs)

    def _probe(self, graph: "_Graph", cache: QuantizedCache, layers: list[QuantizedLayer], inputs: Any) -> Any:
        """A graph's first step shows whether it can be captured. It takes the real masks, which the model may read."""
        before = _tensors_of(self._model)
        with cache.in_graph(), cuda_graphs.noting_waits(layers[0].keys.device) as waits:
            outputs = self._model(**inputs)
        graph.is_probed = True
        if waits:
            graph.obstacle = f"it waits for the GPU at {waits[0]}"
        elif cache.shared.reads_host_lengths:
            graph.obstacle = "it builds a mask or a bias of its own"
        elif replaced := [name for name, now in _tensors_of(self._model).items() if before.get(name, now) is not now]:
            graph.obstacle = f"each step replaces its {replaced[0]}"
        return outputs

    def _capture(self, graph: "_Graph", cache: QuantizedCache, layers: list[QuantizedLayer]) -> Any:
        """The second step is compiled, and then captured."""

        def step() -> Any:
            return self._model(**graph.inputs(cache))

        device = layers[0].keys.device
        with cache.in_graph(), compiled_layers(self._model, cache, self._config):
            if device.type != "cuda":
                return step()
            outputs = cuda_graphs.warm_up(step, device)
            seen = layers[0].seen
            _count_from(seen - 1, layers)  # to the host, the capture is the same step once more
            try:
                graph.keep(*cuda_graphs.capture(step, device))
            except RuntimeError as error:
                graph.obstacle = f"the capture failed: {cause_of(error)}"
            finally:
                _count_from(seen, layers)
            return outputs


class _Graph:
    """It must not refer to its cache, which would then never be freed."""

    def __init__(
        self, signature: Any, state: Any, layers: list[QuantizedLayer], leaves: list[Any], obstacle: str | None
    ) -> None:
        self.signature, self.state, self.obstacle = signature, state, obstacle
        self.is_probed = self._may_have_padding = False
        self.replay: Callable[[], None] | None = None
        self._buffers = [weakref.ref(layer.keys) for layer in layers]
        with torch.inference_mode(False):
            self._leaves = [_static(leaf) for leaf in leaves]

    def serves(self, signature: Any, layers: list[QuantizedLayer]) -> bool:
        is_same = (keys() is layer.keys for keys, layer in zip(self._buffers, layers, strict=False))
        return signature == self.signature and all(is_same)

    def take(self, leaves: list[Any]) -> None:
        for own, leaf in zip(self._leaves, leaves, strict=True):
            if not isinstance(leaf, WindowMask):
                if isinstance(leaf, Tensor):
                    own.copy_(leaf)
            elif leaf.unpadded is not None:
                own.unpadded.copy_(leaf.unpadded)
                self._may_have_padding = True
            elif self._may_have_padding:
                own.unpadded.fill_(_NO_PADDING)

    def inputs(self, cache: QuantizedCache) -> Any:
        """Each run gets new masks, since a mask remembers what was worked out from it."""
        leaves = [leaf[:, :, :, :] if isinstance(leaf, WindowMask) else leaf for leaf in self._leaves]
        return tree_unflatten([cache if leaf is Cache else leaf for leaf in leaves], self.signature[0])

    def keep(self, replay: Callable[[], None], outputs: Any) -> None:
        self.replay, self._output_class = replay, type(outputs)
        self._outputs = {name: Cache if isinstance(value, Cache) else value for name, value in outputs.items()}

    def outputs(self, cache: QuantizedCache) -> Any:
        """Copies, since the next replay writes over the graph's own."""
        fields = tree_map_only(Tensor, Tensor.clone, self._outputs)
        return self._output_class(**{name: cache if value is Cache else value for name, value in fields.items()})


def _count_from(seen: int, layers: list[QuantizedLayer]) -> None:
    for layer in layers:
        layer.advance(seen - layer.seen)
        layer.finish_step()


def _layout(leaf: Any) -> Any:
    if isinstance(leaf, WindowMask):
        return leaf.window
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device
    return Cache if isinstance(leaf, Cache) else leaf


def _static(leaf: Any) -> Any:
    """An input at an address of its own. A mask always has padding, so that one graph serves with it and without."""
    if isinstance(leaf, WindowMask):
        unpadded = torch.full(leaf.shape[:1], _NO_PADDING, dtype=torch.int32, device=leaf.device)
        return WindowMask((leaf.shape[0], 1, 1, 1), leaf.dtype, leaf.device, leaf.window, unpadded)
    return torch.empty_like(leaf) if isinstance(leaf, Tensor) else _layout(leaf)


def _obstacle_in(model: Any) -> str | None:
    if torch.nn.modules.module._global_forward_pre_hooks or torch.nn.modules.module._global_forward_hooks:
        return "a replay would skip the global forward hooks"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "its weights are on several devices"
    for name, module in model.named_modules():
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if not getattr(hook, "__module__", "").startswith("transformers."):
                return f"a replay would skip the forward hook on {name or 'the model'}"
    return None


def _tensors_of(model: Any) -> dict[str, Tensor]:
    """Those in which a model may keep state outside its cache, as RecurrentGemma does."""
    return {
        f"{path}.{name}": value
        for path, module in model.named_modules()
        for name, value in (vars(module) | module._buffers).items()
        if isinstance(value, Tensor)
    }


def _state_of(model: Any, cache: QuantizedCache) -> list[Any]:
    """What a graph freezes: addresses, hooks, configs, and settings such as the active adapter."""
    state: list[Any] = [torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")]
    state += (*torch.nn.modules.module._global_forward_pre_hooks, *torch.nn.modules.module._global_forward_hooks)
    configs = {}
    for module in model.modules():
        state += (id(module), *module._forward_pre_hooks, *module._forward_hooks)
        own = [value for name, value in vars(module).items() if name not in _OF_ANY_MODULE]
        own = [leaf for value in own for leaf in (tree_leaves(value) if type(value) in _CONTAINERS else [value])]
        for value in (module.training, *own, *module._parameters.values(), *module._buffers.values()):
            if isinstance(value, _SETTINGS):
                state.append(value)
            elif isinstance(value, Tensor):
                state.append(_address(value))
            elif callable(value):
                state.append(id(value))
            elif isinstance(value, PreTrainedConfig):
                configs[id(value)] = vars(value)
    state += (each for each in tree_leaves(configs) if isinstance(each, _SETTINGS))
    for layer in cache.layers:
        states = [getattr(layer, name, None) for name in ("conv_states", "recurrent_states")]
        state += (_address(each) for each in tree_leaves(states) if each is not None)
    return state


def _address(tensor: Tensor) -> int:
    return id(tensor) if has_no_memory(tensor) else tensor.data_ptr()
