import pytest

from autotune.ops.vllm_moe import installed


@pytest.fixture(autouse=True)
def without_vllm(monkeypatch):
    """Whether or not it is installed."""
    caches = (installed._functions, installed.source_hash, installed._heuristic)
    monkeypatch.setattr(installed, "source_file", lambda: None)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()
