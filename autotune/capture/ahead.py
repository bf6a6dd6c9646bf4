"""Compiling stored winners before their first launch. A program meets its kernels one by one, on one core."""

import contextlib
import json
from collections.abc import Iterator

import torch

from autotune.capture import autotuner, sketches
from autotune.capture.compiling import background
from autotune.capture.op import KernelOp
from autotune.capture.sharing import shared
from autotune.devices import Gpu
from autotune.lookup.toolchain import has_other_source
from autotune_db import Store, Winner, canonical

_seen: set[tuple[str, str]] = set()


def compile_companions(winner: Winner, gpu: Gpu) -> None:
    """For a winner that is not in Triton's cache. Those tuned at about the same time were for the same program."""
    if _identity(winner) not in _seen:
        _seen.add(_identity(winner))
        tuners = list(autotuner.defined)
        shared().read(lambda store: _compile(_companions(store, winner, tuners), gpu))


def _companions(store: Store, winner: Winner, tuners: list[autotuner.Autotuner]) -> Iterator[tuple[KernelOp, Winner]]:
    """Of the kernels that this program has defined, the nearest in time first."""
    stored, found = {name.rpartition(".")[2] for name in store.ops()}, []
    for tuner in tuners:
        with contextlib.suppress(Exception):  # a kernel that is left to Triton
            if tuner.base_fn.__name__ in stored:
                op = KernelOp(tuner)
                names = (each.name for each in (op, *op.aliases(store.ops)))
                found += [(op, each) for name in names for each in store.winners(op=name, device=winner.device)]
    found.sort(key=lambda pair: abs(pair[1].date - winner.date))
    return ((op, each) for op, each in found if each.launch and _identity(each) not in _seen)


def _compile(companions: Iterator[tuple[KernelOp, Winner]], gpu: Gpu) -> None:
    workers = background(gpu.target)
    for _, (op, winner) in zip(range(workers.width), companions, strict=False):
        _seen.add(_identity(winner))
        with (
            contextlib.suppress(Exception),
            torch.cuda.device(gpu.index),
        ):  # its own launch compiles it, or says why not
            if not has_other_source(op, winner):
                call = sketches.rebuild(json.loads(winner.launch), "meta")
                listed = op.listed(call, op.problem_from_json(winner.problem))
                config = listed.get(name := canonical(winner.config)) or op.unlisted(call, listed)[name]
                if job := op.launcher.job(call, config):
                    workers.submit(job)


def _identity(winner: Winner) -> tuple[str, str]:
    return winner.op, canonical(winner.problem)
