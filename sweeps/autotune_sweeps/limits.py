"""How large and how deep an input may be. docs/workloads.md states each limit."""

import json
from array import array
from itertools import accumulate

from autotune_kernels.errors import InvalidInputError

MAX_FILE_MIB = 256
MAX_EVENT_MIB = 8
MAX_NESTING = 100
MAX_DIGITS = 100
MAX_LAYERS = 1024
MAX_MODULES = 50_000
MAX_PROBLEMS = 100_000
MAX_SWEEP_VALUES = 1_000_000
MAX_SWEEP_STRING = 10_000
MAX_ANNOTATIONS = 100

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def require_within(amount: float, limit: int, what: str) -> None:
    """`what` is the limit's unit, and what it bounds."""
    if amount > limit:
        raise InvalidInputError(f"past the limit of {limit:,} {what}")


def require_nesting(levels: int) -> None:
    require_within(levels, MAX_NESTING, "levels of nesting")


def require_digits(digits: int) -> None:
    require_within(digits, MAX_DIGITS, "digits in a number")


def require_layers(layers: float) -> None:
    require_within(layers, MAX_LAYERS, "layers in a model")


def require_problems(problems: int) -> None:
    require_within(problems, MAX_PROBLEMS, "problems in a workload")


def whole_number(digits: str) -> int:
    require_digits(len(digits))
    return int(digits)


JSON_DECODER = json.JSONDecoder(parse_int=whole_number)


class Nesting:
    """Follows JSON's brackets ahead of a parser, which would recurse into them or keep a path to each."""

    def __init__(self) -> None:
        self._depth = 0
        self._unfinished = b""
        """The quote of a string, and the backslash of an escape, that the last chunk left open."""

    def check(self, chunk: bytes) -> None:
        plain = (self._unfinished + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        # Dropping two adjacent quotes moves no bracket into a string or out of one.
        parts = plain.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        self._unfinished = b'"' * (len(parts) % 2 == 0) + b"\\" * plain.endswith(b"\\")
        steps = array("b", b"".join(parts[::2]).translate(_DEPTH_STEPS))
        require_nesting(max(accumulate(steps, initial=self._depth)))
        self._depth += sum(steps)
