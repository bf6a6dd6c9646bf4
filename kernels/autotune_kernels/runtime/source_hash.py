"""Hashes of source text that comments, docstrings, blank lines and the Python version do not change."""

import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

# Every process hashes the package before its first lookup, which `tokenize` and `ast` would hold up for half a second.
_COMMENT_OR_STRING = re.compile(
    "|".join(
        (
            r"#[^\n]*",
            *(rf"{q}{q}{q}[^{q}\\]*(?:(?:\\.|{q}(?!{q}{q}))[^{q}\\]*)*{q}{q}{q}" for q in "\"'"),
            *(rf"{q}[^{q}\\\n]*(?:\\.[^{q}\\\n]*)*{q}" for q in "\"'"),
        )
    ),
    re.DOTALL,
)
_STATEMENT_START = re.compile(r"(?<!\\)\n[ \t]*[rR]?\Z")
_LINE_END = re.compile(r"[ \t]*(?:#|\n)")


def hash_sources(sources: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(map(_code_of, sources)).encode()).hexdigest()[:16]


@functools.cache
def hash_package() -> str:
    """Of every module of `autotune_kernels`: what a launch runs may be decided in any of them."""
    root = Path(__file__).parents[1]
    # Editors leave files such as `.#plan.py`, which nothing imports.
    names = sorted(path.relative_to(root).as_posix() for path in root.rglob("*.py") if path.stem.isidentifier())
    return hash_sources(f"{name}\n{(root / name).read_text(encoding='utf-8')}" for name in names)


def _code_of(source: str) -> str:
    source = f"\n{source}\n"
    parts, end, depth = [], 0, 0
    for match in _COMMENT_OR_STRING.finditer(source):
        before, end = source[end : match.start()], match.end()
        depth += sum(map(before.count, "([{")) - sum(map(before.count, ")]}"))
        if match[0].startswith("#"):
            parts.append(before)
        elif not depth and _LINE_END.match(source, end) and _STATEMENT_START.search(before):  # a docstring
            parts.append(before.rstrip("rR"))
        else:
            parts += before, match[0]
    lines = "".join([*parts, source[end:]]).split("\n")
    return "\n".join(filter(None, map(str.rstrip, lines)))
