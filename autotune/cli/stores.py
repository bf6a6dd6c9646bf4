"""Opening the database for a command that reads it, where a mistyped name must not pass for an empty one."""

from autotune.cli.output import print_note
from autotune_db import Store
from autotune_kernels.errors import InvalidInputError


def existing_store(db: str | None) -> Store:
    store = Store(db)
    if not store.exists:
        raise InvalidInputError(f"nothing is stored at {store.name}: run `autotune sweep` first, or name another --db")
    return store


def store_or_note(db: str | None) -> Store:
    """For a command that has an answer without one."""
    store = Store(db)
    if db and not store.exists:
        print_note(f"nothing is stored at {store.name}: check --db")
    return store
