"""What is known: measurements and winners, in SQLite or PostgreSQL. Knows nothing of attention."""

from autotune_db.contents import Contents
from autotune_db.database import default_location
from autotune_db.errors import StoreError
from autotune_db.records import OK, Device, Measurement, Toolchain, Winner, best_first, canonical
from autotune_db.snapshot import Snapshot
from autotune_db.store import Changes, Holding, Merged, Store

__all__ = [
    "OK",
    "Changes",
    "Contents",
    "Device",
    "Holding",
    "Measurement",
    "Merged",
    "Snapshot",
    "Store",
    "StoreError",
    "Toolchain",
    "Winner",
    "best_first",
    "canonical",
    "default_location",
]
