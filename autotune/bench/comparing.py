"""From problems to rows of results: who races whom, and what their times come to."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autotune import lookup
from autotune.bench.contenders import Contenders
from autotune.bench.racing import Result, Track, held_bytes, race, reason_for
from autotune.bench.runner import Binder
from autotune.lookup.answers import fields_of
from autotune.ops import AnyOp
from autotune_kernels.errors import AutotuneError
from autotune_kernels.op import Json

Peers = Mapping[str, Sequence[Binder]]

_OURS, _DEFAULT = "autotune", "default"
_MATMUL_SIZE = 8192
_READ_L2_MULTIPLE = 20


@dataclass(frozen=True)
class Ceilings:
    matmul_tflops: float
    read_gbps: float


def measure_ceilings(track: Track, matmul_size: int = _MATMUL_SIZE) -> Ceilings:
    """What PyTorch reaches on a large bf16 matmul, and on a sum over far more than the L2 cache holds."""
    a, b = torch.randn(2, matmul_size, matmul_size, dtype=torch.bfloat16, device=track.device)
    numbers = torch.randn(_READ_L2_MULTIPLE * track.l2_bytes // 4, device=track.device)
    (matmul_us, _), (read_us, _) = track.time([[lambda: a @ b.T], [numbers.sum]])
    return Ceilings(2 * matmul_size**3 / matmul_us / 1e6, numbers.nbytes / read_us / 1e3)


def compare(
    contenders: Contenders, problems: Sequence[Any], peers: Peers, track: Track, ceilings: Ceilings
) -> Iterator[Json]:
    """One row for each problem. Those of one shape are timed in one run with that shape's peers, memory allowing."""
    shapes: dict[Any, list[Any]] = {}
    for problem in problems:
        shapes.setdefault(contenders.peers_problem(problem), []).append(problem)
    for shape, alike in shapes.items():
        together = max(1, track.free_bytes // (4 * held_bytes(contenders.op, shape) or 1))
        for start in range(0, len(alike), together):
            yield from _compare_shape(contenders, shape, alike[start : start + together], peers, track, ceilings)


def _compare_shape(
    contenders: Contenders, shape: Any, problems: Sequence[Any], peers: Peers, track: Track, ceilings: Ceilings
) -> list[Json]:
    lineup: dict[Any, dict[str, Sequence[Binder]]] = {shape: dict(peers)} if peers else {}
    choices = {}
    for problem in problems:
        own = lineup.setdefault(problem, {})
        own[_OURS] = [contenders.dispatched]
        try:
            choices[problem] = choice = contenders.dispatchers_choice(problem)
            if (default := contenders.default_config(problem)) != choice.config:
                own[_DEFAULT] = [contenders.with_config(default)]
        except AutotuneError:
            continue  # the public function fails too, and gives the row its reason
    try:
        results = race(contenders.op, lineup, track)
    except torch.OutOfMemoryError as error:
        failed = Result(reason=reason_for(error))
        results = {problem: dict.fromkeys(names, failed) for problem, names in lineup.items()}
    theirs = {name: results[shape][name] for name in peers}
    return [
        _row(contenders.op, problem, choices.get(problem), results[problem], theirs, ceilings) for problem in problems
    ]


def _row(
    op: AnyOp,
    problem: Any,
    choice: lookup.Choice | None,
    own: Mapping[str, Result],
    peers: Mapping[str, Result],
    ceilings: Ceilings,
) -> Json:
    times = {name: result.latency_us for name, result in peers.items() if result.latency_us}
    fastest = min(times, key=times.__getitem__, default=None)
    row: Json = {
        "problem": fields_of(op, problem),
        "config": choice and choice.config,
        "source": choice and choice.source,
        "stale": choice and choice.stale,
        **dataclasses.asdict(own[_OURS]),
        "default_us": own.get(_DEFAULT, own[_OURS]).latency_us,
        "peers": {name: dataclasses.asdict(result) for name, result in peers.items()},
        "fastest_peer": fastest,
        **dict.fromkeys(("speedup", "tflops", "gbps", "ceiling", "ceiling_share")),
    }
    if latency_us := own[_OURS].latency_us:
        tflops, gbps = op.flops(problem) / latency_us / 1e6, op.bytes_moved(problem) / latency_us / 1e3
        share, ceiling = max((tflops / ceilings.matmul_tflops, "matmul"), (gbps / ceilings.read_gbps, "read"))
        speedup = times[fastest] / latency_us if fastest else None
        row |= {"speedup": speedup, "tflops": tflops, "gbps": gbps, "ceiling": ceiling, "ceiling_share": share}
    return row
