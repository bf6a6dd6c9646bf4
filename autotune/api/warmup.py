"""`warmup`: compiling ahead, so that no request waits for the compiler."""

import dataclasses
import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from autotune import lookup
from autotune.capture.launch_file import read_launches
from autotune.devices import Gpu
from autotune.dispatch import warn_once
from autotune.dispatch.preparing import HAS_TRITON, first_that_launches, gpu_of, on_gpu
from autotune.workloads import load_workload
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.inputs import make_inputs
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import MAX_DECODE_Q_LEN, AttentionProblem
from autotune_kernels.attention.schedule.tiling import FEWEST_KEYS_FOR_STREAM_K
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.kv_cache.append_call import AppendCall

if HAS_TRITON:
    from autotune_kernels.kv_cache.append import plan_append
    from autotune_kernels.runtime.launching import load_plan

Source = str | os.PathLike[str]

_MAX_THREADS = 16
_SHORT = 128
"""Fewer keys than this get no config of their own."""
_LARGE_BATCH = 1024
"""Any larger one gets the same default."""


def warmup(workload: Source | Sequence[Source], device: torch.device | str | int | None = None) -> None:
    """Compiles and loads the kernels for a workload's problems, at their lengths and shorter ones.

    `workload` is what `autotune sweep` takes: a preset's name, a file or a model, or a list of those. `device` is by
    default the current GPU. Nothing is launched, and no tensor is allocated on the GPU. The kernels of
    a recording from `autotune run --record` are imported, and compiled for exactly its launches.

    A workload cannot describe a call that returns the log-sum-exp, or that uses rotary, `cache_batch_idx`,
    `cache_leftpad` or `num_splits`. Those have binaries of their own: to compile them, make such a call once.
    """
    files = {source: read_launches(source) for source in _sources(workload)}
    others = [source for source, file in files.items() if file.has_default_op or not file.kernels]
    problems = load_workload(others).problems if others else []
    gpu = gpu_of(_resolved(device))
    if gpu is None or not gpu.is_local:
        warn_once("autotune.warmup has nothing to compile: kernels are compiled only for an NVIDIA GPU")
        return
    for source in (source for source, file in files.items() if file.kernels):
        pkgutil.resolve_name("autotune.capture.warming:warm_up")(os.fspath(source), gpu)  # which starts workers
    ladder = dict.fromkeys(rung for problem in problems for rung in _ladder(problem))
    for_each_in_threads(list(ladder), gpu, lambda problem: _load_all_forms(problem, gpu), compile_group)


def compile_group(problem: AttentionProblem) -> object:
    return str(problem.kind()), problem.group_size


def for_each_in_threads(
    problems: Iterable[Any], gpu: Gpu, load: Callable[[Any], object], group_of: Callable[[Any], object]
) -> None:
    """Most of Triton's compiling runs without the GIL. Problems of a group share binaries, so they share a thread."""
    kinds: dict[object, list[Any]] = {}
    for problem in problems:
        kinds.setdefault(group_of(problem), []).append(problem)

    def load_kind(alike: list[Any]) -> None:
        with on_gpu(gpu):
            for problem in alike:
                load(problem)

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS)) as pool:
        list(pool.map(load_kind, kinds.values()))


def _sources(workload: Source | Sequence[Source]) -> list[Source]:
    sources = list(workload) if isinstance(workload, Iterable) and not isinstance(workload, str) else [workload]
    # No source at all would mean the default preset.
    if not sources or not all(isinstance(source, str | os.PathLike) for source in sources):
        raise InvalidInputError(f"workload must name a preset, a file or a model, or list some, not {workload!r}")
    return sources


def _resolved(device: torch.device | str | int | None) -> torch.device:
    try:
        named = torch.device("cuda" if device is None else f"cuda:{device}" if isinstance(device, int) else device)
    except (RuntimeError, TypeError):
        raise InvalidInputError(f'device must be a GPU, such as 0 or "cuda:0", not {device!r}') from None
    if named != torch.device("cuda"):
        return named
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _ladder(problem: AttentionProblem) -> Iterator[AttentionProblem]:
    """A decode's config depends on its batch too."""
    if problem.is_step:
        yield from problem.buckets_up_to()
        return
    if problem.top_k:  # each query is a sequence of top_k keys, whatever the cache holds
        batches = (problem.batch, *_and_powers_of_two_below(_LARGE_BATCH))
        for q_len in _and_powers_of_two_below(problem.q_len):
            yield from (problem.replace(batch=batch, q_len=q_len) for batch in batches)
        return
    for rung in _with_shorter_lengths(problem):
        yield rung
        if rung.phase == "decode" and (rung is problem or rung.seqlen >= _SHORT):
            yield from (rung.replace(batch=batch) for batch in _and_powers_of_two_below(_LARGE_BATCH))


