"""Whether `out` shares memory with an input, which one program may overwrite before another has read it."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor


class Spans:
    """The bytes from each tensor's first element to its last. Views that interleave count as overlapping."""

    __slots__ = ("_inputs", "_out")

    def __init__(self, given: Mapping[str, Tensor], by_token: Collection[str]) -> None:
        """`given` is in the order of a call's addresses. The first size of those in `by_token` differs by call."""
        spans = {
            name: (place, *_span(tensor, name in by_token))
            for place, (name, tensor) in enumerate(given.items())
            # No output is a view of indices, or of the log-sum-exp, which is allocated for the call.
            if name == "out" or (tensor.numel() and tensor.dtype != torch.int32 and name != "lse")
        }
        self._out = spans.pop("out")
        self._inputs = tuple(spans.values())

    def overlap(self, addresses: Sequence[int], sizes: Sequence[int] | None) -> bool:
        """`sizes` are a step's, and end with its tokens."""
        tokens = sizes[-1] if sizes else 0
        place, fixed, per_token = self._out
        start = addresses[place]
        end = start + fixed + per_token * tokens
        for place, fixed, per_token in self._inputs:
            address = addresses[place]
            if address < end and start < address + fixed + per_token * tokens:
                return True
        return False


def _span(tensor: Tensor, is_by_token: bool) -> tuple[int, int]:
    """Its fixed bytes, and those that each token adds."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    per_token = tensor.stride(0) * tensor.element_size() if is_by_token else 0
    return (last + 1) * tensor.element_size() - (per_token and per_token * tensor.shape[0]), per_token
