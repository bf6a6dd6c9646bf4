"""`autotune bench`."""

import dataclasses
import os
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import track as with_progress

from autotune import lookup
from autotune.cli.options import DbOption, gpu_option
from autotune.cli.output import JsonFlag, error_console, print_json, print_line, print_note, print_table
from autotune.cli.selection import Selection, loadable, with_workload
from autotune.devices import Gpu, local_gpus, select_gpu
from autotune.ops import BUILT_IN, AnyOp, load_op
from autotune.ops.front import Front, front_of
from autotune_db import Store
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json

_PEERS = "; ".join(f"of {op}: {', '.join(peers)}" for op in BUILT_IN if (peers := front_of(load_op(op)).peers))


@with_workload
def bench(
    selection: Selection,
    gpu: Annotated[str | None, gpu_option("A local card or its index. By default the first.")] = None,
    peers: Annotated[str | None, typer.Option(metavar="LIST", help=f"none, or some {_PEERS}.")] = None,
    fa3_library: Annotated[
        Path | None, typer.Option(metavar="FILE", help="vLLM's _vllm_fa3_C library, to time as FlashAttention-3.")
    ] = None,
    flashmla_library: Annotated[
        Path | None, typer.Option(metavar="FILE", help="vLLM's _flashmla_C library, to time as FlashMLA.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="The most bursts of 25 ms for each contender.")] = 15,
    db: DbOption = None,
    json: JsonFlag = False,
) -> None:
    """Time what the dispatcher serves beside the default config, and beside other libraries' kernels."""
    libraries = {peer: path for peer, path in (("fa3", fa3_library), ("flashmla", flashmla_library)) if path}
    selections = loadable(selection.by_op())
    work = [(each, each.workload.problems, _peer_names(each.front, peers, libraries)) for each in selections]
    card = _local_card(gpu)
    if db is not None:
        os.environ["AUTOTUNE_DB"] = db  # the dispatcher reads it there
        lookup.reload()
    Store().snapshot(arch=card.device.arch)  # the dispatcher would only warn of a damaged database

    rows = []
    for each, problems, names in work:
        report = _measure(each.op, problems, card, names, libraries, rounds)
        rows += [row | each.label for row in report["rows"]]
        if not json:
            print_report(each.op, report)
    if json:
        print_json(report | {"rows": rows})
    if any(row["latency_us"] is None for row in rows):
        raise typer.Exit(1)


def _peer_names(front: Front, text: str | None, libraries: Mapping[str, Path]) -> Sequence[str]:
    if text is None:
        return [name for name in front.peers if name in front.usual_peers or name in libraries]
    names = [name for name in dict.fromkeys(part.strip().lower() for part in text.split(",")) if name != "none"]
    for name in names:
        if name not in front.peers:
            known = f"--peers takes a list of {', '.join(front.peers)}, or none"
            raise InvalidInputError(
                f"unknown peer {name!r}: {known if front.peers else f'op {front.op.name} has none'}"
            )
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
    op: AnyOp, problems: Sequence[Any], card: Gpu, peers: Sequence[str], libraries: Mapping[str, Path], rounds: int
) -> Json:
    import torch

    from autotune.bench import comparing
    from autotune.bench.contenders import contenders_of
    from autotune.bench.racing import Track

    track = Track.on_card(card, rounds)
    contenders = contenders_of(op, card)
    for peer, path in libraries.items():
        contenders.load_library(peer, path)
    with error_console.status("Compiling"):
        contenders.compile_ahead(problems)
    with torch.no_grad():
        ceilings = comparing.measure_ceilings(track)
        rows = comparing.compare(contenders, problems, {name: contenders.peer(name) for name in peers}, track, ceilings)
        by_problem = {
            op.problem_from_json(row["problem"]): row
            for row in with_progress(rows, "Timing", len(problems), console=error_console, transient=True)
        }
    versions = {"torch": str(torch.__version__), "triton": lookup.triton_version()}
    ordered = [by_problem[problem] for problem in problems]
    return {"device": card.device.name, **versions, **dataclasses.asdict(ceilings), "rows": ordered}


def print_report(op: AnyOp, report: Json) -> None:
    rows = report["rows"]
    peers = [name for name in rows[0]["peers"] if any(row["peers"][name]["latency_us"] for row in rows)]
    numeric = ["autotune", "default", *peers, "peer/ours", "of ceiling", "extra KiB"]
    print_table(
        ["problem", "source", *numeric],
        (_cells(op, row, peers) for row in rows),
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


def _cells(op: AnyOp, row: Json, peers: Sequence[str]) -> list[str]:
    def number(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    times = [row["latency_us"], row["default_us"], *(row["peers"][name]["latency_us"] for name in peers)]
    return [
        op.describe(op.problem_from_json(row["problem"])),
        (row["source"] or "-") + (", stale" if row["stale"] else ""),
        *(number(time, ".1f") for time in times),
        number(row["speedup"], ".2f"),
        f"{row['ceiling_share']:.0%} {row['ceiling']}" if row["ceiling"] else "-",
        number(row["extra_bytes"] and row["extra_bytes"] / 1024, ".0f"),
    ]
