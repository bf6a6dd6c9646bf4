"""A call whose signature has been seen: all that is left is to allocate its results, and launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autotune import recording
from autotune.api.overlap import Spans
from autotune.dispatch import Prepared, call_counts
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.runtime import torch_internals

Results = dict[str, Tensor]


class WarmCall:
    """It holds no tensor."""

    __slots__ = ("_allocate", "_current_device", "_device", "_launch", "_problem", "_results", "_source", "spans")

    def __init__(
        self,
        prepared: Prepared,
        problem: AttentionProblem | None,
        results: Results,
        spans: Spans | None,
        device: torch.device,
    ) -> None:
        self.spans = spans
        """None unless the caller gives `out`."""
        self._launch, self._source, self._problem = prepared.run, prepared.source, problem
        self._current_device, self._device = torch_internals.current_device_getter(), device.index or 0
        self._allocate = torch_internals.allocator(device)
        self._results = [(name, tuple(like.shape), like.stride(), like.dtype) for name, like in results.items()]

    def run(self, addresses: list[int], sizes: Sequence[int] | None) -> Results:
        """`sizes` are a step's: those of its plan, and then its tokens."""
        if self._current_device() != self._device:
            with torch.cuda.device(self._device):
                return self.run(addresses, sizes)
        results = {}
        for name, shape, strides, dtype in self._results:
            if sizes and name == "lse":
                shape, strides = (shape[0], sizes[-1]), (sizes[-1], 1)
            elif sizes:
                shape = (sizes[-1], shape[1], shape[2])
            results[name] = result = self._allocate(shape, strides, dtype)
            addresses.append(result.data_ptr())
        self._launch(addresses, sizes)
        count_call(self._source, self._problem)
        return results


def count_call(source: str, problem: AttentionProblem | None) -> None:
    if problem is not None:
        call_counts[source] += 1
        if recording.active:
            recording.note(ATTENTION, problem)
