"""Prints every speed target, from what `autotune bench --json` measured and from a few timings of its own.

    autotune bench benchmark --json > benchmark.json
    autotune bench fmha --json > fmha.json
    python benchmarks/attention/targets.py benchmark.json fmha.json

Each figure is the other's time over ours, in one run. With no GPU, the rows that need new timings are left empty.
"""

import argparse
import asyncio
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

import autotune
from autotune.bench.contenders import contenders_of
from autotune.bench.racing import Track, race
from autotune.bench.runner import Runner
from autotune.bench.saved import saved_report
from autotune.cli.output import print_table
from autotune.devices import Gpu, local_gpus, select_gpu
from autotune.ops import AnyOp
from autotune.ops.attention import pytorch_peers
from autotune.ops.attention.refusals import plain_tensors
from autotune.tuning.budget import Budget
from autotune.tuning.rig import local_rigs
from autotune.tuning.sweep import Sweep
from autotune_db import Store
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.registry import FALLBACK
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Config, Json
from autotune_kernels.quant.formats import KV_FORMATS, UNQUANTIZED
from autotune_sweeps import load_workload

Rows = dict[AttentionProblem, Json]


def shape(batch: int, heads: int, kv_heads: int, seqlen: int, head_dim: int, **others: Any) -> AttentionProblem:
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "seqlen": seqlen, "head_dim": head_dim}
    return AttentionProblem.from_fields(sizes | others)


def in_formats(problems: Iterable[AttentionProblem], *formats: str) -> list[AttentionProblem]:
    return [problem.replace(k_quant=name, v_quant=name) for problem in problems for name in formats]


LONG_DECODE = [shape(*sizes, q_len=1, dtype="fp16") for sizes in ((1, 16, 8, 32768, 256), (32, 32, 8, 8192, 128))]
DECODE = [
    *LONG_DECODE,
    *(shape(*sizes, q_len=1, dtype="fp16") for sizes in ((1, 16, 8, 4096, 256), (1, 32, 8, 4096, 128))),
]
PREFILL = [
    *(shape(*sizes) for sizes in ((4, 32, 8, 4096, 128), (1, 16, 8, 4096, 256), (8, 16, 16, 1024, 64))),
    *(shape(*sizes, causal=False) for sizes in ((2, 16, 16, 8192, 128), (4, 32, 32, 4096, 64), (1, 8, 8, 1024, 64))),
    *(shape(batch, 16, 16, *sizes, causal=False) for batch, *sizes in ((128, 128, 64), (128, 512, 32), (32, 512, 512))),
]
WIDEST_PEER_HEAD = 256
HOST_CALLS = 200


class Target(NamedTuple):
    work: str
    ratios: Sequence[float | None]
    """None where a time is missing."""
    lowest: float | None = None
    mean: float | None = None
    note: str = ""
    missing_peers: Sequence[str] = ()

    def cells(self) -> list[str]:
        known = [ratio for ratio in self.ratios if ratio is not None]
        wanted = ", ".join(
            f"{name} ≥ {bound:.2f}" for name, bound in (("mean", self.mean), ("each", self.lowest)) if bound
        )
        if not known:
            return [self.work, wanted, "-", "-", "not measured", self.note]
        mean, lowest = statistics.geometric_mean(known), min(known)
        verdict = "met" if mean >= (self.mean or 0) and lowest >= (self.lowest or 0) else "SHORT"
        if len(known) < len(self.ratios):
            verdict = f"INCOMPLETE: {len(known)} of {len(self.ratios)}"
        elif self.missing_peers:
            verdict = f"INCOMPLETE: no time for {' or '.join(self.missing_peers)}"
        return [self.work, wanted, f"{mean:.3f}", f"{lowest:.3f}", verdict if wanted else "", self.note]


def over(theirs: float | None, own: float | None) -> float | None:
    return theirs / own if theirs and own else None


