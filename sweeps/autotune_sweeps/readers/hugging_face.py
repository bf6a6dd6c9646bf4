"""Hugging Face configs. transformers' classes fill in what a file leaves out, and the model's calls give its layers."""

import inspect
import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from logging import ERROR
from pathlib import Path
from typing import Any, TypeAlias

from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.op import Json
from autotune_sweeps import limits
from autotune_sweeps.grid import Reading, located
from autotune_sweeps.models import Layer, Usage, context_for, reading_of_model
from autotune_sweeps.readers.config_fields import asking_for_flags, stated_layer, states_heads, unused_fields
from autotune_sweeps.readers.own_attention import own_layers

Tracer: TypeAlias = Callable[[Any, int, list[str]], list[Layer]]
"""Runs a config's model for its layers up to a length, and adds notes. It needs torch, so a caller brings it."""

CONFIG = "config.json"

_NEEDS_EXTRA = "reading a Hugging Face model needs transformers: install autotune with its `hf` extra"
_TEXT_PARTS = ("text_config", "llm_config", "language_config")
_CONTEXT = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length", "n_positions")
_LAYER_TYPES = ("layer_types", "layers_block_type", "attention_layers")
# Config classes build a list as long as each number under such a key.
_LAYER_COUNT = re.compile(
    r"n_layer|(n|num)_(\w+_)?layers|(\w+coder_)?layers|num_blocks|depths?|attention_types|first_k_dense_replace"
    r"|\w+_layer_step|out_indices|mesh_splits"
)


def download(model_id: str, name: str) -> Path | None:
    """One file, from the hub or its local cache. A model may lack any but its config."""
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError as error:
        raise UnsupportedError(f"{model_id} is no file, and {_NEEDS_EXTRA}") from error
    try:
        return Path(hf_hub_download(model_id, name))
    except Exception as error:  # the hub's errors have no common base, and differ by its HTTP library
        if name != CONFIG and isinstance(error, EntryNotFoundError):
            return None
        raise InvalidInputError(
            f"no such file or folder, and Hugging Face gave no {name} for it ({_first_line(error)}): "
            "check the name, and for a gated model run `hf auth login`"
        ) from error


def read_config(document: Json, context: int | None, tracer: Tracer | None) -> Reading:
    notes: list[str] = []
    document = _bounded(document)
    if tracer is None:
        raise UnsupportedError("a model's config is read by running it: use autotune.workloads.load_workload")
    with _quiet_transformers():
        try:
            config_class, document = _class_for(document, notes)
            whole = config_class.from_dict(json.loads(json.dumps(document), object_hook=_special_float))
            text = whole.get_text_config(decoder=True)
            limit = next((value for name in _CONTEXT if (value := getattr(text, name, None)) and value > 0), None)
            usage = Usage(context=context_for(limit, context, notes), dtype=_dtype(whole, text))
            layers = _Model(whole, document, usage.context, tracer, notes).layers()
        except InvalidInputError:
            raise
        except Exception as error:  # each config class checks its fields, and fails in a way of its own
            raise InvalidInputError(f"transformers cannot use this config: {' '.join(str(error).split())}") from error
    reading = reading_of_model(layers, usage, notes)
    with suppress(InvalidInputError):  # no such layer. MLA's latents reach attention in 16 bits
        quantized = [layer for layer in layers if layer.role == "decoder" and not layer.latent]
        reading.quantized_grids = [] if own_layers(text) else reading_of_model(quantized, usage, []).grids
    return reading


