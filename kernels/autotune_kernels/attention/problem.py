"""An attention problem: all that the host knows about a call and that bears on which config is fastest."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autotune_kernels.attention.step.mix import MAX_SIZE as MAX_SIZE
from autotune_kernels.attention.step.mix import (
    MOST_DRAFTS,
    Sequences,
    batch_bucket,
    buckets_up_to,
    parse_mix,
    q_len_bucket,
    seqlen_bucket,
    typical_sequences,
)
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_kernels.quant.formats import UNQUANTIZED, kv_format_named

MAX_DECODE_Q_LEN = MOST_DRAFTS
MAX_HEAD_DIM = 576
MAX_V_HEAD_DIM = 512
NARROWEST_LATENT = 256
"""Narrower values have no kernel of their own, and share the winners of those that are no views."""
UNBOUNDED = -1
_USUAL_PAGE_SIZE = 16
_ONE_TILE = 128  # fewer keys than this all want the same config

CHOICES = {"phase": ("prefill", "decode", "step"), "dtype": ("bf16", "fp16", "int8"), "bias": ("none", "alibi", "mask")}
FLAGS = ("causal", "softcap", "sinks", "varlen", "interleaved", "latent")
SIZES = ("head_dim", "v_head_dim", "batch", "seqlen", "q_len", "heads", "kv_heads", "page_size", "min_seqlen", "top_k")
_KIND_FIELDS = ("phase", "dtype", "head_dim", "v_head_dim", "k_quant", "v_quant", "bias", *FLAGS)
_FIXED_DEFAULTS: Json = {
    "dtype": "bf16",
    "k_quant": UNQUANTIZED,
    "v_quant": UNQUANTIZED,
    **dict.fromkeys(FLAGS, False),
    "causal": True,
    "bias": "none",
    "batch": 1,
    "heads": 32,
    "kv_heads": 8,
    "window": None,
    "page_size": None,
    "min_seqlen": None,
    "mix": None,
    "top_k": None,
}


@dataclass(frozen=True, kw_only=True)
class AttentionProblem:
    """Make one with `from_fields`, which checks it and gives equivalent problems one spelling.

    Packed queries on pages are a *step*. Its `batch`, `q_len` and `seqlen` are buckets, which only pick a config.
    """

    phase: str
    dtype: str
    head_dim: int
    v_head_dim: int
    k_quant: str
    v_quant: str
    causal: bool
    softcap: bool
    sinks: bool
    varlen: bool
    interleaved: bool
    latent: bool
    """Whether V is a view of K's first columns, as in MLA."""
    bias: str
    batch: int
    seqlen: int
    q_len: int
    heads: int
    kv_heads: int
    window: tuple[int, int] | None
    """Keys seen before and after a query's own position. -1 is no bound."""
    page_size: int | None
    min_seqlen: int | None
    mix: str | None
    """The sequences that a step is timed on, where not typical ones. No call's problem has it."""
    top_k: int | None
    """How many keys are listed for each query, which sees no others."""

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "AttentionProblem":
        """Fills in the defaults. `kv_quant` stands for both formats: `q8_0`, or `q8_0/q4_0`. None is "not given"."""
        given = {name: value for name, value in fields.items() if value is not None}
        if "kv_quant" in given:
            k_quant, _, v_quant = str(given.pop("kv_quant")).partition("/")
            given = {"k_quant": k_quant, "v_quant": v_quant or k_quant, **given}
        _check_each(given)
        if "mix" in given:
            given = _with_sizes_of_mix(given)
        for name in ("head_dim", "seqlen"):
            if name not in given:
                raise InvalidInputError(f"a problem needs {name}")
        values = {**_FIXED_DEFAULTS, **_derived_defaults(given), **given}
        values.setdefault("phase", phase_of(values["q_len"]))
        if values["phase"] == "step" or (values["varlen"] and values["page_size"]):
            values |= _step_fields(values)
        has_lone_query = values["q_len"] == 1 and not values["varlen"]  # where it is a bound, it may be too low
        values["causal"], values["window"] = _canonical_mask(values["causal"], values["window"], has_lone_query)
        values["varlen"] |= values["dtype"] == "int8"  # int8_attention takes packed sequences only
        values["latent"] &= values["v_head_dim"] >= NARROWEST_LATENT
        if values["min_seqlen"] == values["seqlen"]:
            values["min_seqlen"] = None
        problem = cls(**values)
        _check_together(problem)
        return problem

    def replace(self, **changes: Any) -> "AttentionProblem":
        """A checked copy. The phase follows `q_len`."""
        return self.from_fields({**self.all_fields(), "phase": None, **changes})

    def all_fields(self) -> Json:
        return {**vars(self), "window": list(self.window) if self.window else None}

    def to_json(self) -> Json:
        """The fields that differ from their defaults."""
        fields = self.all_fields()
        defaults = {**_FIXED_DEFAULTS, **_derived_defaults(fields)}
        return {name: value for name, value in fields.items() if name not in defaults or value != defaults[name]}

    def kind(self) -> Json:
        if self.top_k:
            return self.gathered.kind() | {"sparse": True}
        kind = {name: value for name, value in self.to_json().items() if name in _KIND_FIELDS}
        return kind | {name: True for name, value in (("window", self.window), ("paged", self.page_size)) if value}

    @property
    def is_step(self) -> bool:
        return self.phase == "step"

    @property
    def gathered(self) -> "AttentionProblem":
        """What the variants see. With `top_k`, each query is a sequence of its own, whose pages are its listed keys."""
        if not self.top_k:
            return self
        sizes = {"batch": self.batch * self.q_len, "q_len": 1, "seqlen": self.top_k, "page_size": 1, "min_seqlen": None}
        return self.replace(top_k=None, window=None, **sizes)

    @property
    def sequences(self) -> Sequences:
        """Those that a step is timed on."""
        return parse_mix(self.mix) if self.mix else typical_sequences(self.batch, self.q_len, self.seqlen)

    def buckets_up_to(self) -> list["AttentionProblem"]:
        """The problems of all the steps that are no larger than this one."""
        axes = (
            buckets_up_to(batch_bucket, self.batch),
            buckets_up_to(q_len_bucket, self.q_len),
            buckets_up_to(seqlen_bucket, self.seqlen),
        )
        return [
            self.replace(mix=None, batch=b, q_len=q, seqlen=s) for b, q, s in itertools.product(*axes) if q <= 2 * s
        ]

    @property
    def group_size(self) -> int:
        return self.heads // self.kv_heads

    @property
    def is_quantized(self) -> bool:
        return self.k_quant != UNQUANTIZED or self.v_quant != UNQUANTIZED

    @property
    def reach(self) -> tuple[int, int]:
        """Keys seen before and after a query's own position, with causality counted in."""
        return self.window or (UNBOUNDED, 0 if self.causal else UNBOUNDED)

    @property
    def keys_read(self) -> int:
        """The keys of a full-length sequence that at least one query sees."""
        left = self.reach[0]
        return self.seqlen if left == UNBOUNDED else min(self.seqlen, self.q_len + left)

    def distance(self, other: "AttentionProblem") -> float:
        """Doublings between the sizes that decide a config, added up."""
        return sum(abs(math.log2(a / b)) for a, b in zip(self.gathered._sizes(), other.gathered._sizes(), strict=True))

    def _sizes(self) -> tuple[float, ...]:
        if self.is_step:  # the device schedules it, so its sizes matter less
            sizes = (self.batch * self.kv_heads, self.q_len, self.seqlen**0.5, self.page_size or 1)
            return (self.group_size, *(size**0.5 for size in sizes))
        # A prompt's queries and keys grow together, so each counts half.
        weight = 0.5 if self.phase == "prefill" else 1.0
        lengths = (max(self.keys_read, _ONE_TILE) ** weight, self.q_len**weight)
        return (self.batch * self.kv_heads, self.group_size, *lengths, (self.page_size or 1) ** 0.5)

    def describe(self) -> str:
        dims = f"d{self.head_dim}" + (f"/{self.v_head_dim}" if self.v_head_dim != self.head_dim else "")
        lengths = f"{self.min_seqlen}..{self.seqlen}" if self.min_seqlen else str(self.seqlen)
        words = [self.phase, self.dtype, f"b{self.batch}", f"h{self.heads}/{self.kv_heads}", dims, f"s{lengths}"]
        if "q_len" in self.to_json():
            words.append(f"q{self.q_len}")
        if self.mix:
            words.append(self.mix)
        if self.top_k:
            words.append(f"top {self.top_k}")
        if self.is_quantized:
            words.append(self.k_quant if self.k_quant == self.v_quant else f"{self.k_quant}/{self.v_quant}")
        if self.window:
            words.append(f"window {self.window[0]},{self.window[1]}")
        elif not self.causal:
            words.append("non-causal")
        if self.page_size:
            words.append(f"page {self.page_size}")
        if self.bias != "none":
            words.append(self.bias)
        implied = ("causal", "varlen") if self.is_step else ("causal",)
        return " ".join(words + [flag for flag in FLAGS if flag not in implied and getattr(self, flag)])


