"""Reading back what `autotune bench --json` printed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotune_kernels.errors import InvalidInputError


@contextmanager
def saved_report(path: Path) -> Iterator[Any]:
    """The parsed file. A field that the block finds missing or wrong is blamed on the file, by name."""
    try:
        yield json.loads(path.read_bytes())
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InvalidInputError(f"{path} is not what `autotune bench --json` prints: {cause}") from error
