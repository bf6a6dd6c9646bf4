"""Turns the database of an exhaustive sweep into a recording, on which the search is replayed with no GPU.

    autotune sweep benchmarks/tuning/tuner_spaces.toml --exhaustive --db spaces.db
    python benchmarks/tuning/tuner_record.py spaces.db tests/data/replay-h100.jsonl

Run both under one Triton and one version of the kernels. Problems that were not searched whole are left out.
"""

import argparse
from pathlib import Path

from autotune.devices import Gpu
from autotune.lookup import triton_version
from autotune.lookup.answers import target_of
from autotune.lookup.tiers import usable
from autotune.ops import load_op
from autotune.tuning.ledger import Ledger
from autotune.tuning.replay import Recording
from autotune_db import Store, canonical


def record(store: Store, op_reference: str) -> Recording:
    op = load_op(op_reference)
    winners = [winner for winner in store.winners(op=op.name) if winner.device.is_card]
    devices = {winner.device for winner in winners}
    if len(devices) != 1 or not (target := target_of(winners[0].device)):
        raise SystemExit(f"{store.name} must hold timings of {op.name} on one card, and has them on {len(devices)}")
    recording = Recording(op_reference, Gpu(winners[0].device, target), triton_version())
    for problem in sorted({tuned.problem for tuned in usable(op, winners)}, key=op.describe):
        trials = Ledger(store, op, recording.gpu, problem).trials
        space = [canonical(config) for config in op.space(problem, target)]
        if all(name in trials for name in space):
            recording.add(problem, (trials[name] for name in dict.fromkeys([*space, *trials])))
            print(f"{op.describe(problem)}: {len(trials)} configs")
    if not recording.spaces:
        raise SystemExit("no problem has a fresh trial of every config: sweep with --exhaustive")
    return recording


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("database")
    parser.add_argument("output", type=Path)
    parser.add_argument("--op", default="attention")
    options = parser.parse_args()
    recording = record(Store(options.database), options.op)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    recording.save(options.output)


if __name__ == "__main__":
    main()
