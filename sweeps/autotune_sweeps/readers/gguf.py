"""A GGUF file's header.

The gguf package (0.19) cannot read one within our limits. It builds arrays for every token, which for Gemma 3's 262,208
takes 11 s and 740 MiB, and has no bound on counts or nesting. It also maps the file, so it reads no pipe, no gzip and
no start of a download. This reader keeps no vocabulary, and takes 0.2 s.
"""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import limits
from autotune_sweeps.files import Binary
from autotune_sweeps.grid import Reading
from autotune_sweeps.models import Layer, Usage, context_for, reading_of_model, sliding

MAGIC = b"GGUF"

_VERSIONS = (2, 3)
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_DAMAGED = "the GGUF header is damaged or cut short: download the file again"
# What llama.cpp knows from an architecture's name alone.
_WITH_SINKS = ("gpt-oss",)
_WITH_SOFTCAP = ("gemma2", "grok")
_WITH_ALIBI = ("bloom", "refact", "jina-bert-v2")
_WITH_CHUNKS = ("llama4",)  # whose window is the size of a chunk, or a placeholder
_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "gpt-oss": 2, "cohere2": 4}  # the other layers slide
_HEAD_COUNTS = ("head_count", "head_count_kv")


def read_gguf(stream: Binary, context: int | None) -> Reading:
    metadata = _Header(stream).metadata()
    if "general.architecture" not in metadata:
        raise InvalidInputError("the header describes no model: of a split GGUF, name the first part")
    architecture = str(metadata["general.architecture"])
    facts = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    notes: list[str] = []
    usage = Usage(context=context_for(_number(facts, "context_length"), context, notes))
    return reading_of_model(layers_of(architecture, facts, notes), usage, notes)


def layers_of(architecture: str, facts: Mapping[str, Any], notes: list[str]) -> Iterator[Layer]:
    """`facts` are GGUF keys without the architecture in front. A list has a value for each layer."""
    if "attention.head_count" not in facts:
        raise InvalidInputError(f"this {architecture} file has no attention.head_count: name the language model's file")
    window = _number(facts, "attention.sliding_window")
    if window and architecture in _WITH_CHUNKS:
        window = 0
        notes.append("its chunked layers are tuned as full attention")
    pattern = facts.get("attention.sliding_window_pattern")
    pattern = pattern if isinstance(pattern, list) else []
    per_layer = [len(value) for key, value in facts.items() if "head_count" in key and isinstance(value, list)]
    limits.require_layers(count := min(per_layer, default=max(_number(facts, "block_count"), len(pattern), 1)))
    heads = [tuple(_number(facts, f"attention.{name}", index) for name in _HEAD_COUNTS) for index in range(count)]
    for index, ways in enumerate(_ways_to_slide(pattern, heads)):
        for slides in ways if window else [False]:
            if layer := _layer(architecture, facts, index, window if slides else 0):
                yield replace(layer, caches=_caches(architecture, facts, index, slides, bool(window and ways[1:])))


def _caches(architecture: str, facts: Mapping[str, Any], index: int, slides: bool, is_either: bool) -> int | None:
    """1 if the layer has a cache of this kind, and None if the header leaves that open."""
    blocks, interval = _number(facts, "block_count"), _number(facts, "full_attention_interval")
    is_hybrid = any(key.startswith("ssm.") for key in facts)
    if not blocks or (is_hybrid and not interval and not isinstance(facts.get("attention.head_count_kv"), list)):
        return None
    if is_either and architecture not in _FULL_EVERY:
        return None
    own = blocks - _number(facts, "attention.shared_kv_layers") - _number(facts, "nextn_predict_layers")
    is_this_kind = not is_either or slides == bool((index + 1) % _FULL_EVERY[architecture])
    return int(index < own and (index + 1) % (interval or 1) == 0 and is_this_kind)


