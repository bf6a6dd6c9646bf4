"""Parsing Python while other threads compile kernels."""

import ast
import functools
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec

P = ParamSpec("P")

_lock = threading.RLock()


def in_turns(parser: Callable[P, ast.Module]) -> Callable[P, ast.Module]:
    """Before Python 3.11.8, two threads in `ast.parse` share a counter, and one may raise SystemError (gh-106905)."""
    if sys.version_info >= (3, 11, 8):
        return parser

    @functools.wraps(parser)
    def locked(*arguments: P.args, **keywords: P.kwargs) -> ast.Module:
        with _lock:
            return parser(*arguments, **keywords)

    return locked


@in_turns
def parse(source: str) -> ast.Module:
    return ast.parse(source)
