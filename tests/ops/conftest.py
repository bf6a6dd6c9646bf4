from tests.bench.conftest import track
from tests.store.conftest import cli

__all__ = ["cli", "track"]
