"""How long `autotune query` and the dispatcher's first lookup take with many winners stored. Needs no GPU.

    python benchmarks/lookup_scale.py [--winners 100000] [--kinds 100] [--runs 5]

The winners are made up, and are all of one card: the worst case, since the dispatcher reads one architecture only.
Each figure is the median over new processes. `query` is timed whole; the dispatcher from its first lookup, which reads
the database, to its answer.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from autotune import lookup
from autotune.devices import Gpu
from autotune.ops import ATTENTION_OP, load_op
from autotune_db import Store, Winner
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.runtime.targets import target_named

CARD = Gpu.card("A made-up card", target_named("sm90"))
FIRST_KIND = {"phase": "decode", "head_dim": 128, "k_quant": "none", "v_quant": "none"}
SEQLENS = {"a stored size": 1024, "a size between": 1000}


def made_up_winners(count: int, kinds: int) -> Iterator[Winner]:
    op = load_op(ATTENTION_OP)
    all_kinds = itertools.product((128, 64, 256, 32), ("bf16", "fp16"), (False, True), KV_FORMATS, KV_FORMATS)
    for head_dim, dtype, sinks, k_quant, v_quant in itertools.islice(all_kinds, kinds):
        kind = FIRST_KIND | {
            "head_dim": head_dim,
            "dtype": dtype,
            "sinks": sinks,
            "k_quant": k_quant,
            "v_quant": v_quant,
        }
        config = op.default_configs(op.problem_from_json(kind | {"seqlen": 1024}), CARD.target)[0]
        for number in range(count // kinds):
            problem = op.problem_from_json(kind | {"seqlen": 1024 + 256 * (number // 32), "batch": 1 + number % 32})
            yield Winner(
                op=op.name,
                kind=op.kind(problem),
                problem=op.problem_to_json(problem),
                device=CARD.device,
                toolchain=lookup.toolchain_of(op, config),
                config=config,
                latency_us=12.345678,
                default_latency_us=23.456789,
                spread=0.012345,
                error=0.001234,
                shared_memory=65_536,
                registers=128,
                spill_bytes=0,
                trials=48,
            )


def first_lookup(seqlen: int) -> None:
    op = load_op(ATTENTION_OP)
    problem = op.problem_from_json(FIRST_KIND | {"seqlen": seqlen})
    cpu, wall = time.process_time(), time.perf_counter()
    choice = next(lookup.choices(op, problem, CARD))
    print(json.dumps([choice.source, time.process_time() - cpu, time.perf_counter() - wall]))


def time_dispatcher(seqlen: int) -> tuple[str, float, float]:
    return tuple(json.loads(subprocess.check_output([sys.executable, __file__, "--first-lookup", str(seqlen)])))


def time_query(seqlen: int) -> tuple[str, float, float]:
    flags = f"query --gpu sm90 --phase decode --head-dim 128 --seqlen {seqlen} --json".split()
    cpu, wall = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    (row,) = json.loads(subprocess.check_output([sys.executable, "-m", "autotune", *flags]))
    return row["source"], sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu, time.perf_counter() - wall


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--winners", type=int, default=100_000)
    parser.add_argument("--kinds", type=int, default=100)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--first-lookup", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_lookup:
        return first_lookup(options.first_lookup)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "many.db")
        os.environ["AUTOTUNE_DB"] = str(path)
        stored = Store(writable=True).merge(made_up_winners(options.winners, options.kinds)).winners.added
        print(f"{stored:,} winners in {options.kinds} kinds, {path.stat().st_size / 2**20:.0f} MiB")
        for (name, run), (case, seqlen) in itertools.product(
            {"query": time_query, "dispatcher": time_dispatcher}.items(), SEQLENS.items()
        ):
            sources, cpu, wall = zip(*(run(seqlen) for _ in range(options.runs)), strict=True)
            cpu_s, wall_s = statistics.median(cpu), statistics.median(wall)
            print(f"{name}, {case} ({sources[0]}): {cpu_s:.2f} s CPU, {wall_s:.2f} s wall")


if __name__ == "__main__":
    main()
