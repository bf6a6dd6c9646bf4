"""Times a chunk of queries against a long quantized cache beside our 16-bit one, in three ways.

At its power cap a card's clocks follow what has just run, so the ratio depends on how the contenders take turns.
"""

import itertools
import statistics
from collections.abc import Sequence

import torch

from autotune.cli.output import print_table
from autotune.devices import select_gpu
from autotune.ops.attention.public import public_call
from autotune.tuning.timing import Call, CudaClock, time_together
from autotune_kernels.attention.op import ATTENTION

SIZES = ((512, 32768), (301, 27001), (601, 27001))
FORMATS = ("none", "q8_0", "q4_0")
TURNS, BURSTS = 400, 30


def call_by_call(calls: Sequence[Call]) -> list[float]:
    """All at the same clocks, as between a model's other kernels. The first half of the turns reaches the cap."""
    clock = CudaClock()
    turn = [(clock.capture([call]), 1) for call in calls]
    times = clock.time(turn * TURNS)[len(calls) * TURNS // 2 :]
    return [statistics.median(times[index :: len(calls)]) for index in range(len(calls))]


def in_bursts(calls: Sequence[Call]) -> list[float]:
    """As `autotune bench --peers none` does. A burst starts at the clocks that the last one left."""
    timings = time_together([[call] for call in calls], max_rounds=BURSTS, until=lambda _: False)
    return [timing.latency_us for timing in timings]


def each_alone(calls: Sequence[Call]) -> list[float]:
    """At the clocks that each can sustain."""
    return [in_bursts([call])[0] for call in calls]


def main() -> None:
    gpu, rows = select_gpu(None), []
    for (q_len, seqlen), method in itertools.product(SIZES, (call_by_call, in_bursts, each_alone)):
        shape = {"heads": 16, "kv_heads": 8, "head_dim": 256, "q_len": q_len, "seqlen": seqlen}
        problems = [ATTENTION.problem_from_json(shape | {"kv_quant": name}) for name in FORMATS]
        calls = [public_call(problem, ATTENTION.make_inputs(problem, "cuda", 0)) for problem in problems]
        for call in calls:
            call()
        plain, *quantized = method(calls)
        cells = [f"{plain:.0f}", *(f"{own:.0f} ({plain / own:.3f})" for own in quantized)]
        rows.append([f"{q_len}, {seqlen}", method.__name__.replace("_", " "), *cells])
    print_table(("queries, keys", "timed", *FORMATS), rows, numeric=FORMATS, title=f"{gpu.device.name}, µs")


if __name__ == "__main__":
    with torch.no_grad():
        main()
