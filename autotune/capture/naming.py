"""Naming kernels by what they are stored under."""

import fnmatch
from collections.abc import Iterable

from autotune.ops import BUILT_IN


def is_pattern(reference: str) -> bool:
    """Whether `--op` names kernels by what they are stored under, and not a built-in op or something to import."""
    return reference not in BUILT_IN and ":" not in reference


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """A whole name, or else some of its dotted parts, such as a package or the function. `*` stands for anything."""
    names = sorted(set(names) - BUILT_IN.keys())
    if pattern in names:
        return [pattern]
    return [name for name in names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")]
