"""A model's expert layers, from the fields of its Hugging Face config."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from autotune.ops.vllm_moe.problem import parse_field
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps import Axes
from autotune_sweeps.grid import Grid, Reading, located
from autotune_sweeps.readers.any_op import ReadBeside

# Of the names for a size, the first that a file has counts: the later ones may describe its dense layers.
_NAMES = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
    "top_k": (
        *("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
        *("top_k_experts", "moe_top_k", "moe_topk", "moe_k"),
    ),
    "intermediate": (
        *("moe_intermediate_size", "expert_ffn_hidden_size", "expert_intermediate_size", "expert_hidden_dim"),
        *("intermediate_size", "ffn_hidden_size"),
    ),
    "hidden": ("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size", "hidden_size", "d_model"),
}
_TEXT_PARTS = ("thinker_config", "text_config", "llm_config", "language_config")
_SWITCHES = ("enable_moe_block", "is_moe")
_UNGATED = (("mlp_hidden_act", "relu2"), ("model_type", "ergo"))
_NEVER_FUSED = ("jetmoe", "doge", "nllb-moe", "switch_transformers")
_FP4_UNLESS_STATED = ("deepseek_v4", "deepseek_v4_text", "deepseek_v41", "deepseek_v41_text")
_MODELOPT_FILE = "hf_quant_config.json"

LEAST_SLICE = "least_slice"
"""Beside a layer's fields: the intermediate size that vLLM pads a rank's slice of this model's experts up to."""


def read_config(document: Json, read_beside: ReadBeside) -> Reading:
    """A size that the file leaves out is left for a flag to give."""
    parts = list(_text_parts(document))
    text = parts[-1]
    if not any(name in text for name in ("model_type", *_NAMES["hidden"])):
        raise InvalidInputError("this JSON is no model's config: it has no model_type and no hidden_size")
    layers = [{field: _sizes(layer, field, names) for field, names in _NAMES.items()} for layer in _layers(text)]
    layers = [sizes for sizes in layers if any(size > 1 for size in sizes["experts"])]
    if not layers or any(text.get(name) is False for name in _SWITCHES):
        raise InvalidInputError(
            f"this is a dense model, with no experts to tune (it sets none of {', '.join(_NAMES['experts'])} above 1): "
            "leave out --op to tune its attention"
        )
    if (model_type := text.get("model_type")) in _NEVER_FUSED:
        raise InvalidInputError(
            f"neither vLLM nor SGLang runs {model_type}'s experts on the fused MoE kernel, so no file would be read"
        )
    fields = _precision(parts, read_beside) | {"gated": not any(text.get(name) == value for name, value in _UNGATED)}
    if model_type == "kimi_linear":
        fields[LEAST_SLICE] = parse_field("intermediate", text.get("min_moe_intermediate_per_partition", 256) or 1)
    return Reading([Grid(Grid.point(fields).axes | _axes(sizes)) for sizes in layers])


def _axes(sizes: Mapping[str, list[int]]) -> Axes:
    return {name: tuple({name: size} for size in values) for name, values in sizes.items() if values}


def _text_parts(document: Json) -> Iterator[Json]:
    """From the whole model in to its language model."""
    yield document
    if part := next((document[name] for name in _TEXT_PARTS if isinstance(document.get(name), dict)), None):
        yield from _text_parts(part)


def _layers(text: Json) -> list[Mapping[str, Any]]:
    """Nemotron's Puzzle models give each layer sizes of its own, and DBRX has them all in a part."""
    blocks = text["block_configs"] if isinstance(text.get("block_configs"), list) else []
    parts = [block for block in blocks if isinstance(block, dict) and block.get("block_type") == "moe"]
    parts += [text["ffn_config"]] if isinstance(text.get("ffn_config"), dict) else []
    return [ChainMap(part, text) for part in parts] or [text]


def _sizes(config: Mapping[str, Any], field: str, names: Sequence[str]) -> list[int]:
    """Some models list a size for each layer."""
    name = next((name for name in names if config.get(name)), None)
    if name is None:
        return []
    values = config[name] if isinstance(config[name], list) else [config[name]]
    with located(name):
        return list(dict.fromkeys(parse_field(field, value) for value in values if value))


def _precision(parts: Sequence[Json], read_beside: ReadBeside) -> Json:
    """A type that cannot be tuned keeps its name, and is refused unless `--dtype` replaces it."""

    def stated(*names: str) -> Any:
        return next((part[name] for part in reversed(parts) for name in names if part.get(name)), None)

    if not (quantization := stated("quantization_config", "compression_config") or _modelopt(read_beside)):
        return {"dtype": "fp16" if stated("dtype", "torch_dtype") == "float16" else "bf16"}
    if not isinstance(quantization, dict):
        raise InvalidInputError(f"quantization_config must be an object, not {quantization!r}")
    method, block = quantization.get("quant_method"), quantization.get("weight_block_size")
    # An fp8 checkpoint may keep its experts alone in fp4.
    usual = "fp4" if method == "fp8" and stated("model_type") in _FP4_UNLESS_STATED else "fp8"
    own = stated("expert_dtype") or quantization.get("store_dtype") or quantization.get("expert_dtype") or usual
    if own != "fp8":
        return {"dtype": own}
    if method == "compressed-tensors" and (weights := _fp8_weights(quantization)):
        block = weights.get("block_structure")
    elif method != "fp8" and quantization.get("quant_algo") != "FP8":
        return {"dtype": quantization.get("quant_algo") or quantization.get("format") or method}
    if not block:
        return {"dtype": "fp8"}
    is_square = isinstance(block, list) and len(block) == 2 and block[0] == block[1]
    return {"dtype": "fp8_block", "block": block[0]} if is_square else {"dtype": f"fp8 blocks of {block}"}


def _modelopt(read_beside: ReadBeside) -> Json | None:
    """ModelOpt up to 0.29 leaves config.json as it was. A null `quant_algo` quantizes only the KV cache."""
    if (document := read_beside(_MODELOPT_FILE)) is None:
        return None
    quantization = document.get("quantization", document)
    if not isinstance(quantization, dict) or "quant_algo" not in quantization:
        raise InvalidInputError(f"{_MODELOPT_FILE} has no quant_algo, which names the type of the weights")
    return quantization if quantization["quant_algo"] else None


def _fp8_weights(quantization: Json) -> Json | None:
    """Where compressed-tensors has the weights and the activations of every group in fp8."""
    groups = quantization.get("config_groups")
    schemes = [
        group.get(name) if isinstance(group, dict) else None
        for group in (groups.values() if isinstance(groups, dict) else ())
        for name in ("weights", "input_activations")
    ]
    are_fp8 = (isinstance(each, dict) and (each.get("type"), each.get("num_bits")) == ("float", 8) for each in schemes)
    weights = schemes[0] if schemes and all(are_fp8) else None
    return weights if weights and weights.get("strategy") != "group" else None  # groups are MXFP8
