import pytest
import torch

from autotune_kernels.attention import tiling


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_memory_is_nan(monkeypatch):
    """So that an output or a scratch that a kernel forgets to write cannot pass on what was there."""
    empty = torch.empty

    def poisoned(*arguments, **keywords):
        tensor = empty(*arguments, **keywords)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch, "empty", poisoned)


@pytest.fixture
def short_caches_are_balanced(monkeypatch):
    monkeypatch.setattr(tiling, "FEWEST_KEYS_TO_BALANCE", 1)
