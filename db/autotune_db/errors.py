class StoreError(Exception):
    """A database or an export cannot be read or written. The message names it, the cause and the fix."""
