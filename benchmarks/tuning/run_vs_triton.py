"""`autotune run` against `triton.autotune`, on fla-core and liger-kernel as PyPI has them.

    python benchmarks/tuning/run_vs_triton.py FOLDER [triton] [ours] [second] [race] [host] [same] [--ops LIST]

triton, ours   a training program of fla's chunk_gated_delta_rule, with an empty compile cache and database
second         the same under `autotune run`, with an empty compile cache and the database that `ours` left
race           a step in a CUDA graph, under Triton's winners and under ours, timed together
host           what a launch costs the host, once its config is known
same           seven more ops of fla and eight of Liger: the first step's results and a tuned one's, against Triton's

With no step named, all run. They leave their results in FOLDER, and the table shows all that is there.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from library_ops import FLA, LIGER

from autotune.cli.output import print_line, print_table

OP = FLA[0]
STEPS = ("triton", "ours", "second", "race", "host", "same")
PROGRAM = Path(__file__).with_name("library_program.py")


def program(folder: Path, cache: Path, result: str, mode: str, *arguments: object, is_ours: bool) -> None:
    under = [sys.executable, "-m", "autotune", "run", "--db", folder / "autotune.db", "--"] * is_ours
    command = [*under, sys.executable, PROGRAM, mode, folder / f"{result}.json", *arguments]
    subprocess.run([*map(str, command)], env=os.environ | {"TRITON_CACHE_DIR": str(cache)}, check=True)


def run(step: str, folder: Path, ops: list[str], at_once: int) -> None:
    if step in ("triton", "ours"):
        if (cache := folder / f"{step}-cache").exists():
            raise SystemExit(f"{cache} is not cold: name a new folder")
        program(folder, cache, step, "train", OP, is_ours=step == "ours")
    elif step == "second":
        with tempfile.TemporaryDirectory() as empty:
            program(folder, Path(empty), step, "train", OP, is_ours=True)
    elif step == "race":
        winners = (folder / f"{name}.json" for name in ("triton", "ours"))
        program(folder, folder / "ours-cache", step, "race", OP, *winners, is_ours=False)
    elif step == "host":
        program(folder, folder / "ours-cache", step, "host", "dyt", OP, is_ours=True)
    else:
        (own := folder / "same").mkdir(exist_ok=True)

        def one(name: str, group: list[str]) -> None:
            program(own, own / "cache", name, "each", *group, is_ours=name == "ours")

        groups = [ops[start::at_once] for start in range(at_once)]
        with ThreadPoolExecutor(2 * at_once) as pool:
            list(pool.map(one, ["ours"] * at_once + ["triton"] * at_once, groups * 2))


def differences(prefix: str) -> list[float]:
    """Of our first step and of our last, from Triton's last."""
    ours, (_, theirs) = (torch.load(f"{prefix}{name}.pt") for name in ("ours", "triton"))

    def difference(results: list[torch.Tensor]) -> float:
        pairs = ((one.float(), other.float()) for one, other in zip(results, theirs, strict=True))
        return float(torch.stack([(one - other).abs().max() / other.abs().max() for one, other in pairs]).max())

    return [*map(difference, ours)]


def show(folder: Path) -> None:
    def read(name: str) -> Any:
        return json.loads(path.read_text()) if (path := folder / f"{name}.json").exists() else None

    rows, theirs = [], read("triton")
    for name in ("triton", "ours", "second"):
        if found := read(name):
            seconds = found["first_step_s"], found["tuned_s"] or float("inf")
            ratios = [f"{theirs['first_step_s'] / each:.1f}x" if theirs else "-" for each in seconds]
            figures = (f"{each:.2f}" for each in (*seconds, found["longest_later_step_s"]))
            rows.append((name, *figures, *ratios, str(len(found["events"]["begun"]))))
    if rows:
        header = ("first step, s", "tuned after, s", "longest later step, s", "first step", "tuning", "searches")
        print_table(("", *header), rows, numeric=header)
    if race := read("race"):
        print_line(f"A step on the GPU: {race[0]:,.0f} µs under Triton's winners, and {race[1]:,.0f} µs under ours")
    if host := read("host"):
        ratios = {name: after / before for name, (before, after) in host.items()}
        rows = [(name, *(f"{each:.1f}" for each in host[name]), f"{ratios[name]:.2f}") for name in host]
        print_table(("a launch, on the host", "Triton, µs", "ours, µs", "ratio"), rows)
        print_line(f"Geometric mean {statistics.geometric_mean(ratios.values()):.2f}, most {max(ratios.values()):.2f}")
    rows = []
    for op in (*FLA, *LIGER):
        prefix = "" if op == OP else f"same/{op}-"
        if (ours := read(f"{prefix}ours")) and read(f"{prefix}triton"):
            counts = len({*ours["events"]["tuned"], *ours["events"]["found"]}), len(ours["events"]["trouble"])
            rows.append((op, *(f"{each:.1e}" for each in differences(f"{folder}/{prefix}")), *map(str, counts)))
    if rows:
        title = "The largest difference from Triton's results, as a share of their largest magnitude"
        print_table(("op", "first step", "tuned", "winners", "notes"), rows, title=title)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"{', '.join(STEPS)}, or show to run none")
    parser.add_argument("--ops", default=",".join((*FLA[1:], *LIGER)), help="for `same`")
    parser.add_argument("--at-once", type=int, default=4, help="how many ops `same` runs at once")
    options = parser.parse_args()
    if unknown := set(options.steps) - {*STEPS, "show"}:
        parser.error(f"there is no step {min(unknown)!r}")
    options.folder.mkdir(parents=True, exist_ok=True)
    for each in (each for each in STEPS if each in (options.steps or STEPS)):
        run(each, options.folder.resolve(), options.ops.split(","), options.at_once)
    show(options.folder)
