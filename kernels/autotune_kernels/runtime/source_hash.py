"""A hash of source text that comments, docstrings, blank lines and the Python version do not change."""

import ast
import hashlib
import io
import tokenize
from collections.abc import Iterable


def hash_sources(sources: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(map(_code_of, sources)).encode()).hexdigest()[:16]


def _code_of(source: str) -> str:
    # Tokens and trees differ between Python versions, so they only say what to cut from the text.
    lines = source.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column]
    for node in ast.walk(ast.parse(source)):
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring and isinstance(node, ast.stmt) and not lines[node.lineno - 1][: node.col_offset].strip():
            last = node.end_lineno or node.lineno
            lines[node.lineno - 1 : last] = [""] * (last - node.lineno + 1)
    return "\n".join(line.rstrip() for line in lines if line.strip())