FIELD_NAMES = tuple(field.name for field in dataclasses.fields(AttentionProblem))


def phase_of(q_len: int) -> str:
    return "decode" if q_len <= MAX_DECODE_Q_LEN else "prefill"


def _derived_defaults(fields: Mapping[str, Any]) -> Json:
    return {
        "v_head_dim": fields["head_dim"],
        "q_len": 1 if fields.get("phase") in ("decode", "step") else fields["seqlen"],
    }


def _with_sizes_of_mix(given: Json) -> Json:
    mix = "".join(str(given["mix"]).split())
    queries, keys = zip(*parse_mix(mix), strict=True)
    sizes = {"batch": (len(keys), batch_bucket), "q_len": (max(queries), q_len_bucket)}
    for name, (size, bucket) in sizes.items():
        if bucket(given.get(name, size)) != bucket(size):
            raise InvalidInputError(f"{name} is {given[name]}, but in the mix {mix} it is {size}: leave one out")
    seqlen = max(given.get("seqlen", 1), *keys)
    return given | {"phase": "step", "mix": mix, "batch": len(keys), "q_len": max(queries), "seqlen": seqlen}


def _step_fields(values: Json) -> Json:
    return {
        "phase": "step",
        "varlen": True,
        "page_size": values["page_size"] or _USUAL_PAGE_SIZE,
        "min_seqlen": None,
        "batch": batch_bucket(values["batch"]),
        "q_len": q_len_bucket(values["q_len"]),
        "seqlen": seqlen_bucket(values["seqlen"]),
    }


