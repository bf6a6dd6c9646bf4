"""Where in a user's file an error arose."""

import traceback
from pathlib import Path

_OURS = Path(__file__).parents[1]


def place_of(error: BaseException) -> str:
    """Such as `ops.py, line 7: `, or nothing. It is the deepest line of the first file that we called into."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}: "
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_theirs(frame.filename)]
    lines = [frame.lineno for frame in frames if frame.filename == frames[0].filename]
    return f"{frames[0].filename}, line {lines[-1]}: " if frames else ""


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error.msg if isinstance(error, SyntaxError) else error}"


def _is_theirs(filename: str) -> bool:
    path = Path(filename)
    return not (filename.startswith("<") or path.parent.name == "importlib" or path.is_relative_to(_OURS))
