"""Every use of torch's private interfaces: the short ways to a device, a stream and a tensor, as Inductor takes."""

from collections.abc import Callable

import torch


def current_device_getter() -> Callable[[], int]:
    return torch._C._cuda_getDevice


def raw_stream_getter() -> Callable[[int], int]:
    """Gives the handle of torch's current stream on a device, without making a `Stream` of it."""
    return torch._C._cuda_getCurrentRawStream


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """`torch.empty_strided` without the dispatcher. Call the result only while `device` is the current one."""
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    return direct or (lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device))
