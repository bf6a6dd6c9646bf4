"""Axes: the values that a problem's fields take, as flags, sweep files and tables spell them."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, TypeAlias

from autotune_kernels.attention.problem import CHOICES, FIELD_NAMES, FLAGS, MAX_SIZE, UNBOUNDED
from autotune_kernels.attention.step.mix import parse_mix
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_kernels.quant.formats import kv_format_named

Axes: TypeAlias = dict[str, tuple[Json, ...]]
"""Each axis's values. A value is the fields that it sets: `16/8` of `heads` is `{"heads": 16, "kv_heads": 8}`."""

# Where two axes set one field, the later wins.
AXIS_NAMES = ("kv_quant", *FIELD_NAMES)
LENGTHS = ("seqlen", "q_len", "min_seqlen")

_OPTIONAL = ("window", "page_size", "min_seqlen", "mix", "top_k")
_ABSENT = ("none", "null", "off", "false")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "f16": "fp16"}
_KV_FORMATS = dict.fromkeys(("f16", "fp16", "bf16"), "none") | {"fp8": "fp8_e4m3"}
_SIZE = re.compile(r"([0-9]{1,12})(?:\.0{1,2})?\s*([km]?)")
_UNITS = {"": 1, "k": 2**10, "m": 2**20}
_WINDOW = re.compile(r"[\[(]?\s*(-?\w+)\s*[,/:]\s*(-?\w+)\s*[\])]?")
_LIST_ITEM = re.compile(r"(?:[\[(][^\[\]()]*+[\])]|[^,])++")  # a comma within brackets divides nothing
_BETWEEN_TERMS = re.compile(r"(?<=[0-9k])\s++(?=[0-9]++k?\s*+[*:])")  # what a URL makes of a plus
_KIBI = re.compile(r"(?<![0-9])[0-9]{1,6}k(?![0-9])")
_THOUSANDS = re.compile(r"(?<![0-9])(?=([0-9]{1,3}),([0-9]{3})(?![0-9]))")


def parse_axes(given: Mapping[str, Any]) -> Axes:
    """Each value is one value, a list, or text with commas. None is "not given"."""
    named: dict[str, Any] = {}
    for spelling, values in given.items():
        if values is not None:
            if (name := axis_named(spelling)) in named:
                raise InvalidInputError(f"{name} is given twice, the second time as {spelling!r}: remove one")
            named[name] = values
    return {name: _parse_axis(name, named[name]) for name in AXIS_NAMES if name in named}


def axis_named(spelling: str) -> str:
    name = re.sub(r"[\s-]+", "_", spelling.strip().lower())
    if name not in AXIS_NAMES:
        close = get_close_matches(name, AXIS_NAMES, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the fields are {', '.join(AXIS_NAMES)}"
        raise InvalidInputError(f"unknown field {spelling!r}: {hint}")
    return name


def parse_value(name: str, value: Any) -> Json:
    """The fields that one value of an axis sets."""
    text = str(value).strip().lower()
    if name in _OPTIONAL and (text in _ABSENT or value == []):
        return {name: None}
    if name == "window":
        return {name: _parse_window(text)}
    if name == "mix":
        return {name: _parse_mix(text)}
    if name in FLAGS:
        return {name: parse_flag(name, value)}
    if name in CHOICES:
        choice = _DTYPES.get(text.removeprefix("torch."), text)
        if choice not in CHOICES[name]:
            raise InvalidInputError(f"unknown {name} {value!r}: use one of {', '.join(CHOICES[name])}")
        return {name: choice}
    if name == "kv_quant":
        k_quant, _, v_quant = text.partition("/")
        return parse_value("k_quant", k_quant) | parse_value("v_quant", v_quant or k_quant)
    if name in ("k_quant", "v_quant"):
        return {name: kv_format_named(_KV_FORMATS.get(text, text)).name}
    if name == "heads" and "/" in text:
        heads, _, kv_heads = text.partition("/")
        return {"heads": parse_size("heads", heads), "kv_heads": parse_size("kv_heads", kv_heads)}
    return {name: parse_size(name, value)}


def spell_kv_quant(k_quant: str, v_quant: str) -> str:
    """As `--kv-quant` takes the pair."""
    return k_quant if k_quant == v_quant else f"{k_quant}/{v_quant}"


def parse_size(name: str, value: Any, least: int = 1) -> int:
    match = _SIZE.fullmatch(str(value).strip().lower())
    if not match or not least <= (size := int(match[1]) * _UNITS[match[2]]) <= MAX_SIZE:
        raise InvalidInputError(
            f"{name} must be a whole number from {least} to {MAX_SIZE}, such as 512 or 4k, not {value!r}"
        )
    return size


def parse_flag(name: str, value: Any) -> bool:
    if (text := str(value).strip().lower()) not in _BOOLEANS:
        raise InvalidInputError(f"{name} must be true or false, not {value!r}")
    return _BOOLEANS[text]


def parse_calls(value: Any) -> float:
    with suppress(ValueError):
        if 0 < (calls := float(str(value))) < math.inf:
            return calls
    raise InvalidInputError(f"calls must be a positive number, not {value!r}")


def _parse_axis(name: str, values: Any) -> tuple[Json, ...]:
    if name == "window" and (values == [] or _WINDOW.fullmatch(str(values))):
        values = [values]  # a bare pair is one window, not two
    elif isinstance(values, str):
        if name in LENGTHS:
            refuse_thousands(name, values)
        values = [value for value in _LIST_ITEM.findall(values) if value.strip()]
    elif not isinstance(values, list | tuple):
        values = [values]
    if not values:
        raise InvalidInputError(f"{name} has no values: give at least one")
    parsed = (parse_value(name, value) for value in values)
    return tuple({tuple(fields.items()): fields for fields in parsed}.values())


def refuse_thousands(name: str, text: str) -> None:
    """32,768 and 100,000 are hardly lists, though 256,512 is one."""
    for thousands, rest in _THOUSANDS.findall(text):
        if rest.startswith("0") or int(thousands + rest).bit_count() == 1:
            raise InvalidInputError(
                f"{name} {thousands},{rest} is ambiguous, since a comma divides a list: "
                f"write {thousands}{rest} for one length, or put the larger first for two"
            )


def _parse_mix(text: str) -> str:
    terms = "".join(_BETWEEN_TERMS.sub("+", text).split())
    mix = _KIBI.sub(lambda size: str(parse_size("a size in a mix", size[0], least=0)), terms)
    parse_mix(mix)
    return mix


def _parse_window(text: str) -> tuple[int, int]:
    match = _WINDOW.fullmatch(text)
    if not match:
        raise InvalidInputError(
            f"window must be LEFT/RIGHT or none, not {text!r}: a model's sliding window of 1024 is 1023/0"
        )
    left, right = (UNBOUNDED if side == "-1" else parse_size("window", side, least=0) for side in match.groups())
    return left, right
