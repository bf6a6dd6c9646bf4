"""`warmup`: compiling ahead, so that no request waits for the compiler."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from autotune import lookup
from autotune.devices import Gpu
from autotune.dispatch import warn_once
from autotune.dispatch.preparing import HAS_TRITON, first_that_launches, gpu_of, on_gpu
from autotune.lookup.tiers import default_choices
from autotune.workloads import load_workload
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.decode.defaults import MOST_SHORT_SEQUENCES_TO_DIVIDE
from autotune_kernels.attention.inputs import make_inputs
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import (
    FEWEST_KEYS_FOR_EACH_LENGTH,
    FEWEST_KEYS_FOR_STREAM_K,
    WARPGROUP_ROWS,
    may_leave_whole,
)
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.kv_cache.append_call import AppendCall
from autotune_kernels.runtime.targets import Target

if HAS_TRITON:
    from autotune_kernels.kv_cache.append import plan_append
    from autotune_kernels.runtime.launching import load_plan

Source = str | os.PathLike[str]

_MAX_THREADS = 16


def warmup(workload: Source | Sequence[Source], device: torch.device | str | int | None = None) -> None:
    """Compiles and loads the kernels for a workload's problems, at their lengths and shorter ones.

    `workload` is what `autotune sweep` takes: a preset's name, a file or a model, or a list of those. `device` is by
    default the current GPU. Nothing is launched, and no tensor is allocated on the GPU.

    A workload cannot describe a call that returns the log-sum-exp, or that uses rotary, `cache_batch_idx`,
    `cache_leftpad` or `num_splits`. Those have binaries of their own: to compile them, make such a call once.
    """
    problems = load_workload(_sources(workload)).problems
    gpu = gpu_of(_resolved(device))
    if gpu is None or not gpu.is_local:
        warn_once("autotune.warmup has nothing to compile: kernels are compiled only for an NVIDIA GPU")
        return
    ladder = dict.fromkeys(rung for problem in problems for rung in _ladder(problem, gpu.target))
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


def _ladder(problem: AttentionProblem, target: Target) -> Iterator[AttentionProblem]:
    """A decode's binary depends on its batch too, and in another way from the length at which it is balanced."""
    if problem.is_step:
        yield from problem.buckets_up_to()
        return
    for rung in _with_shorter_lengths(problem):
        yield rung
        if rung.group_size > 1 and 2 * WARPGROUP_ROWS <= rung.q_len < problem.q_len:
            # Just past a whole tile, a winner that keeps its heads apart gives way to one that packs them.
            yield rung.replace(q_len=rung.q_len + 1, seqlen=rung.seqlen + 1)
        if rung.phase == "decode":
            is_short = rung is not problem and 2 * rung.keys_read < FEWEST_KEYS_FOR_STREAM_K
            yield from (rung.replace(batch=batch) for batch in ([1] if is_short else _batches(rung, target)))


def _batches(decode: AttentionProblem, target: Target) -> list[int]:
    """Some from small to large, for their neighbours' winners, and one for each binary of the default."""
    one_each, two_each, four_each, eight_each = (
        max(count * target.multiprocessors // decode.kv_heads, 1) for count in (1, 2, 4, 8)
    )
    by_binary = {}
    too_many_to_balance = int(FEWEST_KEYS_FOR_STREAM_K / FEWEST_KEYS_FOR_EACH_LENGTH) + 1
    # Any other batch has the default of one of these, at some length.
    for batch in (too_many_to_balance, MOST_SHORT_SEQUENCES_TO_DIVIDE + 1, *range(1, eight_each + 2)):
        other = decode.replace(batch=batch)
        by_binary[ATTENTION.compile_key(other, ATTENTION.default_configs(other, target)[0])] = batch
    return [1, 2, one_each, two_each + 1, four_each, four_each + 1, *by_binary.values()]


def _with_shorter_lengths(problem: AttentionProblem) -> Iterator[AttentionProblem]:
    """A shorter call may get another config, or need no step to combine splits."""
    yield problem
    if problem.phase == "decode" and problem.keys_read > FEWEST_KEYS_FOR_STREAM_K:
        # A long cache's winner may not serve the shortest that is balanced.
        yield problem.replace(seqlen=FEWEST_KEYS_FOR_STREAM_K, min_seqlen=None)
    for seqlen in _and_powers_of_two_below(problem.seqlen):
        q_len = min(problem.q_len, seqlen)
        # A prompt's last chunk may be short, wherever the prompt ends.
        for shorter in _and_powers_of_two_below(q_len) if problem.q_len < problem.seqlen else [q_len]:
            if (shorter, seqlen) != (problem.q_len, problem.seqlen):
                yield problem.replace(seqlen=seqlen, q_len=shorter, min_seqlen=None)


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
    if may_leave_whole(problem, ATTENTION.default_configs(problem, gpu.target)[0]):
        # A winner gives way to such a default at some batches, and not at the ones beside them.
        first_that_launches(ATTENTION, problem, gpu, load, default_choices(ATTENTION, problem, gpu))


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
    lengths = call.q.new_empty(problem.batch, dtype=torch.int32)
    if not problem.varlen:
        yield AppendCall(k_cache=call.k, v_cache=call.v, k=k, v=v, cache_seqlens=lengths, block_table=call.block_table)
    if problem.page_size:
        slots = call.q.new_empty(problem.batch * problem.q_len, dtype=torch.int64)
        yield AppendCall(k_cache=call.k, v_cache=call.v, k=k.flatten(0, 1), v=v.flatten(0, 1), slot_mapping=slots)
