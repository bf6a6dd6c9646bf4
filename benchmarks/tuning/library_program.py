"""The program that run_vs_triton.py runs with and without `autotune run`. It writes its findings to OUT, as JSON.

python library_program.py train OUT OP             steps until nothing is being tuned; the results go to OUT.pt
python library_program.py each OUT OP...           the same for each op, on shorter sequences, to OP-OUT
python library_program.py host OUT OP...           what the host spends on a launch of each tuned kernel
python library_program.py race OUT OP FILE...      a step on the GPU, under the configs that each `train` ended with
"""

import gc
import json
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from library_ops import training_step

from autotune.capture import summary

PATIENCE_S = 300
BURST = 100


def tuners() -> dict[str, Any]:
    everything = (value for value in gc.get_objects() if issubclass(type(value), triton.runtime.Autotuner))
    return {f"{tuner.base_fn.__module__}.{tuner.base_fn.__name__}": tuner for tuner in everything}


def is_tuning() -> bool:
    return bool(summary.unfinished(summary.events()))


def train(out: Path, op: str, tokens: int = 4096) -> Any:
    step, seconds = training_step(op, tokens), []
    torch.cuda.synchronize()
    began = time.perf_counter()

    def timed() -> list[torch.Tensor]:
        start, results = time.perf_counter(), step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        return results

    first = timed()
    print(f"{op}: the first step took {seconds[0]:.2f} s", flush=True)
    while is_tuning() and time.perf_counter() - began < PATIENCE_S:
        timed()
    tuned_s = time.perf_counter() - began
    torch.save([[tensor.detach().cpu() for tensor in results] for results in (first, timed())], out.with_suffix(".pt"))
    chosen = {name: getattr(tuner, "best_config", None) for name, tuner in tuners().items()}
    return {
        "first_step_s": seconds[0],
        "tuned_s": None if is_tuning() else tuned_s,
        "steps": len(seconds),
        "longest_later_step_s": max(seconds[1:]),
        "configs": {name: vars(config) | {"pre_hook": None} for name, config in chosen.items() if config},
        "events": summary.events(),
    }


def each(out: Path, *ops: str) -> None:
    for op in ops:
        earlier, own = summary.events(), out.with_name(f"{op}-{out.name}")
        found = train(own, op, 1024)
        found["events"] = {kind: [*noted.keys() - earlier[kind].keys()] for kind, noted in found["events"].items()}
        own.write_text(json.dumps(found, indent=1))


def launches_of(op: str) -> Iterator[tuple[str, Any]]:
    """Each tuned kernel's launch in a small step, as the library writes it: with its heuristics and its subclass."""
    step, seen, index = training_step(op, 64), {}, triton.KernelInterface.__getitem__

    def noting(kernel: Any, grid: Any) -> Any:
        def launch(*args: Any, **kwargs: Any) -> Any:
            inner = kernel
            while not isinstance(inner, triton.runtime.Autotuner | triton.JITFunction):
                inner = inner.fn
            if isinstance(inner, triton.runtime.Autotuner):
                seen[inner.base_fn.__name__] = lambda: kernel[grid](*args, **kwargs)
            return index(kernel, grid)(*args, **kwargs)

        return launch

    triton.KernelInterface.__getitem__ = noting
    step()
    triton.KernelInterface.__getitem__ = index
    while is_tuning():
        step()
    yield from seen.items()


def host(out: Path, *ops: str) -> Any:
    """Under `autotune run`. Bursts take turns between our methods and Triton's, on the same winner."""
    from autotune.capture.autotuner import tritons_heuristics

    ours, heuristics = triton.runtime.Autotuner, triton.runtime.Heuristics

    def burst_us(launch: Any, runs: Any) -> float:
        ours.run, heuristics.run = runs
        if fla := sys.modules.get("fla.utils.env"):
            fla.serialize_autotune()  # the lock that it puts around either, unless that is there
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(BURST):
            launch()
        return 1e6 * (time.perf_counter() - start) / BURST

    found = {}
    for name, launch in (pair for op in ops for pair in launches_of(op)):
        sides = (ours.__base__.run, tritons_heuristics), (ours.run, heuristics.run)
        rounds = [[burst_us(launch, runs) for runs in sides] for _ in range(21)]
        found[name] = [statistics.median(column) for column in zip(*rounds, strict=True)]
    return found


def race(out: Path, op: str, *files: str) -> Any:
    from autotune.tuning.timing import are_precise, time_together

    chosen = [json.loads(Path(file).read_text())["configs"] for file in files]
    step, by_name = training_step(op), tuners()

    def under(configs: dict[str, Any]) -> None:
        for name, config in configs.items():
            by_name[name].configs = [triton.Config(**config)]
        step()

    timings = time_together([[lambda configs=configs: under(configs)] for configs in chosen], until=are_precise)
    return [timing.latency_us for timing in timings]


if __name__ == "__main__":
    mode, path, *rest = sys.argv[1:]
    found = {"train": train, "each": each, "host": host, "race": race}[mode](Path(path), *rest)
    Path(path).write_text(json.dumps(found, indent=1))
