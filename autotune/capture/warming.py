"""`autotune.warmup` for recorded launches."""

import contextlib

from autotune.capture import sketches
from autotune.capture.choosing import choices
from autotune.capture.compiling import background
from autotune.capture.launcher import UnfitError
from autotune.capture.recorded import RecordedOp, recorded_ops
from autotune.devices import Gpu
from autotune.dispatch import warn_once
from autotune.dispatch.preparing import on_gpu


def warm_up(path: str, gpu: Gpu) -> None:
    """Compiles on all cores what each launch would be served, and loads it."""
    launches = []
    with on_gpu(gpu):
        for op in recorded_ops(path):
            if not isinstance(op, RecordedOp):
                warn_once(f"autotune.warmup leaves a kernel out: {op}")
                continue
            for problem, entry in ((problem, entry) for problem, own in op.launches.items() for entry in own):
                call = sketches.rebuild(entry.launch, "meta")
                configs = [config for _, config in choices(op, call, problem, gpu, op.listed(call, problem))]
                job = op.launcher.job(call, configs[0])
                launches.append((op.launcher, call, configs, job and background(gpu.target).submit(job)))
        for launcher, call, configs, compiling in launches:
            if compiling:
                compiling.result()
            for config in configs:
                with contextlib.suppress(UnfitError):
                    launcher.load(call, config, gpu.target)
                    break
