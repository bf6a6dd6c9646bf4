import sys
from pathlib import Path

import pytest

from autotune_db import Store

sys.path.insert(0, str(Path(__file__).parent))  # worker processes import the toys by name


@pytest.fixture
def store(isolated_database):
    return Store(isolated_database, writable=True)
