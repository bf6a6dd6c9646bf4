"""Runs a real vLLM engine in a process of its own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch
import triton

from tests.integrations.models import VOCABULARY

SMALL = {
    "dtype": "float16",
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_logprobs": VOCABULARY,
    "kv_cache_memory_bytes": 2**24,
    "gpu_memory_utilization": 0.05,
}
ON_CPU = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}

# A fork saves importing vLLM for each engine, but CUDA does not survive one.
_PROCESSES = multiprocessing.get_context("spawn" if torch.cuda.device_count() else "forkserver")
multiprocessing.set_forkserver_preload([__name__, "vllm.entrypoints.llm", "vllm.v1.worker.gpu.model_runner"])


@dataclass
class Run:
    answers: list[list[int]]
    values: list[list[list[float]]]
    """For each prompt, each answered token's log-probabilities, or from an encoder each token's embedding."""
    counters: dict[str, float]
    pages: int
    late_compiles: list[str]
    """Our kernels that were compiled, or read from Triton's cache, once the engine was ready."""


def run(model, waves, new_tokens, options, variables=None, edit=None):
    """Each wave is a list of prompts, and starts when the last is answered. `edit` is given the loaded model."""
    variables = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(variables or {})}
    return in_a_process(_run, str(model), waves, new_tokens, options, variables, edit)


def in_a_process(function, *arguments):
    with ProcessPoolExecutor(1, _PROCESSES) as process:
        return process.submit(function, *arguments).result()


def _run(model, waves, new_tokens, options, variables, edit):
    os.environ.update(variables)
    from vllm import LLM, SamplingParams
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # which would import vLLM again
    llm = LLM(model, **{"attention_backend": "AUTOTUNE", "disable_log_stats": False, **SMALL, **options})
    if edit:
        llm.apply_model(edit)
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens or 1, logprobs=VOCABULARY, ignore_eos=True)
    answers, values, compiled = [], [], []
    triton.knobs.compilation.listener = lambda *, src, **others: compiled.append(src.fn)
    try:
        for wave in waves:
            prompts = [{"prompt_token_ids": prompt} for prompt in wave]
            if not new_tokens:
                outputs = llm.encode(prompts, pooling_task="token_embed", use_tqdm=False)
                values += [output.outputs.data.tolist() for output in outputs]
                continue
            for (output,) in (request.outputs for request in llm.generate(prompts, sampling, use_tqdm=False)):
                answers.append(list(output.token_ids))
                values.append([[each[token].logprob for token in range(VOCABULARY)] for each in output.logprobs])
        counters = {metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}
        ours = [kernel.__name__ for kernel in compiled if kernel.__module__.startswith("autotune")]
        return Run(answers, values, counters, llm.llm_engine.vllm_config.cache_config.num_gpu_blocks, ours)
    finally:
        llm.llm_engine.engine_core.shutdown()
