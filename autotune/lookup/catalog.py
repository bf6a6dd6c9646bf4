"""The user's database and the shipped tables, read once for each architecture."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from autotune.devices import Gpu
from autotune.lookup.choice import Choice
from autotune.lookup.inheriting import with_inherited
from autotune.lookup.tiers import Request, Shelf
from autotune.ops import AnyOp
from autotune.tables import shipped_winners
from autotune_db import Snapshot, Store, StoreError
from autotune_db.database import CONNECT_TIMEOUT_S
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.op import Json


class Catalog:
    """Safe to share among threads. What cannot be read costs one warning, and is then left out."""

    def __init__(self) -> None:
        self._shelves: dict[str, tuple[Shelf, Shelf]] = {}
        self._database_failed = False
        self._lock = threading.Lock()

    def choices(self, op: AnyOp, problem: Any, gpu: Gpu, also: Sequence[Shelf] = ()) -> Iterator[Choice]:
        """Every config worth trying, best first. `also` holds winners that are later than what has been read."""
        own, shipped = zip(*map(self._shelves_of, _arches(gpu)), strict=True)
        return choices_among((*also, *own, *shipped), op, problem, gpu)

    def _shelves_of(self, arch: str) -> tuple[Shelf, Shelf]:
        failures = []
        with self._lock:
            if arch not in self._shelves:
                own = shipped = Snapshot({})
                try:
                    if not self._database_failed:
                        own = Store(timeout_s=CONNECT_TIMEOUT_S).snapshot(arch=arch)
                except StoreError as error:
                    self._database_failed = True
                    failures.append(error)
                try:
                    shipped = Snapshot.of(shipped_winners(arch))
                except StoreError as error:
                    failures.append(error)
                self._shelves[arch] = Shelf(own, is_shipped=False), Shelf(shipped, is_shipped=True)
        for failure in failures:
            warnings.warn(f"autotune runs on without these results: {failure}", RuntimeWarning, stacklevel=2)
        return self._shelves[arch]


def choices_in(store: Store, op: AnyOp, problem: Any, gpu: Gpu) -> Iterator[Choice]:
    """As `Catalog.choices`, for one question: reads the problem's kind alone, now, and raises if it cannot."""

    def choices_of(each: AnyOp) -> Iterator[Choice]:
        return Request(each, problem, gpu, shelves_in(store, gpu, op=each.name, kind=op.kind(problem))).choices()

    return with_inherited(op, choices_of, store.ops)


def choices_among(shelves: Sequence[Shelf], op: AnyOp, problem: Any, gpu: Gpu) -> Iterator[Choice]:
    def stored_ops() -> set[str]:
        return {name for shelf in shelves for name in shelf.snapshot.ops}

    return with_inherited(op, lambda each: Request(each, problem, gpu, shelves).choices(), stored_ops)


def shelves_in(store: Store, gpu: Gpu, *, op: str | None = None, kind: Json | None = None) -> list[Shelf]:
    own = [Shelf(store.snapshot(arch=arch, op=op, kind=kind), is_shipped=False) for arch in _arches(gpu)]
    return own + [Shelf(Snapshot.of(shipped_winners(arch)), is_shipped=True) for arch in _arches(gpu)]


def first_choice(choices: Iterator[Choice], op: AnyOp, problem: Any, gpu: Gpu) -> Choice:
    for choice in choices:
        return choice
    raise UnsupportedError(f"op {op.name} has no config for {op.describe(problem)} on {gpu.target.arch}")


def _arches(gpu: Gpu) -> list[str]:
    """Two under TRITON_OVERRIDE_ARCH, and otherwise one."""
    return list(dict.fromkeys((gpu.device.arch, gpu.target.arch)))
