"""What the layers of one QuantizedCache have in common: its settings, and its lengths on the device."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from autotune_kernels.errors import UnsupportedError


class DeviceLength:
    """A length that keeps its address, so that a CUDA graph reads the latest value."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        with torch.inference_mode(False):  # or only code in that mode could change it
            self.tensor = torch.zeros(shape, dtype=dtype, device=device)
        self.value = 0

    def set(self, value: int) -> Tensor:
        if value != self.value:
            if self.tensor.is_cuda and torch.cuda.is_current_stream_capturing():
                raise UnsupportedError("only generate can put a QuantizedCache in a CUDA graph: give it max_cache_len")
            self.tensor.fill_(value)
            self.value = value
        return self.tensor


@dataclass
class Shared:
    model_type: str
    formats: tuple[str, str]
    rotates: bool
    max_cache_len: int | None
    prompt_length: int = 0
    """Of the prompt that `generate` is reading in chunks."""
    reads_host_lengths: bool = False
    """Set when a step goes by a length that the host holds, which a CUDA graph would freeze."""
    starts: dict[object, DeviceLength] = field(default_factory=dict)
    """Layers of one window hold equally many tokens, so a step sets one length for each window."""
