"""What the `nearest` config loses, at sizes between tuned ones, to tuning those sizes.

    autotune sweep gemma3-12b
    python benchmarks/tuning/tuner_nearest.py [WORKLOAD] [--db FILE]

The sizes are tuned with the default budget, in a copy of the database. Each one's winner and the config that it was
served before are then timed together.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
from collections.abc import Hashable, Sequence
from pathlib import Path

from autotune.cli.output import print_line, print_table
from autotune.cli.sweep_display import print_troubles, show_progress
from autotune.devices import select_gpu
from autotune.lookup import choices_in
from autotune.ops import AnyOp, load_op
from autotune.tuning.backend import Candidate
from autotune.tuning.rig import Rig, local_rigs
from autotune.tuning.sweep import Sweep
from autotune_db import Store
from autotune_kernels.op import Config
from autotune_sweeps import load_workload


async def race(op: AnyOp, rig: Rig, problem: Hashable, configs: Sequence[Config]) -> list[float]:
    lane, candidates = rig.lanes[0], []
    for config in configs:
        compiled = await lane.binaries.request(op.compile_key(problem, config), problem, config)
        if compiled.resources is None:
            raise SystemExit(compiled.message)
        candidates.append(Candidate(config, compiled.resources))
    async with lane.turn() as measurer:
        outcomes = await measurer.race(problem, candidates)
    if failed := [outcome.message for outcome in outcomes if outcome.timing is None]:
        raise SystemExit(failed[0])
    return [outcome.timing.latency_us for outcome in outcomes if outcome.timing]


async def measure(op: AnyOp, rig: Rig, tuned: Store, copy: Store, problems: Sequence[Hashable]) -> None:
    nearest = {problem: next(choices_in(tuned, op, problem, rig.gpu)) for problem in problems}
    for problem, choice in nearest.items():
        if choice.source != "nearest":
            raise SystemExit(f"{op.describe(problem)} is served as {choice.source}: sweep its neighbours, but not it")
    copy.add([*tuned.measurements(device=rig.gpu.device), *tuned.winners(device=rig.gpu.device)])
    sweep = Sweep(op, rig.gpu, copy, rig.lanes, dict.fromkeys(problems, 1.0))
    await show_progress([sweep])
    print_troubles(sweep, rig)

    rows, ratios = [], []
    for problem, result in sweep.results.items():
        if result.winner is None:
            raise SystemExit(f"{op.describe(problem)} was not tuned: {result.reason}")
        nearest_us, tuned_us = await race(op, rig, problem, [nearest[problem].config, result.winner.config])
        ratios.append(nearest_us / tuned_us)
        rows.append([op.describe(problem), f"{nearest_us:.1f}", f"{tuned_us:.1f}", f"{ratios[-1] - 1:.1%}"])
    figures = ("nearest, µs", "tuned, µs", "loss")
    print_table(("problem", *figures), rows, numeric=figures, title=rig.gpu.device.name)
    print_line(f"`nearest` loses {statistics.geometric_mean(ratios) - 1:.1%} (geometric mean).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", default=Path(__file__).with_name("tuner_between.toml"))
    parser.add_argument("--db", help="with the neighbours' winners. It is not changed")
    options = parser.parse_args()
    problems = load_workload([options.workload]).problems
    with tempfile.TemporaryDirectory() as scratch, local_rigs("attention", [select_gpu(None)]) as (rig,):
        os.environ["AUTOTUNE_TABLES"] = scratch  # the shipped tables would stand in for missing neighbours
        copy = Store(Path(scratch, "copy.db"), writable=True)
        asyncio.run(measure(load_op("attention"), rig, Store(options.db), copy, problems))


if __name__ == "__main__":
    main()
