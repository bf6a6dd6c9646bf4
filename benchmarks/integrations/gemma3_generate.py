"""Tokens a second and cache memory of a Gemma 3 12B-shaped model: quantized caches against SDPA with a 16-bit one.

    autotune sweep gemma3-12b && python benchmarks/integrations/gemma3_generate.py

The weights are random, so nothing is downloaded. Each figure is the median of rounds of `generate`, in which the
contenders take turns, after one round that warms up.
"""

import argparse
import contextlib
import statistics
import time
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, DynamicCache, Gemma3TextConfig

import autotune
from autotune.transformers import QuantizedCache

BASELINE = "sdpa"
CONTENDERS = (BASELINE, "q8_0", "q4_0")
GEMMA3_12B = {
    "vocab_size": 262208,
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "sliding_window": 1024,
    "eos_token_id": None,
}
NARROW = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
TINY = {**NARROW, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "sliding_window": 16}


class Run(NamedTuple):
    prompt_rate: float
    generation_rate: float
    cache_bytes: int


class Stopwatch:
    """A streamer. `generate` hands it the prompt and then each token, on the host, so the device has finished it."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def random_model(device: str, layers: int, **changes: Any) -> Any:
    torch.manual_seed(0)
    config = Gemma3TextConfig(**(GEMMA3_12B | changes), num_hidden_layers=layers)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def run(model: Any, contender: str, prompt_tokens: int, chunk: int | None, new_tokens: int) -> Run:
    is_baseline = contender == BASELINE
    model.set_attn_implementation("sdpa" if is_baseline else "autotune")
    cache = DynamicCache(config=model.config) if is_baseline else QuantizedCache(model.config, contender)
    ids = torch.randint(3, model.config.vocab_size, (1, prompt_tokens), device=model.device)
    stopwatch = Stopwatch()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new_tokens,
        do_sample=False,
        prefill_chunk_size=chunk,
        streamer=stopwatch,
        past_key_values=cache,
    )
    start, first, last = stopwatch.times[0], stopwatch.times[1], stopwatch.times[-1]
    cache_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    return Run(prompt_tokens / (first - start), (new_tokens - 1) / (last - first), cache_bytes)


def compare(model: Any, prompt_tokens: int, chunk: int | None, new_tokens: int, rounds: int) -> None:
    runs: dict[str, list[Run]] = {contender: [] for contender in CONTENDERS}
    for turn in range(rounds + 1):
        for place in range(len(CONTENDERS)):
            contender = CONTENDERS[(turn + place) % len(CONTENDERS)]
            runs[contender].append(run(model, contender, prompt_tokens, chunk, new_tokens))
    medians = {name: Run(*map(statistics.median, zip(*results[1:], strict=True))) for name, results in runs.items()}
    base = medians[BASELINE]
    for name, result in medians.items():
        print(
            f"| {prompt_tokens} | {chunk or 'whole'} | {name} "
            f"| {result.prompt_rate:,.0f} ({result.prompt_rate / base.prompt_rate:.2f}) "
            f"| {result.generation_rate:.1f} ({result.generation_rate / base.generation_rate:.2f}) "
            f"| {result.cache_bytes / 2**20:.1f} ({result.cache_bytes / base.cache_bytes:.1%}) |",
            flush=True,
        )


def report_full_depth(model: Any, prompt_tokens: int, chunk: int) -> None:
    """The model is narrow but for its attention, so that what it allocates is the cache and attention's own tensors."""
    is_gpu = model.device.type == "cuda"
    for contender in CONTENDERS[1:]:
        if is_gpu:
            torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() if is_gpu else 0
        cache_bytes = run(model, contender, prompt_tokens, chunk, new_tokens=2).cache_bytes
        peak = f"{(torch.cuda.max_memory_allocated() - before) / 2**30:.3f} GiB" if is_gpu else "not measured"
        print(
            f"{model.config.num_hidden_layers} layers, {prompt_tokens} tokens, {contender}: "
            f"cache {cache_bytes / 2**30:.3f} GiB, peak with scratch {peak}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=6, help="five of each six are sliding; the real model has 48")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--cudnn", action="store_true", help="let SDPA use cuDNN, which builds a plan for each length")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try the script without a GPU")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not options.tiny:
        parser.error("this needs an NVIDIA GPU, or --tiny")
    short, long, chunk, sizes = (25, 96, 32, TINY) if options.tiny else (2505, 32768, 512, {})

    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}, {options.layers} layers\n")
    print("| prompt | chunks | cache | prompt tokens/s | generated tokens/s | cache MiB |\n|---|---|---|---|---|---|")
    model = random_model(device, options.layers, **sizes)
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with contextlib.nullcontext() if options.cudnn else sdpa_kernel(backends):
        for prompt_tokens, chunk_tokens in ((short, None), (short, chunk), (long, chunk)):
            compare(model, prompt_tokens, chunk_tokens, options.new_tokens, options.rounds)
    print(f"\ncalls by source: {autotune.stats()}", flush=True)
    report_full_depth(random_model(device, 48, **(NARROW | sizes)), long, chunk)


if __name__ == "__main__":
    main()
