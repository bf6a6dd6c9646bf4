"""What a config file's own fields say about attention. They check a reading of the model, and never make one up."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps.models import Layer

_NAMES = {
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv", "multi_query_group_num"),
    "head_dim": ("attention_head_dim", "head_dim", "kv_channels", "attention_head_size"),
    "v_head_dim": ("v_head_dim",),
    "window": ("sliding_window", "sliding_window_size", "attention_window_size", "attention_chunk_size", "window_size"),
}
_SIZE_NAMED = {name: size for size, names in _NAMES.items() for name in names}
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_ABOUT_ATTENTION = re.compile(
    r"att(n|ention)|heads|head_(dim|size)|(^|_)(kv|swa|mla|mqa|gqa)(_|$)|query|window|sliding|sparse|sink|alibi"
    r"|causal|bidirectional|^layer_types$"
)
# Projections, positions, training, the choice of a back end, and the order of the layers.
_CHANGES_NO_PROBLEM = re.compile(
    r"drop|(?<!sink_)bias|rope|rotary|scal|multiplier|norm|gat(e|ing)|proj|attention_dim$|init|quant|^mtp|^output_"
    r"|flash|impl|backend|fp32|upcast|layers$|layer_idx?s?$|(pattern|interval|mod|type_list)$|^_"
)


def stated_layer(document: Json) -> Layer | None:
    """The layer that the usual names would mean, where the file gives its heads and their size."""

    def size(names: Sequence[str]) -> int:
        return next((value for name in names if type(value := document.get(name)) is int and value > 0), 0)

    heads = size(_NAMES["heads"])
    if not heads or not (head_dim := size(_NAMES["head_dim"]) or size(_WIDTH) // heads):
        return None
    kv_heads, v_head_dim = size(_NAMES["kv_heads"]) or heads, size(_NAMES["v_head_dim"]) or head_dim
    return Layer(heads=heads, kv_heads=kv_heads, head_dim=head_dim, v_head_dim=v_head_dim)


def states_heads(document: Json) -> bool:
    return not document.keys().isdisjoint(_NAMES["heads"])


def asking_for_flags(why: str, document: Json) -> InvalidInputError:
    layer = stated_layer(document)
    sizes = f"{layer.heads}/{layer.kv_heads} --head-dim {layer.head_dim}" if layer else "32/8 --head-dim 128"
    return InvalidInputError(
        f"{why}. Give flags in place of the model, such as `--heads {sizes} --phase prefill,decode --seqlen 4k` "
        "with any of --causal, --window, --softcap, --sinks and --bias, or sweep a run that autotune.record noted"
    )


def unused_fields(
    document: Json, layers: Sequence[Layer], declared: Collection[str] = (), read: Collection[str] = ()
) -> list[str]:
    """The fields about attention that `layers` contradict, or that nothing has read. A declared one is trusted."""
    unused = []
    for name, value in document.items():
        if value is None or name in declared:
            continue
        agrees = _agrees(name, value, layers, document)
        if agrees is None:
            matters = _ABOUT_ATTENTION.search(name) and not _CHANGES_NO_PROBLEM.search(name)
            agrees = not matters or not value or value == "default" or name in read
        if not agrees:
            unused.append(name)
    return unused


def _agrees(name: str, value: Any, layers: Sequence[Layer], document: Json) -> bool | None:
    """None where the layers cannot tell."""
    if name.startswith("swa_"):
        layers = [layer for layer in layers if layer.window]
    if name in ("causal", "is_causal"):
        return any((layer.role == "decoder" or layer.causal) == bool(value) for layer in layers)
    if value in ("alibi", "relative_key", "relative_key_query") or ("alibi" in name and value):
        return any(layer.bias != "none" for layer in layers)
    if "sink" in name and value is True:
        return any(layer.sinks for layer in layers)
    if "softcap" in name and name.startswith("att"):
        return any(layer.softcap == bool(value) for layer in layers)
    size = _SIZE_NAMED.get(name.removeprefix("swa_"))
    if size is None or type(value) is not int:
        return None
    if size == "window":
        is_off = value <= 0 or document.get("use_sliding_window") is False
        return is_off or any(value in _spellings(*layer.window) for layer in layers if layer.window)
    # In MLA, files give the rotary part as head_dim, and any number of KV heads.
    return any(getattr(layer, size) == value or (layer.latent and size != "heads") for layer in layers)


def _spellings(left: int, right: int) -> tuple[int, ...]:
    """A window may count one side or both, and the query or not."""
    return left, left + 1, left + right, left + right + 1
