"""`autotune bench`."""

import dataclasses
import os
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import track as with_progress

from autotune import lookup
from autotune.cli.axes import with_workload
from autotune.cli.options import DbOption
from autotune.cli.output import JsonFlag, error_console, print_json, print_line, print_note, print_table
from autotune.devices import Gpu, local_gpus, select_gpu
from autotune_db import Store
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps import Workload

PEERS = ("cudnn", "flash", "efficient", "fa3", "flex")
_USUAL_PEERS = "cudnn,flash,efficient,fa3"


@with_workload
def bench(
    workload: Workload,
    gpu: Annotated[str | None, typer.Option(metavar="INDEX|ARCH", help="A local card. By default the first.")] = None,
    peers: Annotated[str, typer.Option(metavar="LIST", help=f"Of {', '.join(PEERS)}; or none.")] = _USUAL_PEERS,
    fa3_library: Annotated[
        Path | None, typer.Option(metavar="FILE", help="vLLM's _vllm_fa3_C library, to time as FlashAttention-3.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="The most bursts of 25 ms for each contender.")] = 15,
    db: DbOption = None,
    json: JsonFlag = False,
) -> None:
    """Time the public functions beside the default config, SDPA's back ends and FlashAttention-3."""
    names = _peer_names(peers)
    card = _local_card(gpu)
    if db is not None:
        os.environ["AUTOTUNE_DB"] = db  # the dispatcher reads it there
        lookup.reload()
    Store().snapshot(arch=card.device.arch)  # the dispatcher would only warn of a damaged database

    report = _measure(workload.problems, card, names, fa3_library, rounds)
    if json:
        print_json(report)
    else:
        print_report(report)
    if any(row["latency_us"] is None for row in report["rows"]):
        raise typer.Exit(1)


def _peer_names(text: str) -> list[str]:
    names = [name for name in dict.fromkeys(part.strip().lower() for part in text.split(",")) if name != "none"]
    for name in names:
        if name not in PEERS:
            raise InvalidInputError(f"unknown peer {name!r}: --peers takes a list of {', '.join(PEERS)}, or none")
    return names


def _local_card(spec: str | None) -> Gpu:
    if not local_gpus():
        raise InvalidInputError("bench times kernels, and no NVIDIA GPU was found: run it on a machine that has one")
    card = select_gpu(spec)
    if not card.is_local:
        raise InvalidInputError(f"bench times kernels, and no {card.target.arch} card is here: leave --gpu out")
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise InvalidInputError("bench would time Triton's interpreter: unset TRITON_INTERPRET")
    return card


def _measure(
    problems: Sequence[AttentionProblem], card: Gpu, peers: Sequence[str], fa3_library: Path | None, rounds: int
) -> Json:
    import torch

    from autotune.bench import comparing, fa3, ours
    from autotune.bench.racing import Track

    track = Track.on_card(card, rounds)
    if fa3_library:
        fa3.load_library(fa3_library)
    with error_console.status("Compiling"):
        ours.compile_ahead(problems, card)
    with torch.no_grad():
        ceilings = comparing.measure_ceilings(track)
        rows = comparing.compare(problems, comparing.peers_named(peers), track, ceilings)
        by_problem = {
            AttentionProblem.from_fields(row["problem"]): row
            for row in with_progress(rows, "Timing", len(problems), console=error_console, transient=True)
        }
    versions = {"torch": str(torch.__version__), "triton": lookup.triton_version()}
    ordered = [by_problem[problem] for problem in problems]
    return {"device": card.device.name, **versions, **dataclasses.asdict(ceilings), "rows": ordered}


def print_report(report: Json) -> None:
    rows = report["rows"]
    peers = [name for name in rows[0]["peers"] if any(row["peers"][name]["latency_us"] for row in rows)]
    numeric = ["autotune", "default", *peers, "peer/ours", "of ceiling", "extra KiB"]
    print_table(
        ["problem", "source", *numeric],
        (_cells(row, peers) for row in rows),
        numeric=numeric,
        title=f"Microseconds on {report['device']}",
    )
    print_line(f"Ceilings: {report['matmul_tflops']:.0f} TFLOP/s (bf16 matmul), {report['read_gbps']:.0f} GB/s (read)")
    if speedups := [row["speedup"] for row in rows if row["speedup"]]:
        mean = statistics.geometric_mean(speedups)
        print_line(f"The fastest peer's time over ours: geometric mean {mean:.2f}, lowest {min(speedups):.2f}")
    reasons = Counter(
        (name, result["reason"])
        for row in rows
        for name, result in {"autotune": row, **row["peers"]}.items()
        if result["reason"]
    )
    for (name, reason), count in reasons.items():
        print_note(f"{name} has no time for {count} of {len(rows)} problems: {reason}")


def _cells(row: Json, peers: Sequence[str]) -> list[str]:
    def number(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    times = [row["latency_us"], row["default_us"], *(row["peers"][name]["latency_us"] for name in peers)]
    return [
        AttentionProblem.from_fields(row["problem"]).describe(),
        (row["source"] or "-") + (", stale" if row["stale"] else ""),
        *(number(time, ".1f") for time in times),
        number(row["speedup"], ".2f"),
        f"{row['ceiling_share']:.0%} {row['ceiling']}" if row["ceiling"] else "-",
        number(row["extra_bytes"] and row["extra_bytes"] / 1024, ".0f"),
    ]
