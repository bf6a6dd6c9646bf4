"""Compiles all that a layer can need, by making a step of each bucket on one token. Imports nothing of vLLM.

`autotune.warmup` would not do: some binaries depend on the pool's strides, which a workload does not give.
"""

import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
import triton

import autotune
from autotune import recording
from autotune.api.append import append_rotated, is_rotated, rotate
from autotune.dispatch import runs_kernels
from autotune.integrations.vllm.attention import Layer, Step, encoder_length_bucket
from autotune_kernels.arithmetic import ceil_div, next_power_of_two
from autotune_kernels.attention.problem import AttentionProblem

_INTERPRETED_GPU = "sm86"


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that a step may hold."""

    sequences: int
    tokens: int
    context: int


class Warmup:
    def __init__(self) -> None:
        self.sources: dict[AttentionProblem, str] = {}
        """Where the config of each problem so far came from."""
        self._done: set[Hashable] = set()

    def run(self, layer: Layer, causal: bool, page_size: int | None, limits: Limits, device: torch.device) -> None:
        """`page_size` is None for an encoder's layer. One like an earlier layer costs nothing."""
        q_len = min(limits.tokens, limits.context)
        largest = layer.problem(causal, page_size=page_size, batch=limits.sequences, q_len=q_len, seqlen=limits.context)
        if (kind := (largest, None if layer.sinks is None else layer.sinks.dtype, device)) in self._done:
            return
        self._done.add(kind)
        by_config: dict[str, list[AttentionProblem]] = {}
        for problem in largest.buckets_up_to() if page_size else _encoder_buckets(largest):
            choice = autotune.best_config(gpu=_gpu_name(device), **problem.to_json())
            self.sources[problem] = choice.source
            by_config.setdefault(str(choice.config), []).append(problem)
        if triton.knobs.runtime.interpret and runs_kernels(device):
            return  # the interpreter compiles nothing, and takes seconds for a call
        calls = _Calls(layer, causal, page_size, limits, device)
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

        def make_calls(problems: list[AttentionProblem]) -> None:
            if stream is not None:  # for good: going back to a new thread's GPU 0 would make a context there
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            with torch.inference_mode():
                for problem in problems:
                    (calls.step if page_size else calls.encoding)(problem)

        # Most of Triton's compiling runs without the GIL. A config's problems share binaries, so they share a thread.
        with recording.paused(), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            list(threads.map(make_calls, by_config.values()))


class _Calls:
    """On a pool of their own: vLLM's may not exist yet."""

    def __init__(self, layer: Layer, causal: bool, page_size: int | None, limits: Limits, device: torch.device) -> None:
        self._layer, self._causal, self._limits, self._device = layer, causal, limits, device
        layout = layer.layout
        self._q, self._out, self._k, self._v = (
            torch.zeros(limits.tokens, heads, dim, dtype=layer.dtype, device=device)
            for heads in (layer.heads, layer.kv_heads)
            for dim in (layout.head_dim, layout.v_head_dim)
        )
        self._no_slots = torch.full((limits.tokens,), -1, dtype=torch.int64, device=device)
        self._page_size = page_size or 1
        pool = torch.zeros(2, layer.kv_heads, self._page_size, layout.token_bytes, dtype=torch.uint8, device=device)
        scale = torch.ones((), dtype=torch.float32, device=device)
        self._caches = layout.views(pool, layer.dtype, (scale, scale))
        if page_size:  # a drafter may append with no queries, and a layer that shares a cache has only queries
            append_rotated(*self._caches, self._k, self._v, self._no_slots, None)
            if is_rotated(layout.formats[0]):
                rotate(self._q)

    def step(self, problem: AttentionProblem) -> None:
        step = self._one_token(problem, min(problem.q_len, self._limits.tokens))
        self._layer.attend(self._q, self._k, self._v, self._caches, step, self._out)

    def encoding(self, problem: AttentionProblem) -> None:
        # More tokens than the longest sequence has may need one more launch.
        for tokens in {min(problem.q_len, self._limits.tokens), self._limits.tokens}:
            self._layer.encode(self._q, self._k, self._v, self._one_token(problem, tokens), self._out)

    def _one_token(self, problem: AttentionProblem, tokens: int) -> Step:
        """The bounds and the shapes are the problem's, but all sequences after the first are empty."""
        starts = torch.arange(problem.batch + 1, dtype=torch.int32, device=self._device).clamp(max=1)
        table = starts.new_zeros(1, ceil_div(problem.seqlen, self._page_size) if problem.is_step else 1)
        return Step(
            num_actual_tokens=tokens,
            max_query_len=problem.q_len,
            max_seq_len=problem.seqlen,
            query_start_loc=starts,
            seq_lens=starts.diff(),
            block_table=table.expand(problem.batch, -1),
            slot_mapping=self._no_slots[:tokens],
            causal=self._causal,
        )


def _encoder_buckets(largest: AttentionProblem) -> list[AttentionProblem]:
    def up_to(bucket: Callable[[int], int], size: int) -> list[int]:
        return sorted({bucket(min(2**exponent, size)) for exponent in range(size.bit_length() + 1)})

    return [
        largest.replace(batch=batch, q_len=length, seqlen=length)
        for batch in up_to(next_power_of_two, largest.batch)
        for length in up_to(encoder_length_bucket, largest.q_len)
    ]


def _gpu_name(device: torch.device) -> int | str:
    if device.type != "cuda":
        return _INTERPRETED_GPU
    return torch.cuda.current_device() if device.index is None else device.index
