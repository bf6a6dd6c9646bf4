"""A model's expert layers, from the fields of its Hugging Face config."""

from collections.abc import Iterator, Sequence
from typing import Any

from autotune.ops.vllm_moe.problem import parse_field
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps.grid import Grid, Reading, located

# Of the names for a size, the first that a file has counts: the later ones may describe its dense layers.
_NAMES = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
    "top_k": (
        *("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
        *("top_k_experts", "moe_top_k", "moe_topk", "moe_k"),
    ),
    "intermediate": (
        "moe_intermediate_size",
        "expert_ffn_hidden_size",
        "expert_intermediate_size",
        "intermediate_size",
    ),
    "hidden": ("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size", "hidden_size"),
}
_TEXT_PARTS = ("thinker_config", "text_config", "llm_config", "language_config")
_SWITCHES = ("enable_moe_block", "is_moe")
_UNGATED = (("mlp_hidden_act", "relu2"), ("model_type", "ergo"))
_PER_TENSOR_METHODS = ("fp8", "fbgemm_fp8")


def read_config(document: Json) -> Reading:
    """A size that the file leaves out is left for a flag to give."""
    parts = list(_text_parts(document))
    text = parts[-1]
    if not any(name in text for name in ("model_type", *_NAMES["hidden"])):
        raise InvalidInputError("this JSON is no model's config: it has no model_type and no hidden_size")
    sizes = {field: _sizes(text, field, names) for field, names in _NAMES.items()}
    if not any(size > 1 for size in sizes["experts"]) or any(text.get(name) is False for name in _SWITCHES):
        raise InvalidInputError(
            f"this is a dense model, with no experts to tune (it sets none of {', '.join(_NAMES['experts'])} above 1): "
            "leave out --op to tune its attention"
        )
    fields = _precision(parts) | {"gated": not any(text.get(name) == value for name, value in _UNGATED)}
    axes = {name: tuple({name: size} for size in values) for name, values in sizes.items() if values}
    return Reading([Grid(Grid.point(fields).axes | axes)])


def _text_parts(document: Json) -> Iterator[Json]:
    """From the whole model in to its language model."""
    yield document
    if part := next((document[name] for name in _TEXT_PARTS if isinstance(document.get(name), dict)), None):
        yield from _text_parts(part)


def _sizes(config: Json, field: str, names: Sequence[str]) -> list[int]:
    """Some models list a size for each layer."""
    name = next((name for name in names if config.get(name)), None)
    if name is None:
        return []
    values = config[name] if isinstance(config[name], list) else [config[name]]
    with located(name):
        return list(dict.fromkeys(parse_field(field, value) for value in values if value))


def _precision(parts: Sequence[Json]) -> Json:
    """A type that cannot be tuned keeps its name, and is refused unless `--dtype` replaces it."""

    def stated(*names: str) -> Any:
        return next((part[name] for part in reversed(parts) for name in names if part.get(name)), None)

    if not (quantization := stated("quantization_config", "compression_config")):
        return {"dtype": "fp16" if stated("dtype", "torch_dtype") == "float16" else "bf16"}
    if not isinstance(quantization, dict):
        raise InvalidInputError(f"quantization_config must be an object, not {quantization!r}")
    if (own := stated("expert_dtype")) and own != "fp8":
        return {"dtype": own}
    method, block = quantization.get("quant_method"), quantization.get("weight_block_size")
    if method == "compressed-tensors" and (weights := _fp8_weights(quantization)):
        block = weights.get("block_structure")
    elif method not in _PER_TENSOR_METHODS and quantization.get("quant_algo") != "FP8":
        return {"dtype": quantization.get("quant_algo") or quantization.get("format") or method}
    if not block:
        return {"dtype": "fp8"}
    is_square = isinstance(block, list) and len(block) == 2 and block[0] == block[1]
    return {"dtype": "fp8_block", "block": block[0]} if is_square else {"dtype": f"fp8 blocks of {block}"}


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
