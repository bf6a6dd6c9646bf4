"""vLLM's throughput with each attention back end and cache, as ratios to FlashAttention in bf16. Needs vLLM and a GPU.

    python benchmarks/integrations/vllm_throughput.py [--engines FLASH_ATTN:auto,AUTOTUNE:q8_0]
        [--workloads chat,decode]

The model is 8 of Llama 3.1 8B's 32 layers with random weights, and the cache is 14 GiB, about a quarter of what an
80 GB card has left. All else is vLLM's default. Our configs are the shipped ones, unless AUTOTUNE_DB is set.

Three engines at a time take turns, and the best round counts: short steps wait for the host too, whose speed wanders.
Each engine holds 20 GiB meanwhile.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from autotune.integrations.vllm import NAME

ENGINES = ("FLASH_ATTN:auto", f"{NAME}:auto", f"{NAME}:q8_0", f"{NAME}:q4_0", "FLASH_ATTN:fp8", "TRITON_ATTN:auto")
WORKLOADS = {
    "chat": "chat",
    "prompts": "prompts of 16k",
    "decode": "decode at 16k",
    "overflow": "long answers, with more requests than the cache holds",
}
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32064,
    "max_position_embeddings": 32768,
    "rope_theta": 5e5,
}
CACHE_BYTES, AT_ONCE = 14 * 2**30, 3
DOCUMENTS, DOCUMENT_TOKENS = 24, 16_000


class Workloads:
    """Each returns tokens a second, and gives every engine the same requests."""

    def __init__(self, model: str, engine: str) -> None:
        from vllm import LLM

        backend, cache_dtype = engine.split(":")
        options = {"attention_backend": backend, "kv_cache_dtype": cache_dtype, "kv_cache_memory_bytes": CACHE_BYTES}
        # With the cache's size given, the utilization only says how much must be free at the start.
        self._llm = LLM(model, load_format="dummy", skip_tokenizer_init=True, gpu_memory_utilization=0.01, **options)
        self._draw = random.Random(0)

    def measure(self, workload: str) -> float:
        self._draw.seed(workload)
        self._llm.reset_prefix_cache()
        return float(getattr(self, workload)())

    def stop(self) -> None:
        """Or this process would wait for the engine's own at its exit."""
        self._llm.llm_engine.engine_core.shutdown()

    def warm_up(self) -> float:
        """vLLM's own kernels may still compile."""
        return self.chat(requests=40)

    def chat(self, requests: int = 500) -> float:
        answers = [self._varied(160, 500) for _ in range(requests)]
        return sum(answers) / self._seconds([self._prompt(self._varied(800, 8000)) for _ in answers], answers)

    def prompts(self) -> float:
        documents = [self._prompt(DOCUMENT_TOKENS) for _ in range(DOCUMENTS)]
        return DOCUMENTS * DOCUMENT_TOKENS / self._seconds(documents, [1] * DOCUMENTS)

    def decode(self) -> float:
        """From cached prompts, less the time to the first token."""
        documents = [self._prompt(DOCUMENT_TOKENS) for _ in range(DOCUMENTS)]
        first_token = min(self._seconds(documents, [1] * DOCUMENTS) for _ in range(3))
        return DOCUMENTS * 256 / (self._seconds(documents, [257] * DOCUMENTS) - first_token)

    def overflow(self) -> float:
        """1.6 million tokens in the end: what the cache holds in q4_0, and 3.5 times what it holds in bf16."""
        answers = [4000] * 200
        return sum(answers) / self._seconds([self._prompt(4000) for _ in answers], answers)

    def _varied(self, median: int, most: int) -> int:
        return min(int(self._draw.lognormvariate(0, 0.7) * median) + 8, most)

    def _prompt(self, length: int) -> list[int]:
        return self._draw.choices(range(32000), k=length)

    def _seconds(self, prompts: list[list[int]], answers: list[int]) -> float:
        from vllm import SamplingParams

        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        sampling = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False) for n in answers]
        start = time.perf_counter()
        self._llm.generate(requests, sampling, use_tqdm=False)
        return time.perf_counter() - start


_served: list[Workloads] = []
"""The engine, in its own process."""


def _start(model: str, engine: str) -> None:
    _served.append(Workloads(model, engine))


def _measure(workload: str) -> float:
    return _served[0].measure(workload)


def _stop() -> None:
    _served.pop().stop()


@contextlib.contextmanager
def serving(model: str, engine: str) -> Iterator[ProcessPoolExecutor]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (model, engine)) as process:
        try:
            yield process
        finally:
            process.submit(_stop).result()


def race(model: str, engines: list[str], workloads: list[str], rounds: int) -> dict[str, dict[str, float]]:
    rates: dict[str, dict[str, float]] = {engine: {} for engine in engines}
    with contextlib.ExitStack() as stack:
        processes = {engine: stack.enter_context(serving(model, engine)) for engine in engines}
        for warming in [process.submit(_measure, "warm_up") for process in processes.values()]:
            warming.result()
        for name in workloads:
            for _ in range(1 if name == "overflow" else rounds):  # which takes a minute
                for engine, process in processes.items():
                    rate = process.submit(_measure, name).result()
                    rates[engine][name] = max(rates[engine].get(name, 0), rate)
                    print(f"{name}, {engine}: {rate:,.0f}", flush=True)
    return rates


def table(rates: dict[str, dict[str, float]]) -> str:
    baseline = next(iter(rates.values()))
    lines = [f"| tokens a second | {' | '.join(rates)} |", "|---" * (1 + len(rates)) + "|"]
    for name, base in baseline.items():
        cells = (f"{each[name]:,.0f} ({each[name] / base:.2f})" for each in rates.values())
        lines.append(f"| {WORKLOADS[name]} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engines", default=",".join(ENGINES), help="BACKEND:CACHE each; ratios are to the first")
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="of all but the long answers")
    options = parser.parse_args()
    engines, workloads = options.engines.split(","), options.workloads.split(",")
    if unknown := set(workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {', '.join(sorted(unknown))}: use {', '.join(WORKLOADS)}")
    if options.rounds < 1 or any(engine.count(":") != 1 for engine in engines):
        parser.error("--rounds must be positive, and each engine BACKEND:CACHE, such as AUTOTUNE:q8_0")

    rates: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        os.environ.setdefault("AUTOTUNE_DB", str(Path(folder, "empty.db")))
        for first in range(0, len(engines), AT_ONCE):
            rates |= race(folder, engines[first : first + AT_ONCE], workloads, options.rounds)
    print(table(rates))


if __name__ == "__main__":
    main()