def our_time(rows: Rows, problem: AttentionProblem) -> float | None:
    return rows[problem]["latency_us"] if problem in rows else None


def against_peers(rows: Rows, problems: Iterable[AttentionProblem], *names: str) -> list[float | None]:
    """Against the fastest of the named peers, or of all."""

    def fastest(problem: AttentionProblem) -> float | None:
        peers = rows[problem]["peers"] if problem in rows else {}
        return min(
            filter(None, (peers[name]["latency_us"] for name in peers if not names or name in names)), default=None
        )

    return [over(fastest(problem), our_time(rows, problem)) for problem in problems]


def missing(rows: Rows, problems: Sequence[AttentionProblem], *names: str) -> list[str]:
    """The named peers that lack a time on a problem that they can run. Without them, "the fastest" flatters us."""
    runnable = [problem for problem in problems if problem.head_dim <= WIDEST_PEER_HEAD]
    return [name for name in names if None in against_peers(rows, runnable, name)]


def against_fastest(
    work: str, rows: Rows, problems: Sequence[AttentionProblem], lowest: float, mean: float | None = None
) -> Target:
    missing_peers = missing(rows, problems, "fa3", "cudnn")
    work = f"{work}, against the fastest 16-bit peer"
    return Target(work, against_peers(rows, problems), lowest, mean, missing_peers=missing_peers)


def decode_targets(rows: Rows, device: str) -> Iterator[Target]:
    yield against_fastest("fp16 decode, four shapes", rows, DECODE, 0.98, 1.10)
    byte_bound, nibble_bound = (1.45, 2.0) if "H200" in device else (1.7, 2.6)
    for name, dtype in itertools.product(("q8_0", "fp8_e4m3", "q4_0"), ("fp16", "bf16")):
        problems = in_formats((problem.replace(dtype=dtype) for problem in LONG_DECODE), name)
        work = f"{name} with {dtype} queries, two long shapes"
        yield against_fastest(work, rows, problems, nibble_bound if name == "q4_0" else byte_bound)
    for name in KV_FORMATS:
        if name != UNQUANTIZED:
            yield against_fastest(f"{name}, four shapes", rows, in_formats(DECODE, name), 1.0)
    groups = in_formats((LONG_DECODE[1].replace(heads=q, kv_heads=kv) for q, kv in ((28, 4), (64, 8))), "q8_0", "q4_0")
    yield against_fastest("q8_0 and q4_0 with 28/4 and 64/8 heads", rows, groups, 1.0)
    contiguous = in_formats(LONG_DECODE, UNQUANTIZED, "q8_0", "q4_0")
    ratios = [over(our_time(rows, problem), our_time(rows, problem.replace(page_size=16))) for problem in contiguous]
    note = " ".join(f"{ratio or 0:.2f}" for ratio in ratios)
    yield Target("pages of 16, two long shapes, against our contiguous cache", ratios, 0.90, note=note)


def prefill_targets(rows: Rows) -> Iterator[Target]:
    yield against_fastest("prefill, nine shapes", rows, PREFILL, 0.88, 1.05)
    ragged = shape(16, 32, 8, 4096, 128, min_seqlen=1, varlen=True)
    yield Target("a ragged batch, against FA3", against_peers(rows, [ragged], "fa3"), 0.90)
    windowed = shape(2, 32, 8, 8192, 128, window=(1023, 0))
    yield Target("a 1024 window at 8k, against FA3", against_peers(rows, [windowed], "fa3"), 0.90)
    for work, plain in (
        ("a 2,505-token prompt", shape(1, 16, 8, 2505, 256)),
        ("512 queries against 32k", shape(1, 16, 8, 32768, 256, q_len=512)),
    ):
        ratios = [
            over(our_time(rows, plain), our_time(rows, problem)) for problem in in_formats([plain], "q8_0", "q4_0")
        ]
        yield Target(f"q8_0 and q4_0, {work}, against our 16-bit cache", ratios, 0.85)
    fmha = load_workload(["fmha"]).problems
    for dtypes, mean in ((("fp16", "int8"), 1.2), (("fp16",), None), (("int8",), None)):
        chosen = [problem for problem in fmha if problem.dtype in dtypes]
        work = f"{len(chosen)} fmha problems in {' and '.join(dtypes)}, against the fastest SDPA back end"
        ratios = against_peers(rows, chosen, "cudnn", "flash", "efficient")
        yield Target(work, ratios, mean=mean, missing_peers=missing(rows, chosen, "cudnn"))


