"""The time and memory of lookups, listings, exports and imports with many winners stored. Needs no GPU.

    python benchmarks/tuning/lookup_scale.py [--winners 100000] [--kinds 100] [--runs 5]
        [--only lookups|listings|transfers]

The winners are made up, and are all of one card: the worst case, since the dispatcher reads one architecture only.
Each figure is the median over new processes, but transfers and whole listings run once. Commands are timed whole, the
dispatcher from its first lookup, which reads the database, to its answer, and the service over one request.
It exits 1 if a limit is missed.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import httpx
import psutil

from autotune import lookup
from autotune.devices import Gpu
from autotune.ops import load_op
from autotune_db import Store, Winner
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.runtime.targets import target_named

CARD = Gpu.card("A made-up card", target_named("sm90"))
FIRST_KIND = {"phase": "decode", "head_dim": 128, "k_quant": "none", "v_quant": "none"}
SEQLENS = {"a stored size": 1024, "a size between": 1000}
NO_MATCH = ("--head-dim 96", "--seqlen 7", "--window 5/0", "--q-len 3")
NO_MATCH_LIMIT_S, FIRST_WINNER_LIMIT_S, MEMORY_LIMIT_MB = 1.0, 0.2, 300
AUTOTUNE = (sys.executable, "-m", "autotune")


def made_up_winners(count: int, kinds: int) -> Iterator[Winner]:
    op = load_op("attention")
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
    op = load_op("attention")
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


def run_command(command: str) -> tuple[float, float, float]:
    """Seconds of CPU and of the clock, and the most MB held."""
    started = time.perf_counter()
    process = subprocess.Popen([*AUTOTUNE, *command.split()], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"autotune {command} failed")
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6


def first_winners(runs: int) -> Iterator[tuple[float, float, float]]:
    with subprocess.Popen([*AUTOTUNE, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as process:
        try:
            url, server = re.findall(r"http://\S+", process.stdout.readline())[0], psutil.Process(process.pid)
            with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
                for _ in range(runs):
                    cpu, started = sum(server.cpu_times()[:2]), time.perf_counter()
                    client.get("/v1/winners?limit=1").raise_for_status()
                    wall = time.perf_counter() - started
                    yield sum(server.cpu_times()[:2]) - cpu, wall, server.memory_info().rss / 1e6
        finally:
            process.kill()


def shown(name: str, runs: Iterable[tuple[float, float, float]], limit_s: float = math.inf) -> bool:
    """Whether it is within its limits."""
    cpu_s, wall_s, memory_mb = map(statistics.median, zip(*runs, strict=True))
    is_within = wall_s < limit_s and memory_mb < MEMORY_LIMIT_MB
    print(
        f"{name}: {cpu_s:.2f} s CPU, {wall_s:.2f} s wall, {memory_mb:.0f} MB{'' if is_within else ', over the limit'}"
    )
    return is_within


def lookups(runs: int) -> Iterable[bool]:
    for (name, run), (case, seqlen) in itertools.product(
        {"query": time_query, "dispatcher": time_dispatcher}.items(), SEQLENS.items()
    ):
        sources, cpu, wall = zip(*(run(seqlen) for _ in range(runs)), strict=True)
        print(
            f"{name}, {case} ({sources[0]}): {statistics.median(cpu):.2f} s CPU, {statistics.median(wall):.2f} s wall"
        )
    return ()  # they have no limit


def listings(runs: int) -> Iterator[bool]:
    yield shown("GET /v1/winners?limit=1", first_winners(runs), FIRST_WINNER_LIMIT_S)
    for flags in NO_MATCH:
        yield shown(f"query {flags}", (run_command(f"query {flags} --json") for _ in range(runs)), NO_MATCH_LIMIT_S)


def transfers(_: int) -> Iterator[bool]:
    for command in ("db export many.jsonl", "db import many.jsonl --db other.db", "query --csv"):
        yield shown(command, [run_command(command)])


PARTS = {"lookups": lookups, "listings": listings, "transfers": transfers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--winners", type=int, default=100_000)
    parser.add_argument("--kinds", type=int, default=100)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--first-lookup", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_lookup:
        return first_lookup(options.first_lookup)

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        path = Path(folder, "many.db")
        os.environ["AUTOTUNE_DB"] = str(path)
        stored = Store(writable=True).merge(made_up_winners(options.winners, options.kinds)).winners.added
        print(f"{stored:,} winners in {options.kinds} kinds, {path.stat().st_size / 2**20:.0f} MiB")
        met = [each for name, part in PARTS.items() if options.only in (None, name) for each in part(options.runs)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
