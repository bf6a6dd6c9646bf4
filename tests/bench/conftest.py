import pytest
import torch

from autotune.bench.racing import Track
from autotune.bench.runner import Runner
from autotune.dispatch.preparing import gpu_of
from autotune.tuning.timing import HostClock
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.reference import attention_reference


def problem_with(**fields):
    return AttentionProblem.from_fields({"head_dim": 32, "seqlen": 40, "heads": 4, "kv_heads": 2, "batch": 2, **fields})


class FakeClock(HostClock):
    """Only the contenders that `taking` makes let time pass."""

    def __init__(self):
        self.seconds = 0.0
        super().__init__(lambda: self.seconds)

    def taking(self, milliseconds, *, factor=1.0):
        def bind(problem, call):
            out = attention_reference(problem, call)[0] * factor

            def run():
                self.seconds += milliseconds / 1000
                return out

            return Runner(run)

        return bind


@pytest.fixture
def track(device):
    device = torch.device(device, 0) if device == "cuda" else torch.device(device)
    return Track(gpu_of(device), device, FakeClock(), l2_bytes=1024, free_bytes=2**30, rounds=1)