def in_long_cache(problem: AttentionProblem, call: AttentionCall) -> Runner:
    q, *caches = plain_tensors(call)
    k, v = (part.new_empty(problem.batch, LONG_DECODE[0].seqlen, *part.shape[2:]) for part in caches)
    k[:, : problem.seqlen], v[:, : problem.seqlen] = caches
    return Runner(lambda: autotune.flash_attn_with_kvcache(q, k, v, cache_seqlens=call.seqused_k))


def sparse_cache_targets(track: Track | None) -> Iterator[Target]:
    short, window = LONG_DECODE[0].replace(seqlen=500), LONG_DECODE[0].replace(window=(1023, 0))
    just_window = LONG_DECODE[0].replace(seqlen=1024)
    ratios: list[float | None] = [None, None]
    if track:
        own = {"own": [contenders_of(ATTENTION, track.gpu).dispatched]}
        results = race(ATTENTION, {short: {**own, "long": [in_long_cache]}, window: own, just_window: own}, track)
        ratios = [
            over(results[short]["own"].latency_us, results[short]["long"].latency_us),
            over(results[just_window]["own"].latency_us, results[window]["own"].latency_us),
        ]
    yield Target("500 tokens in a 32k cache, against a cache of just those", ratios[:1], 0.75)
    yield Target("a 1024 window at 32k, against a cache of just those", ratios[1:], 0.75)


class PlainAttention:
    """The op as a card other than Hopper has it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(ATTENTION, name)

    def is_legal(self, problem: AttentionProblem, config: Config, target: Any) -> bool:
        return config["variant"] == FALLBACK.name and ATTENTION.is_legal(problem, config, target)

    def space(self, problem: AttentionProblem, target: Any) -> list[Config]:
        return [config for config in ATTENTION.space(problem, target) if config["variant"] == FALLBACK.name]

    def default_configs(self, problem: AttentionProblem, target: Any) -> list[Config]:
        return [config for config in ATTENTION.default_configs(problem, target) if config["variant"] == FALLBACK.name]


def plain_winners(problems: Sequence[AttentionProblem], gpu: Gpu) -> dict[Any, Config]:
    """From a sweep of their own, which stores nothing: an ordinary one spends its trials on the Hopper variant."""
    with local_rigs("attention", [gpu]) as (rig,):
        op = cast(AnyOp, PlainAttention())
        sweep = Sweep(op, gpu, Store(), rig.lanes, dict.fromkeys(problems, 1.0), Budget(retune=True), writes=False)
        asyncio.run(sweep.run())
    if failed := [result for result in sweep.results.values() if result.winner is None]:
        raise SystemExit(f"{ATTENTION.describe(cast(AttentionProblem, failed[0].problem))}: {failed[0].reason}")
    return {problem: result.winner.config for problem, result in sweep.results.items() if result.winner}


def plain_triton_target(track: Track | None) -> Target:
    ratios = []
    if track:
        for problem, config in plain_winners([each for each in PREFILL if each.head_dim <= 256], track.gpu).items():
            plain = contenders_of(ATTENTION, track.gpu).with_config(config)
            contenders = {"plain": [plain], "flash": [pytorch_peers.flash]}
            results = race(ATTENTION, {problem: contenders}, track)[problem]
            ratios.append(over(results["flash"].latency_us, results["plain"].latency_us))
    note = f"the {len(ratios)} shapes that flash runs: " + " ".join(f"{ratio or 0:.2f}" for ratio in ratios)
    return Target("prefill in plain Triton, against SDPA's flash", ratios, mean=1.4, note=note if ratios else "")


def host_bursts(calls: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    """The µs to issue one call, in bursts that alternate. The kernels are too short to hold it up."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, samples, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(HOST_CALLS):
                call()
            own.append((time.perf_counter() - start) * 1e6 / HOST_CALLS)
    return samples


