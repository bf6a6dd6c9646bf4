"""What is known: measurements and winners, in SQLite or PostgreSQL. Knows nothing of attention."""

from autotune_db.database import default_location
from autotune_db.errors import StoreError
from autotune_db.records import OK, Device, Measurement, Toolchain, Winner, canonical
from autotune_db.snapshot import Snapshot
from autotune_db.store import Changes, Holding, Merged, Store

__all__ = [
    "OK",
    "Changes",
    "Device",
    "Holding",
    "Measurement",
    "Merged",
    "Snapshot",
    "Store",
    "StoreError",
    "Toolchain",
    "Winner",
    "canonical",
    "default_location",
]
