"""Watching a card through NVML for what would spoil its timings, and for the memory that a sweep takes."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import pynvml

INTERVAL_S = 0.25
BUSY_PERCENT = 20
# From nvmlClocksEventReasons. The software power cap is left out: every card meets it under a heavy kernel.
THROTTLE_REASONS = {0x08: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "the power brake"}


class Watch:
    """Start it before the measuring worker opens the card. What NVML cannot tell goes unreported."""

    def __init__(self, uuid: str, nvml: Any = pynvml) -> None:
        self._nvml = nvml
        self._handle = None
        with contextlib.suppress(pynvml.NVMLError):
            nvml.nvmlInit()
            self._handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
        self.peak_bytes = 0
        self.troubles: set[str] = set()
        self._was_busy = ""
        self._first_bytes = self._used_bytes()
        self._first_processes = self._processes()
        self._stop = threading.Event()
        if self._handle is not None:
            threading.Thread(target=self._follow_memory, daemon=True).start()

    def close(self) -> None:
        self._stop.set()

    def look_while_idle(self) -> None:
        """Any load on the card now is someone else's."""
        percent = self._ask(lambda handle: self._nvml.nvmlDeviceGetUtilizationRates(handle).gpu)
        if percent >= BUSY_PERCENT:
            self._was_busy = f"other work kept the GPU {percent}% busy"

    def look_under_load(self) -> str:
        """What may have disturbed the timings just taken."""
        reasons = self._ask(self._nvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        found = {f"the GPU was throttled by {name}" for bit, name in THROTTLE_REASONS.items() if reasons & bit}
        if self._processes() > self._first_processes + 1:
            found.add("another process opened the GPU")
        if self._was_busy:
            found.add(self._was_busy)
        self.troubles |= found
        return "; ".join(sorted(found))

    def _follow_memory(self) -> None:
        while not self._stop.wait(INTERVAL_S):
            self.peak_bytes = max(self.peak_bytes, self._used_bytes() - self._first_bytes)

    def _used_bytes(self) -> int:
        return self._ask(lambda handle: self._nvml.nvmlDeviceGetMemoryInfo(handle).used)

    def _processes(self) -> int:
        # Counted, not named: in a container NVML's process ids are not ours.
        return self._ask(lambda handle: len(self._nvml.nvmlDeviceGetComputeRunningProcesses(handle)))

    def _ask(self, question: Callable[[Any], int]) -> int:
        with contextlib.suppress(pynvml.NVMLError):
            if self._handle is not None:
                return question(self._handle)
        return 0
