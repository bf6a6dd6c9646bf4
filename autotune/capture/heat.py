"""Checking and timing configs inside a running program, on copies of one call's tensors."""

import contextlib
import functools
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from autotune.capture.calls import Call
from autotune.capture.comparing import COMPARING_BYTES, Reference, Sandbox, bytes_of
from autotune.capture.op import KernelOp
from autotune.devices import Gpu
from autotune.tuning.timing import Timing, show_the_fastest
from autotune_kernels.op import Check

ROUNDS_AT_ONCE = 5
DRAIN_S = 1.0
_LEAST_FLUSH_BYTES = 2**26


class Heat:
    """It uses the current stream, and waits for no other: one of those may be waiting for another rank."""

    def __init__(self, op: KernelOp, call: Call, gpu: Gpu, anchor: Any, keeps_floats: bool) -> None:
        """Results are compared with those of the config `anchor`. Raises torch.OutOfMemoryError."""
        self._op, self._target = op, gpu.target
        flush_bytes = _room_for(call, gpu.index) if gpu.index is not None else 0
        self._flush = torch.empty(flush_bytes // 4, dtype=torch.int32, device=gpu.index) if flush_bytes else None
        self._sandbox = Sandbox(call, keeps_floats)
        self._given = self._sandbox.call.named(op.launcher.names)
        with contextlib.ExitStack() as after:  # a `post_hook` may undo what is to be compared

            def launch() -> None:
                after.enter_context(self._hooked(anchor))
                self._launch(anchor)

            self._reference = Reference(self._sandbox, launch, op.tuner)

    def check(self, config: Any) -> Check:
        self._sandbox.restore()
        with self._hooked(config):
            self._launch(config)
            return self._reference.check()

    def time(self, configs: Sequence[Any], until: float = 0.0) -> list[Timing]:
        """Single launches with a cold L2 cache, in shuffled order. More follow while it is unclear which is fastest."""
        samples: list[list[Any]] = [[] for _ in configs]
        shuffler = random.Random(0)
        while True:
            for _ in range(ROUNDS_AT_ONCE):
                for index in shuffler.sample(range(len(configs)), len(configs)):
                    samples[index].append(self._sample(configs[index]))
            timings = [Timing.of([max(read(), 0.01) for read in own]) for own in samples]
            if time.monotonic() >= until or (len(samples[0]) > ROUNDS_AT_ONCE and show_the_fastest(timings)):
                return timings

    def _sample(self, config: Any) -> Any:
        """Returns a function that gives the microseconds."""
        self._sandbox.restore()
        with self._hooked(config):
            if self._flush is None:
                began = time.perf_counter()
                self._launch(config)
                return functools.partial(float, 1e6 * (time.perf_counter() - began))
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            for _ in range(2):  # which also keeps the GPU busy until the host has queued the launch
                self._flush.zero_()
            start.record()
            self._launch(config)
            end.record()
        return functools.partial(_microseconds, start, end)

    def _launch(self, config: Any) -> None:
        self._op.launcher.launch(self._sandbox.call, config, self._target)

    @contextlib.contextmanager
    def _hooked(self, config: Any) -> Iterator[None]:
        """The author's own hooks. Restoring the copies does the work of `reset_to_zero` and `restore_value`."""
        tuner, arguments, failure = self._op.tuner, self._given | config.all_kwargs(), None
        if tuner.user_defined_pre_hook:
            tuner.pre_hook(arguments)
        try:
            yield
        except Exception as error:
            failure = error
            raise
        finally:
            if tuner.user_defined_post_hook:
                tuner.post_hook(arguments, exception=failure)
            del failure  # or its traceback would keep the copies until the garbage is collected


def _microseconds(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    end.synchronize()
    return float(1000 * start.elapsed_time(end))


def stream_drains() -> bool:
    """Whether the current stream's work ends soon. If it does not, it may be waiting for this thread to go on."""
    (event := torch.cuda.Event()).record()
    deadline = time.monotonic() + DRAIN_S
    while not event.query():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0005)
    return True


def _room_for(call: Call, index: int) -> int:
    """The bytes that flush the L2 cache. A heat takes no more than half of the memory that is to be had."""
    flush_bytes = max(2 * torch.cuda.get_device_properties(index).L2_cache_size, _LEAST_FLUSH_BYTES)
    needed = 2 * bytes_of(call) + flush_bytes + COMPARING_BYTES
    cached = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    if 2 * needed > torch.cuda.mem_get_info(index)[0] + cached:
        raise torch.OutOfMemoryError(f"it needs {2 * needed / 2**30:.1f} GiB free")
    return int(flush_bytes)
