"""Reading back what `autotune bench --json` printed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import limits
from autotune_sweeps.files import TextFile, open_binary


@contextmanager
def saved_report(path: Path) -> Iterator[Any]:
    """The parsed file. A field that the block finds missing or wrong is blamed on the file, by name."""
    try:
        with open_binary(path) as stream:
            text = TextFile(stream).whole()
        limits.Nesting().check(text.encode())
        yield limits.JSON_DECODER.decode(text)
    except (InvalidInputError, ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InvalidInputError(f"{path} is not what `autotune bench --json` prints: {cause}") from error