def _canonical_mask(causal: bool, window: Any, has_lone_query: bool) -> tuple[bool, tuple[int, int] | None]:
    left, right = window or (UNBOUNDED, UNBOUNDED)
    if causal or has_lone_query:  # no key lies after a lone query
        right = 0
    return right == 0, None if left == UNBOUNDED and right <= 0 else (min(left, MAX_SIZE), min(right, MAX_SIZE))


def _is_int(value: Any, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _check_each(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name not in FIELD_NAMES:
            raise InvalidInputError(f"unknown field {name!r}: the fields are kv_quant, {', '.join(FIELD_NAMES)}")
        if name in CHOICES and value not in CHOICES[name]:
            raise InvalidInputError(f"unknown {name} {value!r}: use one of {', '.join(CHOICES[name])}")
        if name in FLAGS and not isinstance(value, bool):
            raise InvalidInputError(f"{name} must be true or false, not {value!r}")
        if name in SIZES and not (_is_int(value, 1) and value <= MAX_SIZE):
            raise InvalidInputError(f"{name} must be a whole number from 1 to {MAX_SIZE}, not {value!r}")
        if name == "window" and not (
            isinstance(value, list | tuple) and len(value) == 2 and all(_is_int(side, UNBOUNDED) for side in value)
        ):
            raise InvalidInputError(f"window must be [left, right], with -1 for no bound, not {value!r}")


def _check_together(problem: AttentionProblem) -> None:
    if problem.phase not in ("step", phase_of(problem.q_len)):
        raise InvalidInputError(
            f"{problem.q_len} query tokens are not {problem.phase}: decode is q_len up to {MAX_DECODE_Q_LEN}"
        )
    if problem.heads % problem.kv_heads:
        raise InvalidInputError(f"{problem.heads} heads do not divide among {problem.kv_heads} KV heads")
    if problem.head_dim > MAX_HEAD_DIM or problem.v_head_dim > MAX_V_HEAD_DIM:
        raise InvalidInputError(
            f"head_dim {problem.head_dim} with v_head_dim {problem.v_head_dim} is too large: "
            f"the limits are {MAX_HEAD_DIM} and {MAX_V_HEAD_DIM}"
        )
    kv_format_named(problem.k_quant).require_head_dim(problem.head_dim)
    kv_format_named(problem.v_quant).require_head_dim(problem.v_head_dim)
    if problem.min_seqlen and problem.min_seqlen > problem.seqlen:
        raise InvalidInputError(f"min_seqlen {problem.min_seqlen} is above seqlen {problem.seqlen}")
    if problem.varlen and problem.bias == "mask":
        raise InvalidInputError("a mask needs sequences of one length, so it does not go with varlen")
    if problem.latent:
        _check_latent(problem)
    if problem.top_k and (problem.varlen or problem.bias != "none"):
        raise InvalidInputError("top_k does not go with varlen, steps, ALiBi or a mask")
    if problem.top_k and problem.batch * problem.q_len > MAX_SIZE:
        raise InvalidInputError(f"with top_k, batch times q_len may be at most {MAX_SIZE}")
    if problem.dtype == "int8":
        _check_int8(problem)
    elif problem.interleaved:
        raise InvalidInputError("the interleaved layout needs dtype int8")


def _check_latent(problem: AttentionProblem) -> None:
    if problem.v_head_dim >= problem.head_dim:
        raise InvalidInputError("a latent cache's V is K's first columns: it needs a v_head_dim below head_dim")
    if problem.k_quant != problem.v_quant:
        raise InvalidInputError(f"a latent cache has one KV format, not {problem.k_quant}/{problem.v_quant}")
    kv_format_named(problem.k_quant).require_columns()


def _check_int8(problem: AttentionProblem) -> None:
    extras = {
        "a KV format": problem.is_quantized,
        "pages": problem.page_size,
        "a bias": problem.bias != "none",
        "softcap": problem.softcap,
        "sinks": problem.sinks,
        "a v_head_dim of its own": problem.v_head_dim != problem.head_dim,
    }
    for extra, present in extras.items():
        if present:
            raise InvalidInputError(f"dtype int8 does not go with {extra}")
    if problem.interleaved and problem.head_dim % 32:
        raise InvalidInputError(f"the interleaved layout needs a head_dim divisible by 32, not {problem.head_dim}")
