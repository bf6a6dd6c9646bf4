"""`autotune sweep` against `triton.autotune`, on the kernel, the 48 configs and the 12 shapes of examples/matmul.py.

    python benchmarks/tuning/tuner_vs_triton.py FOLDER [triton] [ours] [compare]

With no step named, all three run. Each tuner is a new process with an empty compile cache, timed whole, imports too.
`compare` then times the two winners of each shape together. The steps leave their results in FOLDER, as JSON.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from autotune.cli.output import print_line, print_table
from autotune.ops import load_op

EXAMPLE = Path(__file__).parents[2] / "examples" / "matmul.py"
OP = f"{EXAMPLE}:matmul"
STEPS = ("triton", "ours", "compare")

# Prints what `autotune sweep --json` does, as far as it is read here.
TRITON_PROGRAM = """
import json, torch, triton, matmul as example

tuned = triton.autotune(example.CONFIGS, key=["M", "N", "K"])(example.matmul_kernel)
rows = []
for problem in example.PROBLEMS:
    tuned[example.grid](**example.make_inputs(torch.device("cuda"), **problem), **problem)
    best = tuned.best_config
    options = {"num_warps": best.num_warps, "num_stages": best.num_stages}
    rows.append({"problem": problem, "config": best.kwargs | options})
torch.cuda.synchronize()
print(json.dumps(rows))
"""


def tune(step: str, folder: Path, sweep_flags: list[str]) -> None:
    commands = {
        "triton": [sys.executable, "-c", TRITON_PROGRAM],
        "ours": [sys.executable, "-m", "autotune", "sweep", "--op", OP, "--json", *sweep_flags],
    }
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {
            "TRITON_CACHE_DIR": f"{empty}/cache",
            "AUTOTUNE_DB": f"{empty}/autotune.db",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, [EXAMPLE.parent, *sys.path[1:]])),
        }
        start = time.monotonic()
        printed = subprocess.run(commands[step], env=environment, stdout=subprocess.PIPE, check=True).stdout
        seconds = time.monotonic() - start
    (folder / f"{step}.json").write_text(json.dumps({"seconds": seconds, "winners": json.loads(printed)}))
    print_line(f"{step}: {seconds:.1f} s on {len(os.sched_getaffinity(0))} cores")


def compare(folder: Path, bench: Any) -> None:
    op = load_op(OP)
    theirs, ours = (json.loads((folder / f"{step}.json").read_text()) for step in ("triton", "ours"))
    our_configs = {op.problem_from_json(row["problem"]): row["config"] for row in ours["winners"]}
    rows, ratios = [], []
    for row in theirs["winners"]:
        problem = op.problem_from_json(row["problem"])
        if obstacle := bench.prepare(problem):
            raise SystemExit(obstacle)
        configs = [row["config"], our_configs[problem]]
        their_us, our_us = (outcome.timing.latency_us for outcome in bench.race(problem, configs))
        ratios.append(our_us / their_us)
        same = "yes" if configs[0] == configs[1] else "no"
        rows.append([op.describe(problem), f"{their_us:.1f}", f"{our_us:.1f}", f"{ratios[-1]:.3f}", same])
    figures = ("triton.autotune, µs", "ours, µs", "ours / theirs")
    print_table(("shape", *figures, "same config"), rows, numeric=figures)
    print_line(
        f"Tuning: {theirs['seconds']:.1f} s against our {ours['seconds']:.1f} s, "
        f"{theirs['seconds'] / ours['seconds']:.1f} times as long. "
        f"Our winners take {statistics.geometric_mean(ratios):.3f} of the time of theirs (geometric mean)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(STEPS))
    parser.add_argument("--sweep-flags", default="", metavar="FLAGS", help="such as --sweep-flags='--trials 24'")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)!r}")
    options.folder.mkdir(parents=True, exist_ok=True)
    for step in options.steps or STEPS:
        if step == "compare":
            from autotune.devices import select_gpu
            from autotune.tuning.measuring import CudaBench

            gpu = select_gpu(None)
            print_line(gpu.device.name)
            compare(options.folder, CudaBench(OP, gpu.target, gpu.index))
        else:
            tune(step, options.folder, options.sweep_flags.split())


if __name__ == "__main__":
    main()
