"""Compiles all that a layer can need, by making a step of each bucket on one token. Imports nothing of vLLM.

`autotune.warmup` would not do: some binaries depend on the pool's strides, which a workload does not give.
"""

import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import triton

import autotune
from autotune import recording
from autotune.api.append import append_rotated, is_rotated, rotate
from autotune.dispatch import runs_kernels
from autotune.integrations.vllm.attention import Layer, Step, packed_length_bucket
from autotune.integrations.vllm.latent import KEY_MULTIPLE, LatentLayer, Pass, keys_at_once
from autotune_kernels.arithmetic import ceil_div, next_power_of_two
from autotune_kernels.attention.problem import AttentionProblem

_INTERPRETED_GPU = "sm86"

_Caller = Callable[[AttentionProblem], None]


class Limits(NamedTuple):
    """The most that a step may hold."""

    sequences: int
    tokens: int
    context: int

    def largest(self, layer: Layer, causal: bool, page_size: int | None) -> AttentionProblem:
        q_len = min(self.tokens, self.context)
        return layer.problem(causal, page_size=page_size, batch=self.sequences, q_len=q_len, seqlen=self.context)


class Warmup:
    def __init__(self) -> None:
        self.sources: dict[AttentionProblem, str] = {}
        """Where the config of each problem so far came from."""
        self._done: set[Hashable] = set()

    def run(self, layer: Layer, causal: bool, page_size: int | None, limits: Limits, device: torch.device) -> None:
        """`page_size` is None for an encoder's layer. One like an earlier layer costs nothing."""
        largest = limits.largest(layer, causal, page_size)
        if not self._is_new((largest, None if layer.sinks is None else layer.sinks.dtype, device)):
            return

        def caller() -> _Caller:
            calls = _Calls(layer, page_size, limits.tokens, device)
            if page_size:
                calls.append_and_rotate_apart()
            return calls.step if page_size else calls.encoding

        self._compile(largest.buckets_up_to() if page_size else _encoder_buckets(largest), caller, device)

    def run_latent(
        self, layer: LatentLayer, page_size: int, most_absorbed: int, limits: Limits, device: torch.device
    ) -> None:
        absorbed = limits._replace(tokens=min(limits.tokens, most_absorbed))
        largest = absorbed.largest(layer.absorbed, True, page_size)
        if not self._is_new((largest, layer.head_dim, layer.v_head_dim, device)):
            return
        problems = largest.buckets_up_to()
        if min(limits.tokens, limits.context) > most_absorbed:
            problems += _decompressed_buckets(layer.decompressed, most_absorbed, limits)
        self._compile(problems, lambda: _LatentCalls(layer, page_size, absorbed.tokens, limits, device).step, device)

    def _is_new(self, kind: Hashable) -> bool:
        is_new = kind not in self._done
        self._done.add(kind)
        return is_new

    def _compile(self, problems: list[AttentionProblem], caller: Callable[[], _Caller], device: torch.device) -> None:
        by_config: dict[Hashable, list[AttentionProblem]] = {}
        for problem in problems:
            choice = autotune.best_config(gpu=_gpu_name(device), **problem.to_json())
            self.sources[problem] = choice.source
            # An MLA kernel has a binary for each count of queries.
            binaries = str(choice.config), problem.causal, problem.latent and problem.q_len
            by_config.setdefault(binaries, []).append(problem)
        if triton.knobs.runtime.interpret and runs_kernels(device):
            return  # the interpreter compiles nothing, and takes seconds for a call
        call = caller()
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

        def make_calls(problems: list[AttentionProblem]) -> None:
            if stream is not None:  # for good: going back to a new thread's GPU 0 would make a context there
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            with torch.inference_mode():
                for problem in problems:
                    call(problem)

        # Most of Triton's compiling runs without the GIL. A config's problems share binaries, so they share a thread.
        with recording.paused(), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            list(threads.map(make_calls, by_config.values()))


