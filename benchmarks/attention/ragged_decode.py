"""Times a decode as its sequences' lengths grow unequal: as it is served, without stream-K, and in FA3.

python benchmarks/attention/ragged_decode.py [--fa3-library FILE]
"""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch

from autotune.bench.contenders import contenders_of
from autotune.bench.racing import Result, Track, race
from autotune.bench.runner import Binder, Runner
from autotune.cli.output import print_table
from autotune.devices import select_gpu
from autotune.ops.attention import fa3
from autotune.ops.attention.libraries import LIBRARIES
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem

BATCH, CAPACITY, SHORT = 32, 8192, 500
SHAPE = {"phase": "decode", "dtype": "fp16", "batch": BATCH, "seqlen": CAPACITY, "head_dim": 128}
FORMATS = ("none", "q8_0", "q4_0")
LENGTHS = {
    "all full": [CAPACITY] * BATCH,
    "evenly spread": [CAPACITY * (1 + index * 13 % BATCH) // BATCH for index in range(BATCH)],
    "one full, the others short": [CAPACITY] + [SHORT] * (BATCH - 1),
    "all short": [SHORT] * BATCH,
}


def times(shape: dict[str, object], lengths: Sequence[int], track: Track) -> list[Result]:
    """FA3's, then ours in each format, as served and without stream-K."""
    ours = contenders_of(ATTENTION, track.gpu)

    def make_inputs(problem: AttentionProblem, device: str, seed: int) -> AttentionCall:
        given = torch.tensor(lengths, dtype=torch.int32, device=device)
        return dataclasses.replace(ATTENTION.make_inputs(problem, device, seed), seqused_k=given)

    def split_kv(problem: AttentionProblem, call: AttentionCall) -> Runner:
        return ours.with_config(ours.dispatchers_choice(problem).config | {"stream_k": False})(problem, call)

    own: dict[str, Sequence[Binder]] = {"served": [ours.dispatched], "split-KV": [split_kv]}
    problems = [AttentionProblem.from_fields(shape | {"kv_quant": name}) for name in FORMATS]
    lineup = dict.fromkeys(problems, own) | {problems[0]: {"fa3": fa3.forms(), **own}}
    # The rotation of inputs is sized for full sequences, and these read less.
    fullness = sum(lengths) / (len(lengths) * problems[0].seqlen)
    results = race(
        ATTENTION, lineup, dataclasses.replace(track, l2_bytes=round(track.l2_bytes / fullness)), make_inputs
    )
    return [result for each in results.values() for result in each.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fa3-library", type=Path, metavar="FILE")
    if library := parser.parse_args().fa3_library:
        LIBRARIES["fa3"].load(library)
    track = Track.on_card(select_gpu(None), rounds=9)
    with torch.no_grad():
        found = {name: times(SHAPE, lengths, track) for name, lengths in LENGTHS.items()}
    rows = [
        [name, *(f"{result.latency_us:.1f}" if result.latency_us else str(result.reason) for result in results)]
        for name, results in found.items()
    ]
    columns = ("FA3", *(f"{name}{form}" for name in FORMATS for form in ("", ", split-KV")))
    print_table(("lengths", *columns), rows, numeric=columns, title=f"{track.gpu.device.name}, µs")


if __name__ == "__main__":
    main()
