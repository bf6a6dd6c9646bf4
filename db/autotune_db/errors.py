class StoreError(Exception):
    """A database or an export cannot be read or written. The message names it, the cause and the fix."""


class SpoolError(StoreError):
    """The fault lies with the temporary folder, and not with what was being read."""

    def __init__(self, cause: object) -> None:
        super().__init__(
            f"a temporary file cannot be written ({cause}): free some space, or name another folder with TMPDIR"
        )