def _ways_to_slide(pattern: list[Any], heads: list[tuple[int, ...]]) -> Iterator[list[bool]]:
    """A log prints only the start of the pattern. If that shows both kinds, later layers follow those of their heads.

    Where nothing tells, a layer is taken both ways.
    """
    shown = {(own, bool(slides)) for own, slides in zip(heads, pattern, strict=False)}
    shows_both = len({slides for _, slides in shown}) == 2
    for index, own in enumerate(heads):
        if index < len(pattern):
            yield [bool(pattern[index])]
        else:
            yield [slides for slides in (False, True) if shows_both and (own, slides) in shown] or [False, True]


def _layer(architecture: str, facts: Mapping[str, Any], index: int, window: int) -> Layer | None:
    def size(name: str) -> int:
        return (window and _number(facts, f"attention.{name}_swa", index)) or _number(facts, f"attention.{name}", index)

    heads = size("head_count")
    kv_heads = size("head_count_kv") if "attention.head_count_kv" in facts else heads
    if not heads or not kv_heads:
        return None  # a recurrent or feed-forward layer
    head_dim = size("key_length") or _number(facts, "embedding_length") // heads
    v_head_dim = size("value_length") or head_dim
    latent = None
    if rank := size("kv_lora_rank"):
        latent = (head_dim, v_head_dim) if kv_heads == 1 else (rank + _number(facts, "rope.dimension_count"), rank)
        kv_heads, head_dim, v_head_dim = (
            heads,
            size("key_length_mla") or head_dim,
            size("value_length_mla") or v_head_dim,
        )
    causal = bool(facts.get("attention.causal", True))
    return Layer(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        v_head_dim=v_head_dim,
        window=None if not window else sliding(window) if causal else (window // 2, window // 2),
        causal=causal,
        softcap=architecture in _WITH_SOFTCAP or bool(facts.get("attn_logit_softcapping")),
        sinks=architecture in _WITH_SINKS,
        bias="alibi" if architecture in _WITH_ALIBI or facts.get("attention.max_alibi_bias") else "none",
        latent=latent,
        role="decoder" if causal else "encoder",
    )


def _number(facts: Mapping[str, Any], key: str, layer: int = 0) -> int:
    value = facts.get(key, 0)
    if isinstance(value, list) and layer < len(value):
        value = value[layer]
    if not isinstance(value, int) or value < 0:
        raise InvalidInputError(f"{key} must be a whole number, not {value!r}")
    return value


class _Header:
    def __init__(self, stream: Binary) -> None:
        self._stream, self._room = stream, limits.MAX_FILE_MIB * 2**20
        version = self._bytes(8).removeprefix(MAGIC)
        self._order = ">" if version.startswith(b"\0\0") else "<"
        if (number := struct.unpack(f"{self._order}I", version)[0]) not in _VERSIONS:
            raise InvalidInputError(f"GGUF version {number} is not supported: use version 2 or 3, or the config.json")

    def metadata(self) -> dict[str, Any]:
        _tensor_count, key_count = self._numbers("Q", 2)
        self._require_room(8 * key_count)
        return {self._string(): self._value(self._numbers("I")[0]) for _ in range(key_count)}

    def _value(self, kind: int, level: int = 1) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._numbers(self._code(kind))[0]
        limits.require_nesting(level)
        (item_kind,), (count,) = self._numbers("I"), self._numbers("Q")
        if item_kind not in (_STRING, _ARRAY):
            return list(self._numbers(self._code(item_kind), count))
        self._require_room(8 * count)
        for _ in range(count):
            self._value(item_kind, level + 1)
        return None

    def _string(self) -> str:
        return self._bytes(self._numbers("Q")[0]).decode(errors="replace")

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise InvalidInputError(_DAMAGED)
        return _NUMBERS[kind]

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self._bytes(count * struct.calcsize(code))
        return struct.unpack(f"{self._order}{count}{code}", data)

    def _require_room(self, size: int) -> None:
        if size > self._room:
            raise InvalidInputError(f"past the limit of {limits.MAX_FILE_MIB} MiB in a header, so {_DAMAGED}")

    def _bytes(self, size: int) -> bytes:
        self._require_room(size)
        self._room -= size
        if len(data := self._stream.read(size)) < size:
            raise InvalidInputError(_DAMAGED)
        return data