def _with_shorter_lengths(problem: AttentionProblem) -> Iterator[AttentionProblem]:
    """A shorter call may get another config, or need no step to combine splits."""
    yield problem
    if problem.phase == "decode" and problem.keys_read >= FEWEST_KEYS_FOR_STREAM_K:
        yield problem.replace(seqlen=FEWEST_KEYS_FOR_STREAM_K - 1, min_seqlen=None)  # the longest without it
    for seqlen in _and_powers_of_two_below(problem.seqlen):
        q_len = min(problem.q_len, seqlen)
        # A prompt's last chunk may be short, wherever the prompt ends.
        for shorter in _fewer_queries(problem, q_len) if problem.q_len < problem.seqlen else [q_len]:
            if (shorter, seqlen) != (problem.q_len, problem.seqlen):
                yield problem.replace(seqlen=seqlen, q_len=shorter, min_seqlen=None)


def _fewer_queries(problem: AttentionProblem, most: int) -> list[int]:
    """An MLA kernel has a binary for each count of drafts."""
    drafts = range(1, min(most, MAX_DECODE_Q_LEN)) if problem.latent else ()
    return [*_and_powers_of_two_below(most), *drafts]


def _and_powers_of_two_below(length: int) -> list[int]:
    return [length, *(2**exponent for exponent in reversed(range((length - 1).bit_length())))]


def _load_all_forms(problem: AttentionProblem, gpu: Gpu) -> None:
    inputs = make_inputs(problem, "meta", 0)
    for call in _forms(problem, inputs):
        _load(problem, call, gpu)
    for append in _appends(problem, inputs):
        load_plan(plan_append(append), gpu.target)


def _load(problem: AttentionProblem, call: AttentionCall, gpu: Gpu) -> None:
    def load(choice: lookup.Choice) -> None:
        load_plan(ATTENTION.plan(problem, choice.config, call, gpu.target), gpu.target)

    first_that_launches(ATTENTION, problem, gpu, load)


def _forms(problem: AttentionProblem, call: AttentionCall) -> list[AttentionCall]:
    """A problem does not say whether lengths come with the call, and the binaries differ."""
    with_room = dataclasses.replace(call, capacity=problem.seqlen + 1)  # which may need a launch for overruns
    if call.cu_seqlens_q is not None or problem.page_size:
        return [with_room]
    lengths = torch.empty(problem.batch, dtype=torch.int32, device="meta")
    return [dataclasses.replace(call, seqused_k=None), dataclasses.replace(with_room, seqused_k=lengths)]


def _appends(problem: AttentionProblem, call: AttentionCall) -> Iterator[AppendCall]:
    if call.k.ndim != 4 or problem.dtype == "int8":
        return
    k, v = (
        call.q.new_empty(problem.batch, problem.q_len, problem.kv_heads, dim)
        for dim in (problem.head_dim, problem.v_head_dim)
    )
    append = AppendCall(k_cache=call.k, v_cache=call.v, k=k, v=v)
    if not problem.varlen:
        lengths = call.q.new_empty(problem.batch, dtype=torch.int32)
        own = dataclasses.replace(append, v_cache=None, v=None) if problem.latent else append
        yield dataclasses.replace(own, cache_seqlens=lengths, block_table=call.block_table)
    if problem.page_size:
        slots = call.q.new_empty(problem.batch * problem.q_len, dtype=torch.int64)
        if problem.latent:  # the latents and the rotary keys, each into its columns
            append = dataclasses.replace(append, k_cache=call.v, v_cache=call.k[..., problem.v_head_dim :])
            k, v = v, k[..., problem.v_head_dim :]
        yield dataclasses.replace(append, k=k.flatten(0, 1), v=v.flatten(0, 1), slot_mapping=slots)
