import dataclasses

import pytest
import torch

from autotune.dispatch.preparing import gpu_of
from autotune_kernels.attention import inputs, space
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule import tiling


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
def stream_k_by_default(monkeypatch):
    monkeypatch.setattr(tiling, "FEWEST_KEYS_FOR_STREAM_K", 1)
    space.default_configs.cache_clear()
    yield
    space.default_configs.cache_clear()


@pytest.fixture
def small_card(device):
    """So that there are few splits to share out."""
    return dataclasses.replace(gpu_of(torch.device(device, 0)).target, multiprocessors=4)


@pytest.fixture
def with_lengths(monkeypatch, device):
    def make(lengths, **fields):
        sizes = {"phase": "decode", "batch": len(lengths), "seqlen": max(lengths), "min_seqlen": 1}
        problem = AttentionProblem.from_fields(sizes | {"heads": 2, "kv_heads": 1, "head_dim": 64} | fields)
        monkeypatch.setattr(inputs, "key_counts", lambda problem: lengths)
        return problem, ATTENTION.make_inputs(problem, device, 0)

    return make
