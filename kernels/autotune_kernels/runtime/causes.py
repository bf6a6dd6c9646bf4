"""The one line of an error that says what went wrong. Imports neither torch nor Triton."""

import re

from autotune_kernels.errors import AutotuneError

_ASSEMBLER_ERROR = re.compile(r"^ptxas\b.*?\b(?:error|fatal) *: *(.+)", re.MULTILINE)


def cause_of(error: BaseException) -> str:
    """Triton wraps an error once for each call that led to it, and each wrapper's text is mostly quoted source."""
    chain = [error]
    while (inner := chain[-1].__cause__) and inner not in chain and not isinstance(chain[-1], AutotuneError):
        chain.append(inner)
    root = chain[-1]
    text = str(getattr(root, "error_message", root) or "").strip()
    found = _ASSEMBLER_ERROR.search(text)
    message = found[1] if found else text.partition("\n")[0]
    if isinstance(root, AutotuneError):
        return message
    cause = f"{type(root).__name__}: {message}" if message else type(root).__name__
    statement = next(filter(None, map(_statement_of, reversed(chain))), "")
    return f"{cause}, at `{statement}`" if statement else cause


def _statement_of(error: BaseException) -> str:
    """The line of a kernel that Triton's `CompilationError` points to."""
    source, number = getattr(error, "src", None), getattr(getattr(error, "node", None), "lineno", 0)
    return "".join(source.split("\n")[number - 1 : number]).strip() if isinstance(source, str) and number else ""
