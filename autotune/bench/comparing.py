"""From problems to rows of results: who races whom, and what their times come to."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from autotune import lookup
from autotune.bench import fa3, ours, pytorch_peers
from autotune.bench.contender import Binder
from autotune.bench.racing import Result, Track, held_bytes, race, reason_for
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import AutotuneError
from autotune_kernels.op import Json
from autotune_kernels.quant.formats import UNQUANTIZED

Peers = Mapping[str, Sequence[Binder]]

_OURS, _DEFAULT = "autotune", "default"
_MATMUL_SIZE = 8192
_READ_L2_MULTIPLE = 20


@dataclass(frozen=True)
class Ceilings:
    matmul_tflops: float
    read_gbps: float


def peers_named(names: Sequence[str]) -> Peers:
    return {name: fa3.forms() if name == "fa3" else [getattr(pytorch_peers, name)] for name in names}


def measure_ceilings(track: Track, matmul_size: int = _MATMUL_SIZE) -> Ceilings:
    """What PyTorch reaches on a large bf16 matmul, and on a sum over far more than the L2 cache holds."""
    a, b = torch.randn(2, matmul_size, matmul_size, dtype=torch.bfloat16, device=track.device)
    numbers = torch.randn(_READ_L2_MULTIPLE * track.l2_bytes // 4, device=track.device)
    (matmul_us, _), (read_us, _) = track.time([[lambda: a @ b.T], [numbers.sum]])
    return Ceilings(2 * matmul_size**3 / matmul_us / 1e6, numbers.nbytes / read_us / 1e3)


def peers_problem(problem: AttentionProblem) -> AttentionProblem:
    """The same shape as the peers take it: 16 bits, and a contiguous cache. A step keeps its pages, and fp8."""
    if problem.is_step:
        is_fp8 = problem.k_quant == problem.v_quant == "fp8_e4m3"
        return problem if is_fp8 else problem.replace(k_quant=UNQUANTIZED, v_quant=UNQUANTIZED)
    dtype = "fp16" if problem.dtype == "int8" else problem.dtype
    is_packed = problem.varlen and (problem.min_seqlen is not None or problem.q_len != problem.seqlen)
    return problem.replace(
        dtype=dtype, k_quant=UNQUANTIZED, v_quant=UNQUANTIZED, page_size=None, interleaved=False, varlen=is_packed
    )


def compare(problems: Sequence[AttentionProblem], peers: Peers, track: Track, ceilings: Ceilings) -> Iterator[Json]:
    """One row for each problem. Those of one shape are timed in one run with that shape's peers, memory allowing."""
    shapes: dict[AttentionProblem, list[AttentionProblem]] = {}
    for problem in problems:
        shapes.setdefault(peers_problem(problem), []).append(problem)
    for shape, alike in shapes.items():
        together = max(1, track.free_bytes // (4 * held_bytes(shape)))
        for start in range(0, len(alike), together):
            yield from _compare_shape(shape, alike[start : start + together], peers, track, ceilings)


def _compare_shape(
    shape: AttentionProblem, problems: Sequence[AttentionProblem], peers: Peers, track: Track, ceilings: Ceilings
) -> list[Json]:
    lineup: dict[AttentionProblem, dict[str, Sequence[Binder]]] = {shape: dict(peers)} if peers else {}
    choices = {}
    for problem in problems:
        own = lineup.setdefault(problem, {})
        own[_OURS] = [ours.dispatched]
        try:
            choices[problem] = choice = ours.dispatchers_choice(problem, track.gpu)
            if (default := ours.default_config(problem, track.gpu)) != choice.config:
                own[_DEFAULT] = [ours.with_config(default, track.gpu)]
        except AutotuneError:
            continue  # the public function fails too, and gives the row its reason
    try:
        results = race(lineup, track)
    except torch.OutOfMemoryError as error:
        failed = Result(reason=reason_for(error))
        results = {problem: dict.fromkeys(contenders, failed) for problem, contenders in lineup.items()}
    theirs = {name: results[shape][name] for name in peers}
    return [_row(problem, choices.get(problem), results[problem], theirs, ceilings) for problem in problems]


def _row(
    problem: AttentionProblem,
    choice: lookup.Choice | None,
    own: Mapping[str, Result],
    peers: Mapping[str, Result],
    ceilings: Ceilings,
) -> Json:
    times = {name: result.latency_us for name, result in peers.items() if result.latency_us}
    fastest = min(times, key=times.__getitem__, default=None)
    row: Json = {
        "problem": problem.all_fields(),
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
        tflops, gbps = ATTENTION.flops(problem) / latency_us / 1e6, ATTENTION.bytes_moved(problem) / latency_us / 1e3
        share, ceiling = max((tflops / ceilings.matmul_tflops, "matmul"), (gbps / ceilings.read_gbps, "read"))
        speedup = times[fastest] / latency_us if fastest else None
        row |= {"speedup": speedup, "tflops": tflops, "gbps": gbps, "ceiling": ceiling, "ceiling_share": share}
    return row
