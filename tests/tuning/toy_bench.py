"""The real measuring code, on CPU tensors and the toy's clock."""

import os

import torch
import toy_op

from autotune.tuning.measuring import GIB, Bench
from autotune.tuning.timing import HostClock


class CpuBench(Bench):
    def __init__(self, op_reference, target, index=0):
        super().__init__(op_reference, target, "cpu", HostClock(lambda: toy_op.Card.now), l2_bytes=2**16)

    def free_bytes(self):
        return 10 * GIB

    def peak_bytes(self):
        return GIB


def in_worker(*arguments):
    os.environ["TRITON_INTERPRET"] = "1"  # so that launching asks for no CUDA device
    torch.set_num_threads(1)
    return CpuBench(*arguments)