@dataclass
class _Model:
    config: Any
    document: Json
    context: int
    tracer: Tracer
    notes: list[str]

    def layers(self) -> list[Layer]:
        """A model that generates text is swept for that alone: a tower has no cache, so --kv-quant would not fit it."""
        parts = {name: part for name in self.config.sub_configs if (part := getattr(self.config, name, None))}
        text = self.config if self.config.is_encoder_decoder else self.config.get_text_config(decoder=True)
        if text is self.config:
            return self._layers_of(text, self.document)
        towers = [name for name, part in parts.items() if part.get_text_config(decoder=True) is not text]
        layers = self._layers_of(text, next((self._fields_of(name) for name in parts if name not in towers), {}))
        if not any(layer.role == "decoder" for layer in layers):
            for name in list(towers):
                with suppress(InvalidInputError):  # it stays among those that the note names
                    layers += self._layers_of(parts[name], self._fields_of(name))
                    towers.remove(name)
        if towers:
            self.notes.append(f"left out {', '.join(towers)}: sweep such a part as a file of its own, or record a run")
        _refuse_unused(self.config, self.document, layers)
        return layers

    def _fields_of(self, part: str) -> Json:
        return self.document.get(part) or {}

    def _layers_of(self, config: Any, document: Json) -> list[Layer]:
        name = config.model_type
        if layers := own_layers(config):
            self.notes.append(f'{name} computes its attention itself, even under attn_implementation="autotune"')
        else:
            try:
                layers = self.tracer(config, self.context, self.notes)
            except InvalidInputError:
                raise
            except Exception as error:  # whatever the model's code raises
                why = f"transformers cannot run {name} from this config alone ({_first_line(error)})"
                raise asking_for_flags(why, document) from error
        if not layers:
            raise asking_for_flags(f"{name} has no attention layers, or computes their attention itself", document)
        if top_k := getattr(config, "index_topk", None):
            layers = [replace(layer, top_k=top_k) if layer.latent else layer for layer in layers]
        _refuse_unused(config, document, layers)
        return layers


def _refuse_unused(config: Any, document: Json, layers: list[Layer]) -> None:
    """A config class keeps any field that it is given, though only the checkpoint's own code may read it."""
    config_class = type(config)
    files = Path(inspect.getfile(config_class)).parent.glob("*.py")
    code = "".join(file.read_text(encoding="utf-8") for file in files)
    # What the class computes is saved with the rest, and comes back as a field.
    derived = re.findall(r"self\.(\w+) = ", inspect.getsource(config_class))
    declared = {*config_class.__dataclass_fields__, *config_class.attribute_map, *derived}
    read = set(re.findall(r"""(?:config\.|["'])(\w+)""", code))
    if unused := unused_fields(document, layers, declared, read):
        why = f"the file sets {', '.join(unused)}, which transformers' {config.model_type} does not follow"
        raise asking_for_flags(f"{why}. If that changes nothing, remove it", document)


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


def _class_for(document: Json, notes: list[str]) -> tuple[Any, Json]:
    """The config class, by its name, and the fields to give it. Code that a model brings along is never run."""
    import transformers

    config_class: Any
    model_type, architectures = document.get("model_type"), document.get("architectures")
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return (config_class := transformers.CONFIG_MAPPING[model_type]), _nested(document, config_class)
    for name in architectures if isinstance(architectures, list) else ():
        if config_class := getattr(getattr(transformers, str(name), None), "config_class", None):
            return config_class, _nested(document | {"model_type": config_class.model_type}, config_class)
    for key in _TEXT_PARTS:
        if isinstance(nested := document.get(key), dict):
            notes.append(f"transformers does not know model_type {model_type!r}, so only its {key} is read")
            return _class_for(nested, notes)
    if model_type is None and not states_heads(document):
        raise InvalidInputError("this JSON is no model's config: it has no model_type and no num_attention_heads")
    why = f"transformers {transformers.__version__} does not know model_type {model_type!r}"
    if others := unused_fields(document, [layer] if (layer := stated_layer(document)) else []):
        why += f", whose file also sets {', '.join(others)}"
    raise asking_for_flags(why, document)


def _nested(document: Json, config_class: Any) -> Json:
    """Where a file is flat and its class is not, the class would ignore the file and take its own defaults."""
    if "text_config" not in config_class.sub_configs or document.get("text_config") or not states_heads(document):
        return document
    outer = {name: document[name] for name in ("model_type", *config_class.sub_configs) if name in document}
    return outer | {"text_config": {name: value for name, value in document.items() if name not in outer}}


def _special_float(value: Json) -> Any:
    """How transformers writes an infinity in JSON."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _dtype(whole: Any, text: Any) -> str:
    return "fp16" if str(whole.dtype or text.dtype).removeprefix("torch.") == "float16" else "bf16"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
