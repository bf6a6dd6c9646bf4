import pytest
import torch
import transformers

from autotune.transformers import layer


@pytest.fixture
def small_buffers(monkeypatch):
    """Makes a few steps enough to fill the buffers."""
    monkeypatch.setattr(layer, "_LEAST_SPARE_TOKENS", 1)
    monkeypatch.setattr(layer, "_TOKEN_ALIGNMENT", 1)
    with torch.no_grad():
        yield


@pytest.fixture
def no_masks(monkeypatch):
    """Fails where a mask is built or read."""
    for name in ("masks.eager_mask", "masks.sdpa_mask", "window_mask.WindowMask.visible", "call._expanded"):
        monkeypatch.setattr(f"autotune.transformers.{name}", lambda *args, **named: pytest.fail("a mask was needed"))


@pytest.fixture
def compiles():
    """The graphs that torch.compile has made."""
    torch._dynamo.reset()
    return []


@pytest.fixture
def compiling(compiles):
    """Options for `generate`."""
    config = transformers.CompileConfig(backend=lambda graph, *args, **named: compiles.append(graph) or graph.forward)
    config._compile_all_devices = True
    return {"compile_config": config}
