"""How long a cold sweep of an expert layer takes, and what its file gains in vLLM. Needs vLLM and a GPU.

    python benchmarks/integrations/vllm_moe.py [--layers qwen3-30b-tp2,deepseek-v3-tp8] [--keep FOLDER]

Each layer is swept with an empty database and Triton cache, and exported. vLLM's own lookup then reads the file, and
its whole `fused_experts` is timed with that config and with the one that it would take without the file. The weights
and routings are new, and not the sweep's. Even routing is what vLLM's tuner uses. Ratios are vLLM's time over ours.
Where both have the same config, the ratio shows the noise, and counts as 1 in the summary.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from autotune.ops.vllm_moe.problem import TOKEN_COUNTS, MoeProblem
from autotune_kernels.op import Config

LAYERS = {
    # On an H100 80GB HBM3 and on an H200, vLLM ships a file for the first and for one in fp8_block, and for no other.
    "qwen3-30b-tp2": {"experts": 128, "intermediate": 384, "hidden": 2048, "top_k": 8, "dtype": "bf16"},
    "qwen3-next-tp2": {"experts": 512, "intermediate": 256, "hidden": 2048, "top_k": 10, "dtype": "fp8_block"},
    "deepseek-v3-tp8": {"experts": 256, "intermediate": 256, "hidden": 7168, "top_k": 8, "dtype": "fp8_block"},
    "olmoe": {"experts": 64, "intermediate": 1024, "hidden": 2048, "top_k": 8, "dtype": "bf16"},
    "glm-4.5-air": {"experts": 128, "intermediate": 1408, "hidden": 4096, "top_k": 8, "dtype": "fp8"},
}
SKEWS = {"even": 0.0, "skewed": 0.5}
ROUTINGS = 16
WEIGHT_BYTES = 2**31
"""Of all the copies of a layer, so that few of a call's weights are left in the L2 cache from earlier calls."""
SECONDS_ALLOWED, WORST_ALLOWED = 300, 1 / 1.02


class Row(NamedTuple):
    tokens: int
    theirs_us: float
    ratios: dict[str, float]
    is_same_config: bool


def tune(fields: dict[str, Any], folder: Path, flags: Sequence[str]) -> float:
    """Leaves the file in `folder / "configs"`, and returns the sweep's seconds."""
    folder.mkdir(parents=True)
    variables = os.environ | {"AUTOTUNE_DB": str(folder / "moe.db"), "TRITON_CACHE_DIR": str(folder / "triton")}

    def autotune(*arguments: str) -> None:
        subprocess.run([sys.executable, "-m", "autotune", *arguments], env=variables, stdout=sys.stderr, check=True)

    start = time.monotonic()
    autotune("sweep", "--op=vllm-moe", "--require-gpu", *(f"--set={k}={v}" for k, v in fields.items()), *flags)
    seconds = time.monotonic() - start
    autotune("db", "export", str(folder / "configs"), "--format=vllm")
    return seconds


