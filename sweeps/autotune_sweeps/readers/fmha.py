"""Lists of `fmha.exe` commands, TensorRT's attention tests, with their line breaks or without."""

import re
from collections.abc import Iterator

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps import limits
from autotune_sweeps.axes import parse_size
from autotune_sweeps.grid import Grid, Reading, located

_PROGRAM = re.compile(r"(?<![^\s#])[^\s#]*fmha\.exe\S*", re.IGNORECASE)
_END_OF_ARGUMENTS = re.compile(r"[#;|&`]|\s\d?>")
_DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-"))
_SIZES = {"s": "seqlen", "min-s": "min_seqlen", "d": "head_dim", "b": "batch", "h": "heads", "gqa": "kv_heads"}
_SWITCHES: dict[str, Json] = {
    "causal-mask": {"causal": True},
    "fp16": {"dtype": "fp16"},
    "bf16": {"dtype": "bf16"},
    "int8": {"dtype": "int8"},
    "il": {"interleaved": True},
    "v1": {},
}
_IGNORED_WITH_A_VALUE = ("v", "runs", "epsilon")
_DEFAULTS = {"dtype": "fp16", "causal": False, "seqlen": 384, "head_dim": 64, "batch": 128, "heads": 16}


def is_command_list(text: str) -> bool:
    return "fmha.exe" in text.lower()


def read_commands(text: str) -> Reading:
    grids = []
    for where, arguments in _commands(text.translate(_DASHES)):
        with located(where):
            grids.append(Grid.point(_fields(arguments), where))
        limits.require_problems(len(grids))
    if not grids:
        raise InvalidInputError("every fmha.exe command is a comment: remove the # before those to tune")
    return Reading(grids)


def _commands(text: str) -> Iterator[tuple[str, list[str]]]:
    """Where line breaks were lost, a comment ends at the next command, and only a # right before one disables it."""
    lines = text.split("\n")
    for index, line in enumerate(lines):
        before, *tails = _PROGRAM.split(line)
        if len(tails) == 1 and "#" in before:
            continue
        for number, tail in enumerate(tails, start=1):
            if not before.rstrip().endswith("#"):
                rest = tail + "".join(_continuation(lines, index)) if number == len(tails) else tail
                arguments = _END_OF_ARGUMENTS.split(rest.replace("\\", " "))[0].lower().split()
                yield f"line {index + 1}" + (f", command {number}" if len(tails) > 1 else ""), arguments
            before = tail


def _continuation(lines: list[str], index: int) -> Iterator[str]:
    """The flags and values that a wrapped command left on the lines below."""
    for below in range(index + 1, len(lines)):
        if not re.match(r"\s*(-+[a-z]|\d[\d.]*\s+-|\d[\d.]*\s*$|\d[\d.]*\s+\S*(#|fmha))", lines[below], re.IGNORECASE):
            return
        own, *next_commands = _PROGRAM.split(lines[below])
        yield f" {own}"
        if next_commands:
            return


def _fields(arguments: list[str]) -> Json:
    fields: Json = dict(_DEFAULTS)
    words = iter(arguments)
    for word in words:
        flag = word.lstrip("-") if word.startswith("-") else None
        if flag in _SWITCHES:
            fields |= _SWITCHES[flag]
        elif flag in _SIZES:
            fields[_SIZES[flag]] = parse_size(word, next(words, ""))
        elif flag in _IGNORED_WITH_A_VALUE:
            next(words, None)
        else:
            known = " ".join(f"-{name}" for name in (*_SIZES, *_SWITCHES, *_IGNORED_WITH_A_VALUE))
            raise InvalidInputError(f"unknown fmha.exe flag {word!r}, which may change the problem: use only {known}")
    fields.setdefault("kv_heads", fields["heads"])
    if fields.get("min_seqlen") == fields["seqlen"]:
        del fields["min_seqlen"]  # so that the lengths stay fixed under --seqlen
    return fields | {"varlen": "min_seqlen" in fields}