def host_targets(track: Track | None) -> Iterator[Target]:
    if not track:
        yield Target("host time of a warm one-kernel call, against SDPA's", [], 1.0)
        return
    q, k, v = torch.randn(3, 1, 32, 8, 64, dtype=torch.float16, device=track.device)
    step, lengths = q[:, :1], torch.full((1,), 32, dtype=torch.int32, device=track.device)
    q_t, k_t, v_t, step_t = (tensor.transpose(1, 2) for tensor in (q, k, v, step))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    pairs = {
        "flash_attn_func": (lambda: autotune.flash_attn_func(q, k, v), lambda: sdpa(q_t, k_t, v_t)),
        "scaled_dot_product_attention": (
            lambda: autotune.scaled_dot_product_attention(q_t, k_t, v_t),
            lambda: sdpa(q_t, k_t, v_t),
        ),
        "flash_attn_with_kvcache": (
            lambda: autotune.flash_attn_with_kvcache(step, k, v, cache_seqlens=lengths, num_splits=1),
            lambda: sdpa(step_t, k_t, v_t),
        ),
    }
    for name, pair in pairs.items():
        bursts = host_bursts(pair, rounds=101)
        # The host's speed drifts by more than the two differ, so each burst is compared with its neighbour.
        ratio = statistics.median(theirs / own for own, theirs in zip(*bursts, strict=True))
        own, theirs = map(statistics.median, bursts)
        yield Target(f"host time of a warm {name}, against SDPA's", [ratio], 1.0, note=f"{own:.1f} and {theirs:.1f} µs")
    scales = itertools.count(1.0)  # a new scale is a new signature, as a new length is
    (bursts_of_new,) = host_bursts([lambda: autotune.flash_attn_func(q, k, v, softmax_scale=1 / next(scales))], 5)
    cold = statistics.median(bursts_of_new)
    yield Target("host time of a call with a new signature, against SDPA's", [theirs / cold], note=f"{cold:.0f} µs")


def memory_target(rows: Rows) -> Target:
    extra = [row["extra_bytes"] or 0 for problem, row in rows.items() if problem.phase == "decode"]
    return Target("decode: extra memory", [], note=f"at most {max(extra, default=0) / 2**20:.1f} MiB")


def read_reports(paths: Sequence[Path]) -> tuple[str, Rows]:
    """The card, and the rows of all the reports."""
    devices, rows = set(), {}
    for path in paths:
        try:
            with saved_report(path) as report:
                devices.add(str(report["device"]))
                rows |= {AttentionProblem.from_fields(row["problem"]): row for row in report["rows"]}
        except InvalidInputError as error:
            raise SystemExit(str(error)) from None
    if len(devices) > 1:
        raise SystemExit(f"the reports are from different cards: {', '.join(sorted(devices))}")
    return devices.pop(), rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path, help="what `autotune bench --json` printed")
    device, rows = read_reports(parser.parse_args().reports)
    track = Track.on_card(select_gpu(None), rounds=15) if local_gpus() else None
    with torch.no_grad():
        targets = [
            *decode_targets(rows, device),
            *sparse_cache_targets(track),
            *host_targets(track),
            memory_target(rows),
            plain_triton_target(track),
            *prefill_targets(rows),
        ]
    header = ("work", "target", "geometric mean", "lowest", "verdict", "")
    print_table(header, (target.cells() for target in targets), numeric=header[2:4], title=device)


if __name__ == "__main__":
    main()
