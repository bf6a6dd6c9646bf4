"""Prints the targets for an engine's steps, from what `autotune bench --json` measured, and the host's time for a step.

autotune bench steps --peers fa3 --fa3-library _vllm_fa3_C.abi3.so --json > steps.json
autotune bench steps --kv-quant q8_0,q4_0 --peers fa3 --fa3-library _vllm_fa3_C.abi3.so --json > quantized.json
python benchmarks/attention/steps.py steps.json quantized.json
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from targets import Rows, Target, host_bursts, in_formats, read_reports

import autotune
from autotune.cli.output import print_table
from autotune.devices import local_gpus
from autotune_kernels.attention.problem import AttentionProblem
from autotune_sweeps import load_workload

STEPS = load_workload(["steps"]).problems
DECODES = [step for step in STEPS if step.q_len == 1]
MIXED = [step for step in STEPS if step.q_len > 1 and any(queries == 1 for queries, _ in step.sequences)]


def speed_targets(rows: Rows) -> Iterator[Target]:
    def speedups(steps: list[AttentionProblem], *formats: str) -> list[float | None]:
        return [rows.get(step, {}).get("speedup") for step in dict.fromkeys(in_formats(steps, *formats) or steps)]

    yield Target("all steps", speedups(STEPS), 0.97, 1.15)
    yield Target("mixed steps", speedups(MIXED), mean=1.15)
    yield Target("q8_0: all steps", speedups(STEPS, "q8_0"), 0.95)
    yield Target("q8_0: mixed steps", speedups(MIXED, "q8_0"), mean=1.2)
    yield Target("q8_0: decodes", speedups(DECODES, "q8_0"), mean=1.7)
    yield Target("q4_0: decodes", speedups(DECODES, "q4_0"), mean=2.7)


def changing_steps(chunk: int) -> Callable[[], object]:
    """Calls in which the batch, the tokens and the bounds all differ from the last call's."""
    pool = torch.randn(64, 16, 2, 64, dtype=torch.float16, device="cuda")
    steps = []
    for batch in range(17, 65):
        queries = torch.tensor([0] + [1] * (batch - 1) + [chunk + batch % 7 if chunk else 1], device="cuda")
        q = pool.new_ones(int(queries.sum()), 8, 64)
        table = torch.arange(batch * 2, dtype=torch.int32, device="cuda").remainder(64).view(batch, 2)
        used = torch.full((batch,), 30, dtype=torch.int32, device="cuda")
        steps.append((q, queries.cumsum(0, dtype=torch.int32), int(queries.max()), table, used))
    turns, bounds = itertools.cycle(steps), itertools.count(30)

    def call() -> object:
        q, starts, longest, table, used = next(turns)
        return autotune.flash_attn_varlen_func(
            q, pool, pool, starts, None, longest, next(bounds), causal=True, block_table=table, seqused_k=used
        )

    return call


def host_targets() -> Iterator[Target]:
    q, k, v = torch.randn(3, 1, 8, 32, 64, dtype=torch.float16, device="cuda")
    for name, chunk in (("decodes", 0), ("a mixed step", 20)):
        pair = changing_steps(chunk), lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v)
        bursts = host_bursts(pair, rounds=51)
        ratio = statistics.median(theirs / own for own, theirs in zip(*bursts, strict=True))
        own, theirs = map(statistics.median, bursts)
        yield Target(f"host time of {name}, against SDPA's", [ratio], 1 / 1.5, note=f"{own:.1f} and {theirs:.1f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path, help="what `autotune bench --json` printed")
    device, rows = read_reports(parser.parse_args().reports)
    with torch.no_grad():
        targets = [*speed_targets(rows), *(host_targets() if local_gpus() else ())]
    header = ("work", "target", "geometric mean", "lowest", "verdict", "")
    print_table(header, (target.cells() for target in targets), numeric=header[2:4], title=device)


if __name__ == "__main__":
    main()