class Layer:
    """vLLM's own function on copies of one layer."""

    def __init__(self, problem: MoeProblem) -> None:
        from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

        from autotune.ops.vllm_moe.inputs import make_inputs

        self.problem, experts = problem, slice(problem.experts)
        self._block_shape = [problem.block] * 2 if problem.block else None
        self._copies = []
        for seed in range(1, 2 + WEIGHT_BYTES // (problem.experts * problem.expert_weights * problem.itemsize)):
            inputs = make_inputs(problem, "cuda", seed)
            quantization = None
            if problem.is_fp8:
                scales = (each.weight_scales[experts] for each in (inputs.up, inputs.down))
                quantization = fp8_w8a8_moe_quant_config(*scales, block_shape=self._block_shape)
            self._copies.append((inputs.up.weights[experts], inputs.down.weights[experts], quantization))

    def looked_up(self, folder: Path | None) -> tuple[dict[int, Config], bool]:
        """vLLM's config at each count with this folder of tuned files, and whether it found a file."""
        from vllm.model_executor.layers.fused_moe import fused_moe

        os.environ.pop("VLLM_TUNED_CONFIG_FOLDER", None)
        os.environ.update({"VLLM_TUNED_CONFIG_FOLDER": str(folder)} if folder else {})
        fused_moe.get_moe_configs.cache_clear()
        (up, down, _), dtype = self._copies[0], "fp8_w8a8" if self.problem.is_fp8 else None
        configs = {
            tokens: fused_moe.try_get_optimal_moe_config(
                up.shape, down.shape, self.problem.top_k, dtype, tokens, self._block_shape
            )
            for tokens in TOKEN_COUNTS
        }
        return configs, fused_moe.has_configured_moe_config(down.shape, dtype, 1, self._block_shape)

    def calls(self, tokens: int, skew: float, config: Config) -> list[Callable[[], Any]]:
        """The same inputs for any config."""
        import torch
        from vllm.model_executor.layers.fused_moe import fused_moe, override_config

        from autotune.ops.vllm_moe.inputs import router_logits

        generator = torch.Generator("cuda").manual_seed(tokens)

        def routed(up: torch.Tensor, down: torch.Tensor, quantization: Any) -> Callable[[], Any]:
            chosen = router_logits(tokens, self.problem.experts, skew, generator).topk(self.problem.top_k)
            weights, ids = chosen.values.softmax(-1), chosen.indices.int()

            def call() -> torch.Tensor:
                with override_config(config):
                    return fused_moe.fused_experts(hidden, up, down, weights, ids, quant_config=quantization)

            return call

        with torch.device("cuda"):
            hidden = torch.randn(tokens, self.problem.hidden, dtype=torch.bfloat16, generator=generator)
            return [routed(*self._copies[number % len(self._copies)]) for number in range(ROUTINGS)]


def compare(fields: dict[str, Any], folder: Path) -> tuple[list[Row], bool]:
    """Also whether vLLM has a file of its own."""
    from autotune.ops.vllm_moe.space import as_launched
    from autotune.tuning.timing import are_precise, time_together

    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    layer = Layer(MoeProblem.from_fields(fields | {"tokens": 1}))
    (theirs, is_shipped), (ours, _) = layer.looked_up(None), layer.looked_up(folder / "configs")
    (file,) = (folder / "configs").glob("E=*.json")
    written = json.loads(file.read_text())
    if any(config != written[str(tokens)] for tokens, config in ours.items()):
        raise SystemExit(f"vLLM did not load {file}")
    rows = []
    for tokens in TOKEN_COUNTS:
        timings = {}
        for name, skew in SKEWS.items():
            contenders = [layer.calls(tokens, skew, each[tokens]) for each in (theirs, ours)]
            expected, actual = (calls[0]().float() for calls in contenders)
            if not (actual - expected).norm() <= 0.02 * expected.norm():
                raise SystemExit(f"at {tokens} tokens, our config's result is not that of vLLM's")
            timings[name] = [timing.latency_us for timing in time_together(contenders, until=are_precise)]
        ratios = {name: their_time / our_time for name, (their_time, our_time) in timings.items()}
        rows.append(Row(tokens, timings["even"][0], ratios, as_launched(layer.problem, theirs[tokens]) == ours[tokens]))
    return rows, is_shipped


def report(name: str, seconds: float, rows: Sequence[Row], is_shipped: bool) -> str:
    def verdict(is_met: bool) -> str:
        return "met" if is_met else "SHORT"

    lines = [
        f"{name}, against vLLM's {'shipped file' if is_shipped else 'defaults'}",
        f"| tokens | vLLM, µs | {' | '.join(SKEWS)} | config |",
        "|---" * (3 + len(SKEWS)) + "|",
    ]
    for row in rows:
        ratios = " | ".join(f"{ratio:.3f}" for ratio in row.ratios.values())
        lines.append(
            f"| {row.tokens} | {row.theirs_us:,.1f} | {ratios} | {'the same' if row.is_same_config else 'ours'} |"
        )
    lines.append(f"tuned in {seconds:.0f} s: {verdict(seconds < SECONDS_ALLOWED)}")
    for routing in SKEWS:
        each = [1.0 if row.is_same_config else row.ratios[routing] for row in rows]
        mean, worst = statistics.geometric_mean(each), min(each)
        figures = f"{mean:.3f} on average, from {worst:.3f} to {max(each):.3f}"
        lines.append(f"{routing} routing: {figures}: {verdict(mean >= 1 and worst >= WORST_ALLOWED)}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", default=",".join(LAYERS))
    parser.add_argument("--keep", type=Path, help="a new folder for each layer's database, Triton cache and file")
    parser.add_argument("--trials", type=int, help="for each count, in place of the sweep's default budget")
    options = parser.parse_args()
    if unknown := set(names := options.layers.split(",")) - set(LAYERS):
        parser.error(f"unknown layer {', '.join(sorted(unknown))}: use {', '.join(LAYERS)}")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists, and a sweep must start cold: name a new folder")

    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(options.keep or scratch, name).absolute() for name in names}
        flags = [f"--trials={options.trials}"] if options.trials else []
        seconds = {name: tune(LAYERS[name], folder, flags) for name, folder in folders.items()}
        for name, folder in folders.items():  # only now does this process take the GPU
            print(report(name, seconds[name], *compare(LAYERS[name], folder)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
