from tests.store.conftest import cli

__all__ = ["cli"]
