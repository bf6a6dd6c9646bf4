"""Setting up the processes that tune for one model of card, or for a bare architecture."""

import contextlib
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from autotune.devices import Gpu
from autotune.lookup import triton_version
from autotune.ops.loading import is_recorded
from autotune.tuning.health import Watch
from autotune.tuning.lane import Binaries, Lane
from autotune.tuning.local import CardMeasurer, CompilePool, Estimator, compile_width
from autotune_db import Device
from autotune_kernels.errors import UnsupportedError

_RECORDED_COMPILER = "autotune.capture.sweeping:RecordedCompiler"  # only named, since it imports torch


class Card(Protocol):
    @property
    def peak_bytes(self) -> int: ...

    @property
    def troubles(self) -> set[str]:
        """What may have disturbed its timings."""


@dataclass
class Rig:
    gpu: Gpu
    lanes: list[Lane]
    cards: Sequence[Card] = field(default_factory=list)

    @property
    def compiled(self) -> int:
        return sum(map(len, {lane.binaries for lane in self.lanes}))

    @property
    def compile_width(self) -> int:
        return sum(binaries.width for binaries in {lane.binaries for lane in self.lanes})


@contextlib.contextmanager
def local_rigs(op_reference: str, gpus: Sequence[Gpu], cores: int | None = None) -> Iterator[list[Rig]]:
    """One for each model among `gpus`. Cards of one model share their binaries, and divide the problems."""
    if sys.platform != "linux" or not triton_version():
        raise UnsupportedError("tuning needs Triton, which runs on Linux and is not installed here")
    models: dict[Device, list[Gpu]] = {}
    for gpu in gpus:
        models.setdefault(gpu.device, []).append(gpu)
    width = max(1, compile_width(sum(gpu.is_local for gpu in gpus), cores) // len(models))
    with contextlib.ExitStack() as stack:
        rigs = []
        for same in models.values():
            target = same[0].target
            cards = [
                stack.enter_context(contextlib.closing(CardMeasurer(op_reference, target, gpu.index, Watch(gpu.uuid))))
                for gpu in same
                if gpu.index is not None
            ]
            pool = pkgutil.resolve_name(_RECORDED_COMPILER) if is_recorded(op_reference) else CompilePool
            binaries = Binaries(stack.enter_context(contextlib.closing(pool(op_reference, target, width))))
            lanes = [Lane(binaries, card) for card in cards] or [Lane(binaries, Estimator(op_reference, target))]
            rigs.append(Rig(same[0], lanes, cards))
        yield rigs
