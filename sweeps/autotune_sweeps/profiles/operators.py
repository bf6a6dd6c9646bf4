"""From the inputs that torch.profiler notes for an attention operator to a problem."""

import math
import re
from array import array
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps.calls import reading_of_calls
from autotune_sweeps.grid import Reading


@dataclass(frozen=True)
class Operator:
    name: str
    """A regular expression."""
    parameters: str
    """In order, with `_` for those that change no problem."""
    heads_first: bool = False
    """Tensors are [batch, heads, tokens, dim], not [batch, tokens, heads, dim]."""


_FA3 = "q k v _ _ _ _ cu_q cu_k _ _ _ max_q max_k pages _ _ _ _ _ _ _ _ _ causal left right"
# An operator may call those below it.
OPERATORS = (
    Operator("aten::scaled_dot_product_attention", "q k v mask _ causal", heads_first=True),
    Operator("aten::_scaled_dot_product_flash_attention", "q k v _ causal", heads_first=True),
    Operator("aten::_scaled_dot_product_flash_attention_for_cpu", "q k v _ causal mask", heads_first=True),
    Operator("aten::_scaled_dot_product_(efficient|cudnn)_attention", "q k v mask _ _ causal", heads_first=True),
    Operator("aten::_flash_attention_forward", "q k v cu_q cu_k max_q max_k _ causal _ _ left right _ alibi pages"),
    Operator(r"\w*flash_attn_?3\w*::(_flash_attn_forward|fwd)", f"{_FA3} _ softcap"),
    Operator("_vllm_fa3_C::fwd", f"{_FA3} softcap"),
    Operator(r"\w*flash_attn\w*::_flash_attn_forward", "q k v _ _ causal left right softcap alibi"),
    Operator(
        r"\w*flash_attn\w*::_flash_attn_varlen_forward",
        "q k v cu_q cu_k max_q max_k _ _ causal left right softcap alibi _ pages",
    ),
)
ENGINE = Operator(r"(vllm|sglang)::\w*attention\w*", "")
"""Its inputs are a step's new tokens. The cache and the lengths reach the kernel past the profiler."""
_LONGEST_NAME = 256
_MOST_DIMENSIONS = 64
_DTYPES = {"c10::Half": "fp16", "c10::BFloat16": "bf16"}
_KV_FORMATS = {"c10::Float8_e4m3fn": "fp8_e4m3", "c10::Float8_e5m2": "fp8_e5m2"}
_NO_SHAPES = (
    "it holds no attention call with shapes: profile with record_shapes=True and export the trace, "
    "or run the program with AUTOTUNE_RECORD=calls.jsonl"
)
_NO_LENGTHS = (
    "are left out: a serving engine's trace holds no sequence lengths. Run the engine on autotune's kernels with "
    "AUTOTUNE_RECORD=calls.jsonl and sweep that file, or sweep its model with --engine vllm"
)


@lru_cache(maxsize=4096)
def operator_named(name: str) -> Operator | None:
    if len(name) > _LONGEST_NAME:  # the patterns take quadratic time
        return None
    return next((operator for operator in (*OPERATORS, ENGINE) if re.fullmatch(operator.name, name)), None)


@dataclass(frozen=True)
class Call:
    problem: AttentionProblem | None
    caveat: str = ""
    """What had to be assumed, or why there is no problem."""


ENGINE_CALL = Call(None, _NO_LENGTHS)


def reading_of(calls: Counter[Call]) -> Reading:
    if why := why_no_problems(calls):
        raise InvalidInputError(why)
    problems: Counter[AttentionProblem] = Counter()
    for call, count in calls.items():
        if call.problem:
            problems[call.problem] += count
    reading = reading_of_calls(problems)
    return Reading(reading.grids, _caveats(calls) + reading.notes)


def why_no_problems(calls: Counter[Call]) -> str | None:
    return None if any(call.problem for call in calls) else next(iter(_caveats(calls)), _NO_SHAPES)


def _caveats(calls: Counter[Call]) -> list[str]:
    caveats: Counter[str] = Counter()
    for call, count in calls.items():
        caveats[call.caveat] += count
    return [f"{count:,} of the calls {caveat}" for caveat, count in caveats.items() if caveat]


def call_of(operator: Operator, shapes: Any, types: Any = None, values: Any = None) -> Call:
    """Takes a list with each input's shape, and where the profile has them, lists of types and of scalars as text."""
    if operator is ENGINE:
        return ENGINE_CALL
    names = operator.parameters.split()
    try:
        shape_of, type_of, value_of = (dict(zip(names, each or (), strict=False)) for each in (shapes, types, values))
        fields = _sizes(operator, shape_of, value_of) | _features(shape_of, type_of, value_of)
        problem = AttentionProblem.from_fields(fields)
    except InvalidInputError as error:
        return Call(None, f"are left out: {error}")
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return Call(None, "are left out: their inputs are not as this operator's usually are")
    assumed = ["bf16"] * (type_of.get("q") not in _DTYPES) + ["causal"] * (not value_of.get("causal"))
    return Call(problem, f"are taken as {' and '.join(assumed)}" if assumed else "")


def _sizes(operator: Operator, shapes: Json, values: Json) -> Json:
    q, k, v = shapes["q"], shapes["k"], shapes["v"]
    # As 64-bit integers, since a product of text, lists or countless sizes has no bound.
    if any(len(array("q", shape)) > _MOST_DIMENSIONS for shape in (q, k, v, shapes.get("pages") or ())):
        raise ValueError
    fields = {"head_dim": q[-1], "v_head_dim": v[-1]}
    if operator.heads_first:
        heads, kv_heads = (math.prod(shape[-3:-2]) for shape in (q, k))
        return fields | {
            "batch": math.prod(q[:-3]),
            "heads": heads,
            "kv_heads": kv_heads,
            "q_len": q[-2],
            "seqlen": k[-2],
        }
    fields |= {"heads": q[-2], "kv_heads": k[-2], "seqlen": k[-3]}
    if pages := shapes.get("pages"):
        fields |= {"page_size": k[1], "seqlen": pages[1] * k[1]}
    if not shapes.get("cu_q"):
        return fields | {"batch": q[0], "q_len": q[1]}
    seqlen = int(values.get("max_k") or fields["seqlen"])
    return fields | {"varlen": True, "batch": shapes["cu_q"][0] - 1, "q_len": int(values["max_q"]), "seqlen": seqlen}


def _features(shapes: Json, types: Json, values: Json) -> Json:
    return {
        "dtype": _DTYPES.get(types.get("q", ""), "bf16"),
        "kv_quant": _KV_FORMATS.get(types.get("k", "")),
        "causal": str(values.get("causal")).lower() != "false",
        "window": [max(int(values.get(side) or UNBOUNDED), UNBOUNDED) for side in ("left", "right")],
        "softcap": float(values.get("softcap") or 0) > 0,
        "bias": "mask" if shapes.get("mask") else "alibi" if shapes.get("alibi") else "none",
    }
