"""From a model's attention layers to the problems that running it meets."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps.caches import CachedLayer, ModelCache
from autotune_sweeps.grid import Grid, Reading

DEFAULT_CONTEXT = 32_768
DEFAULT_CHUNK = 512
_DECODE_LENGTHS = (1024, 4096, 32_768)
_PROMPT_LENGTHS = (512, 4096)
DECOMPRESSED = "decompressed"
"""Beside a row's fields, it marks the keys and values that an MLA layer makes of its latents. No cache holds them."""


@dataclass(frozen=True, kw_only=True)
class Layer:
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    window: tuple[int, int] | None = None
    causal: bool = True
    softcap: bool = False
    sinks: bool = False
    bias: str = "none"
    latent: tuple[int, int] | None = None
    """In MLA, the sizes of a key and of a value in the cache that all heads share, which decode may read as it is."""
    top_k: int | None = None
    """In sparse MLA, how many of the cache's keys are chosen for each query."""
    role: Literal["decoder", "encoder", "cross"] = "decoder"
    """An encoder reads its input whole. Cross-attention has a decoder's queries on an encoder's keys."""
    sizes: tuple[int, int, int] | None = None
    """The batch, the queries and the keys, where the model's input has one size, as an image does."""
    caches: int | None = field(default=None, compare=False)
    """How many of the model's KV caches it stands for, where the reader can tell."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    """How a model is run."""

    context: int
    dtype: str = "bf16"
    k_quant: str = "none"
    v_quant: str = "none"
    sequences: int = 1
    chunk: int | None = None
    """The most query tokens at once, where a prompt is always read in chunks."""


def sliding(window: int) -> tuple[int, int]:
    """A model's window counts the query's own token."""
    return window - 1, 0


def context_for(model_limit: int | None, asked: int | None, notes: list[str]) -> int:
    if asked and model_limit and asked > model_limit:
        notes.append(f"the model's context ends at {model_limit:,} tokens: use --seqlen to tune past it")
    return min(asked or DEFAULT_CONTEXT, model_limit or asked or DEFAULT_CONTEXT)


def reading_of_model(layers: Iterable[Layer], usage: Usage, notes: list[str]) -> Reading:
    grids, refusals, layers = [], [], list(layers)
    for layer in dict.fromkeys(layers):
        for fields in _problems(layer, usage):
            try:
                problem = AttentionProblem.from_fields(fields)
                is_decompressed = layer.latent and problem.head_dim != layer.latent[0]
                grids.append(Grid.point(problem.to_json() | ({DECOMPRESSED: True} if is_decompressed else {})))
            except InvalidInputError as error:
                refusals.append(str(error))
    if not grids:
        raise InvalidInputError(refusals[0] if refusals else "the model has no attention layers: nothing to tune")
    notes = list(dict.fromkeys([*notes, *(f"some layers are left out: {why}" for why in refusals)]))
    return Reading(grids, notes, _cache(layers, usage.context))


def _cache(layers: Iterable[Layer], context: int) -> ModelCache | None:
    """Only for a decoder whose every layer is counted."""
    counts: Counter[CachedLayer] = Counter()
    for layer in layers:
        if layer.caches is None or layer.role != "decoder":
            return None
        sizes = (1, layer.latent[0], 0) if layer.latent else (layer.kv_heads, layer.head_dim, layer.v_head_dim)
        counts[CachedLayer(*sizes, layer.window[0] + 1 if layer.window else None)] += layer.caches
    return ModelCache(counts, context)


def _problems(layer: Layer, usage: Usage) -> Iterator[Json]:
    fields = vars(layer) | {"dtype": usage.dtype, "k_quant": usage.k_quant, "v_quant": usage.v_quant}
    del fields["latent"], fields["top_k"], fields["role"], fields["sizes"], fields["caches"]
    if layer.sizes:
        yield fields | dict(zip(("batch", "q_len", "seqlen"), layer.sizes, strict=True))
        return
    prompts = [min(length, usage.context) for length in _PROMPT_LENGTHS]
    if layer.role != "decoder":
        q_len = 1 if layer.role == "cross" else None
        yield from (fields | {"q_len": q_len, "seqlen": length} for length in dict.fromkeys(prompts))
        return

    forms = [fields]
    if layer.latent:
        head_dim, v_head_dim = layer.latent
        absorbed = fields | {"kv_heads": 1, "head_dim": head_dim, "v_head_dim": v_head_dim, "bias": "none"}
        forms.append(absorbed | {"v_quant": usage.k_quant, "latent": v_head_dim < head_dim})
    lengths = [length for length in _DECODE_LENGTHS if length < usage.context] + [usage.context]
    batches = sorted({1, usage.sequences})
    for form in forms:
        for batch in batches:
            yield from (form | {"phase": "decode", "batch": batch, "seqlen": length} for length in lengths)
    if layer.latent and layer.top_k:  # its work does not depend on the length
        sparse = forms[-1] | {"phase": "decode", "seqlen": usage.context, "top_k": layer.top_k}
        yield from (sparse | {"batch": batch} for batch in batches)

    chunk = min(usage.chunk or DEFAULT_CHUNK, usage.context)
    whole_prompts = [(chunk, chunk)] if usage.chunk else [(length, length) for length in prompts]
    for q_len, seqlen in dict.fromkeys([*whole_prompts, (chunk, usage.context)]):
        yield fields | {"q_len": q_len, "seqlen": seqlen}
