from tests.bench.conftest import track
from tests.store.conftest import cli, location, store

__all__ = ["cli", "location", "store", "track"]