class _Calls:
    """On a pool of their own: vLLM's may not exist yet."""

    def __init__(self, layer: Layer, page_size: int | None, tokens: int, device: torch.device) -> None:
        self._layer, self._tokens, self._device = layer, tokens, device
        layout = layer.layout
        self._q, self._out, self.k, self.v = (
            torch.zeros(tokens, heads, dim, dtype=layer.dtype, device=device)
            for heads in (layer.heads, layer.kv_heads)
            for dim in (layout.head_dim, layout.v_head_dim)
        )
        self.no_slots = torch.full((tokens,), -1, dtype=torch.int64, device=device)
        self._page_size = page_size or 1
        pool = torch.zeros(2, layer.kv_heads, self._page_size, layout.token_bytes, dtype=torch.uint8, device=device)
        scale = torch.ones((), dtype=torch.float32, device=device)
        self.caches = layout.views(pool, layer.dtype, (scale, scale))

    def append_and_rotate_apart(self) -> None:
        """A drafter may append with no queries, and a layer that shares a cache has only queries."""
        append_rotated(*self.caches, self.k, self.v, self.no_slots, None)
        if is_rotated(self._layer.layout.formats[0]):
            rotate(self._q)

    def step(self, problem: AttentionProblem) -> None:
        step = self._one_token(problem, min(problem.q_len, self._tokens))
        self._layer.attend(self._q, self.k, self.v, self.caches, step, self._out)

    def reading(self, problem: AttentionProblem) -> None:
        step = self._one_token(problem, min(problem.q_len, self._tokens))
        self._layer.attend(self._q, None, None, self.caches, step, self._out)

    def encoding(self, problem: AttentionProblem) -> None:
        # More tokens than the longest sequence has may need one more launch.
        for tokens in {min(problem.q_len, self._tokens), self._tokens}:
            self._layer.encode(self._q, self.k, self.v, self._one_token(problem, tokens), self._out)

    def _one_token(self, problem: AttentionProblem, tokens: int) -> Step:
        """The bounds and the shapes are the problem's, but all sequences after the first are empty."""
        starts = _one_token_starts(problem.batch, self._device)
        table = starts.new_zeros(1, ceil_div(problem.seqlen, self._page_size) if problem.is_step else 1)
        return Step(
            num_actual_tokens=tokens,
            max_query_len=problem.q_len,
            max_seq_len=problem.seqlen,
            query_start_loc=starts,
            seq_lens=starts.diff(),
            block_table=table.expand(problem.batch, -1),
            slot_mapping=self.no_slots[:tokens],
            causal=problem.causal,
        )


class _LatentCalls:
    def __init__(
        self, layer: LatentLayer, page_size: int, most_absorbed: int, limits: Limits, device: torch.device
    ) -> None:
        self._layer, self._has_passes = layer, limits.context > keys_at_once(*limits)
        self._absorbed = own = _Calls(layer.absorbed, page_size, most_absorbed, device)
        layer.append(own.v, own.k[..., layer.rank :], own.caches, own.no_slots)
        self._places, heads = own.no_slots.new_zeros(KEY_MULTIPLE), layer.absorbed.heads
        rows = layer.read(own.caches[0], self._places, self._places)
        self._kv = layer.heads_of(rows.new_zeros(len(rows), heads * layer.projected_dim), rows[..., layer.rank :])
        self._q, self._out = (rows.new_zeros(limits.tokens, heads, dim) for dim in (layer.head_dim, layer.v_head_dim))

    def step(self, problem: AttentionProblem) -> None:
        if problem.latent:
            self._absorbed.reading(problem)
            return
        starts = _one_token_starts(problem.batch, self._q.device)
        part = Pass(self._places, self._places, starts, starts, problem.q_len, problem.seqlen, problem.causal)
        longest = min(problem.q_len, len(self._q))
        calls = {(longest, False), (len(self._q), False)} if problem.causal else set()
        if self._has_passes and problem.batch == 1:
            # Triton makes two binaries, by whether 16 divides the tokens, which are the log-sum-exp's stride.
            calls |= {(longest // 16 * 16 - fewer, True) for fewer in (0, 1)}
        for tokens, return_lse in calls:
            self._layer.attend_packed(self._q[:tokens], *self._kv, part, self._out[:tokens], return_lse)


def _one_token_starts(batch: int, device: torch.device) -> torch.Tensor:
    return torch.arange(batch + 1, dtype=torch.int32, device=device).clamp(max=1)


def _up_to(bucket: Callable[[int], int], size: int) -> list[int]:
    return sorted({bucket(min(2**exponent, size)) for exponent in range(size.bit_length() + 1)})


def _encoder_buckets(largest: AttentionProblem) -> list[AttentionProblem]:
    return [
        largest.replace(batch=batch, q_len=length, seqlen=length)
        for batch in _up_to(next_power_of_two, largest.batch)
        for length in _up_to(packed_length_bucket, largest.q_len)
    ]


def _decompressed_buckets(layer: Layer, most_absorbed: int, limits: Limits) -> list[AttentionProblem]:
    """A sequence whose keys take several passes is alone in them, and only one of those is causal."""
    most_keys = keys_at_once(*limits)
    problems = [
        layer.problem(True, batch=batch, q_len=q_len, seqlen=seqlen)
        for batch in _up_to(next_power_of_two, min(limits.sequences, limits.tokens // (most_absorbed + 1)))
        for q_len in _up_to(packed_length_bucket, min(limits.tokens, limits.context))
        for seqlen in _up_to(packed_length_bucket, min(limits.context, most_keys))
        if most_absorbed < q_len <= seqlen
    ]
    if limits.context > most_keys:
        problems += [each.replace(causal=False) for each in problems if each.batch == 1]
    return problems


def _gpu_name(device: torch.device) -> int | str:
    if device.type != "cuda":
        return _INTERPRETED_GPU
    return torch.cuda.current_device() if device.index is None else device.index
