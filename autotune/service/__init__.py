"""The HTTP service and its client. Only `app` and `models` need the `serve` extra."""

import os

from autotune_kernels.errors import InvalidInputError

RESULTS_PATH = "/v1/results"
RESULTS_MEDIA_TYPE = "application/x-ndjson"


def token_from_environment() -> str | None:
    """Never a flag, which every user of the machine could read in the process list."""
    token = os.environ.get("AUTOTUNE_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidInputError("AUTOTUNE_TOKEN must be printable ASCII, since it travels in an HTTP header")
    return token or None
