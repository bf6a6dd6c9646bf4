"""Lists of `fmha.exe` commands, TensorRT's attention tests, with their line breaks or without."""

import re
from collections.abc import Iterator

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps import limits
from autotune_sweeps.axes import parse_size
from autotune_sweeps.grid import Grid, Reading, located
from autotune_sweeps.readers.left_out import LeftOut

_PROGRAM = re.compile(r"(?:(?<![^\s#;&|])(?!::)|(?<=::))[^\s#;&|]{0,999}fmha\.exe[^\s;&|]*", re.IGNORECASE)
_COMMENT = r"(?:#|::|(?<![^\s@&])rem(?!\S))"
_HAS_COMMENT = re.compile(_COMMENT, re.IGNORECASE)
_STARTS_A_COMMENT = re.compile(rf"\s*@?{_COMMENT}", re.IGNORECASE)
_ENDS_WITH_A_COMMENT = re.compile(rf"{_COMMENT}\s*+$", re.IGNORECASE)
_JOINED = re.compile(r"[;&|]\s*+$")
_END_OF_ARGUMENTS = re.compile(rf"{_COMMENT}|[;|&`]|\s\d?>", re.IGNORECASE)
_WRAPPED = re.compile(r"\s*(-+[a-z]|\d[\d.]*\s+-|\d[\d.]*\s*$|\d[\d.]*\s+\S*(#|fmha))", re.IGNORECASE)
_SETS_A_SIZE = re.compile(r"\s-(s|min-s|d)\s+\d", re.IGNORECASE)
_GOES_ON = re.compile(r"(\\|(?<=\s)[`^])[ \t]*+$", re.MULTILINE)  # in sh, PowerShell and cmd
_DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-"))
_SIZES = {
    "s": "seqlen",
    "min-s": "min_seqlen",
    "d": "head_dim",
    "dv": "v_head_dim",
    "b": "batch",
    "h": "heads",
    "gqa": "kv_heads",
    "grouped-query-attention": "kv_heads",
}
_SWITCHES: dict[str, Json] = {
    "causal-mask": {"causal": True},
    "fp16": {"dtype": "fp16"},
    "fp16-fp32": {"dtype": "fp16"},
    "bf16": {"dtype": "bf16"},
    "int8": {"dtype": "int8"},
    "il": {"interleaved": True},
    "mqa": {"kv_heads": 1},
    "multi-query-attention": {"kv_heads": 1},
}
# These pick TensorRT's kernel, or the test's values and checks.
_IGNORED = re.compile(r"v1|ignore-b1opt|force-[\w-]+|use-tma|skip-checks|scale-max|1s(-[qkv])?")
_IGNORED_WITH_A_VALUE = re.compile(r"v|(warm-up-)?runs|epsilon|(range|scale)-[qkv]|scale-(bmm[12]|softmax)")
_DEFAULTS = {"dtype": "fp16", "causal": False, "seqlen": 384, "head_dim": 64, "batch": 128, "heads": 16}


class _UnknownFlagError(Exception):
    """It may change the problem, so its command is left out."""


def is_command_list(text: str) -> bool:
    return "fmha.exe" in text.lower()


def read_commands(text: str) -> Reading:
    grids, left_out = [], LeftOut()
    lines = _GOES_ON.sub("", text.translate(_DASHES)).split("\n")
    for number, line in enumerate(lines, start=1):
        if _SETS_A_SIZE.search(line) and not (is_command_list(line) or _WRAPPED.match(line)):  # as in `$FMHA -s 64`
            left_out.add(f"line {number}", "sizes with no fmha.exe before them")
    for where, arguments in _commands(lines):
        if isinstance(arguments, str):
            left_out.add(where, arguments)
            continue
        try:
            with located(where):
                grids.append(Grid.point(_fields(arguments), where))
        except _UnknownFlagError as error:
            left_out.add(where, f"no problem stands for the flag {error}")
        limits.require_problems(len(grids))
    if not grids:
        raise InvalidInputError(f"no fmha.exe command can be tuned: {'; '.join(left_out.notes())}")
    return Reading(grids, left_out.notes())


def _commands(lines: list[str]) -> Iterator[tuple[str, list[str] | str]]:
    """Each command's place, and its arguments or why it is left out.

    Where line breaks were lost, a comment ends at the next command, and only a mark right before one disables it.
    """
    split = {index: parts for index, line in enumerate(lines) if len(parts := _PROGRAM.split(line)) > 1}
    run_on = {index for index, parts in split.items() if not all(map(_JOINED.search, parts[1:-1]))}
    if len(split) > 1 and all(_STARTS_A_COMMENT.match(lines[index]) for index in run_on):
        run_on = set()  # only comments that name several commands
    for index, (before, *tails) in split.items():
        is_comment, programs = False, _PROGRAM.findall(lines[index])
        for number, tail in enumerate(tails, start=1):
            if index in run_on:
                is_comment = bool(_ENDS_WITH_A_COMMENT.search(before) or (is_comment and _JOINED.search(before)))
            else:
                is_comment = is_comment or bool(_HAS_COMMENT.search(before))
            rest = tail + "".join(_continuation(lines, index)) if number == len(tails) else tail
            where = f"line {index + 1}" + (f", command {number}" if len(tails) > 1 else "")
            yield where, "a comment" if is_comment else _arguments(before, programs[number - 1], rest)
            before = tail


def _arguments(before: str, program: str, rest: str) -> list[str] | str:
    """With no flag after it, the name may be another command's argument, as in `make bin/fmha.exe`, or a value."""
    words = _END_OF_ARGUMENTS.split(rest.replace("\\", " "))[0].lower().split()
    starts_a_command = "=" not in program and (not before.strip() or _JOINED.search(before))
    return words if starts_a_command or any(word.startswith("-") for word in words) else "it only names fmha.exe"


def _continuation(lines: list[str], index: int) -> Iterator[str]:
    """The flags and values that a wrapped command left on the lines below."""
    for below in range(index + 1, len(lines)):
        if not _WRAPPED.match(lines[below]):
            return
        own, *next_commands = _PROGRAM.split(lines[below])
        yield f" {own}"
        if next_commands:
            return


def _fields(arguments: list[str]) -> Json:
    fields: Json = dict(_DEFAULTS)
    words = iter(arguments)
    for word in words:
        flag = word.lstrip("-") if word.startswith("-") else ""
        if flag in _SWITCHES:
            fields |= _SWITCHES[flag]
        elif flag in _SIZES:
            fields[_SIZES[flag]] = parse_size(word, next(words, ""))
        elif _IGNORED_WITH_A_VALUE.fullmatch(flag):
            next(words, None)
        elif not flag:
            raise InvalidInputError(f"{word!r} is neither a flag nor a flag's value")
        elif not _IGNORED.fullmatch(flag):
            raise _UnknownFlagError(word)
    fields.setdefault("kv_heads", fields["heads"])
    if fields.get("min_seqlen") == fields["seqlen"]:
        del fields["min_seqlen"]  # so that the lengths stay fixed under --seqlen
    return fields | {"varlen": "min_seqlen" in fields}
