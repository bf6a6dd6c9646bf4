"""A process in which CPU tensors pass for a GPU's. Triton's real compiler and C launcher run, on a fake CUDA driver."""

import contextlib
import ctypes
import os
import re
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

_Observer = ctypes.CFUNCTYPE(
    None,
    ctypes.POINTER(ctypes.c_uint),
    ctypes.c_uint,
    ctypes.c_size_t,
    ctypes.c_size_t,
    ctypes.POINTER(ctypes.c_void_p),
)


class Launched(NamedTuple):
    """What reached the driver."""

    name: str
    function: int
    grid_and_block: tuple[int, ...]
    shared_memory: int
    device: int
    stream: int
    parameters: tuple[int, ...]


class _ThreadState(threading.local):
    stream = 0
    device = 0


class FakeGpu:
    """TRITON_LIBCUDA_PATH names the folder that fake_cuda.c was built into."""

    def __init__(self):
        sys.setdlopenflags(os.RTLD_LAZY)  # the fake lacks the functions that are never called
        self._driver = ctypes.CDLL(os.path.join(os.environ["TRITON_LIBCUDA_PATH"], "libcuda.so.1"))
        self._kernels = {}
        self.refuse_a_launch = self._driver.refuse_a_launch
        self.thread = _ThreadState()
        self.compiles = []

        torch._C._cuda_getDevice = lambda: self.thread.device
        torch._C._cuda_getCurrentRawStream = lambda device: self.thread.stream
        driver = CudaDriver()
        driver.get_current_device = torch._C._cuda_getDevice
        driver.get_device_capability = lambda device: (8, 6)
        driver.get_current_stream = torch._C._cuda_getCurrentRawStream
        triton.runtime.driver.set_active(driver)
        triton.knobs.runtime.kernel_load_end_hook.add(self._note_load)
        triton.knobs.compilation.listener = self._note_compile
        torch.cuda.is_available = lambda: False
        torch.cuda.device = self._on_device

        from autotune import devices
        from autotune.dispatch import preparing

        self.card = devices.local_gpu(0)
        preparing.gpu_of = lambda device: self.card

    @property
    def loads(self):
        return len(self._kernels)

    @contextlib.contextmanager
    def _on_device(self, device):
        previous, self.thread.device = self.thread.device, device if isinstance(device, int) else self.card.index
        try:
            yield
        finally:
            self.thread.device = previous

    def _note_compile(self, *, src, cache_hit, **others):
        if not cache_hit:
            self.compiles.append(src.name)

    def _note_load(self, module, function, name, files, digest):
        (ptx,) = (Path(path) for path in files.values() if path.endswith(".ptx"))
        entry = re.search(r"\.entry \w+\((.*?)\)", ptx.read_text(), re.DOTALL)[1]
        self._kernels[function] = name, [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]

    @contextlib.contextmanager
    def watching(self, during_launch=lambda: None):
        launched = []

        @_Observer
        def observe(sizes, shared_memory, stream, function, parameters):
            name, widths = self._kernels[function]
            values = (
                int.from_bytes(ctypes.string_at(parameters[i], width), "little") for i, width in enumerate(widths)
            )
            place = (self.thread.device, stream)
            launched.append(Launched(name, function, tuple(sizes[:6]), shared_memory, *place, tuple(values)))
            during_launch()

        self._driver.observe_launches(observe)
        try:
            yield launched
        finally:
            self._driver.observe_launches(None)
