"""How close the search comes to the true best, on recorded timings. Needs no GPU.

    python benchmarks/tuning/tuner_replay.py [RECORDING]... [--seeds 20]

Each figure is the time that a choice loses to the best config of its space. Every problem is searched alone, from an
empty database, by the code that runs on a GPU. Random search gets the same trials, and also starts from the default.
"""

import argparse
import statistics
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from autotune.cli.output import print_table
from autotune.tuning.budget import Budget
from autotune.tuning.replay import Recording, replay
from autotune.tuning.search import RandomSearch

DATA = Path(__file__).parents[2] / "tests" / "data"


def slowdowns(recording: Recording, problem: Hashable, seeds: int) -> dict[str, float]:
    def mean(run: Callable[[int], float]) -> float:
        return statistics.fmean(map(run, range(seeds)))

    quarter = Budget(trials=len(recording.spaces[problem]) // 4)
    (default,) = recording.default_configs(problem, recording.gpu.target)
    return {
        "a quarter": mean(lambda seed: replay(recording, problem, quarter, seed=seed)),
        "random, a quarter": mean(lambda seed: replay(recording, problem, quarter, seed=seed, strategy=RandomSearch)),
        "default budget": mean(lambda seed: replay(recording, problem, Budget(), seed=seed)),
        "compile-only": replay(recording, problem, Budget(), is_timed=False),
        "default config": recording.slowdown(problem, default),
    }


def print_slowdowns(recording: Recording, seeds: int) -> None:
    def cells(values: Sequence[float]) -> list[str]:
        return [f"{value - 1:.1%}" for value in values]

    found = {problem: slowdowns(recording, problem, seeds) for problem in recording.spaces}
    names = list(next(iter(found.values())))
    rows = [
        [recording.op.describe(problem), str(len(recording.spaces[problem])), *cells(list(values.values()))]
        for problem, values in found.items()
    ]
    for label, mean in (("mean", statistics.fmean), ("geometric mean", statistics.geometric_mean)):
        rows.append([label, "", *cells([mean([values[name] for values in found.values()]) for name in names])])
    title = f"{recording.gpu.device.name}, Triton {recording.triton}, {seeds} seeds"
    print_table(("problem", "configs", *names), rows, numeric=("configs", *names), title=title)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recordings", nargs="*", type=Path, default=sorted(DATA.glob("replay-*.jsonl")))
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    if not options.recordings:
        parser.error(f"there is no recording in {DATA}: see tuner_record.py")
    for path in options.recordings:
        print_slowdowns(Recording.load(path), options.seeds)


if __name__ == "__main__":
    main()
