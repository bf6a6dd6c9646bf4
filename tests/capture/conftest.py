import sys
import time
from pathlib import Path

import pytest

from autotune_db import Store
from tests.dispatch.conftest import fake_driver as fake_driver

sys.path.insert(0, str(Path(__file__).parent))  # programs and workers import the kernels by name


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """As after `autotune.install()`, for the kernels that this test wraps, and without a trace in later tests."""
    import triton

    from autotune.capture import autotuner, installing, sharing

    monkeypatch.setattr(triton.runtime.autotuner, "Autotuner", autotuner.Autotuner)
    monkeypatch.setattr(installing, "may_tune", True)
    monkeypatch.setattr(sharing, "_by_process", {})
    monkeypatch.setenv("AUTOTUNE_EVENTS", str(tmp_path / "events"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield
    sharing.shared().read(bool).result()


@pytest.fixture
def stored(installed):
    """The database, once all that has been found is in it."""
    from autotune.capture.sharing import shared

    def read():
        shared().read(bool).result()
        return Store()

    return read


@pytest.fixture
def until_tuned(installed):
    """Repeats a step for as long as a search is under way. Returns how often."""
    from autotune.capture import summary

    def repeat(step):
        steps, deadline = 0, time.monotonic() + 120
        while not steps or summary.unfinished(summary.events()):
            assert time.monotonic() < deadline, summary.events()
            step()
            steps += 1
            time.sleep(0.005)
        return steps

    return repeat
