"""Runs a public function: from the cache of warm calls, else the long way, or as an op under `torch.compile`."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from autotune.api.aliasing import Aliases
from autotune.api.arguments import DEVICE_TYPES, Arguments, Work
from autotune.api.derivatives import refuse_derivatives
from autotune.api.lazy import lazy_among, plain_copies
from autotune.api.overlap import Spans
from autotune.api.warm import Results, WarmCall, count_call
from autotune.dispatch import call_counts, prepare, prepare_launches, runs_kernels, warm_calls, warn_once
from autotune.dispatch.preparing import HAS_TRITON, Views, has_no_memory
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.reference import attention_reference
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.kv_cache.append_reference import append_reference

if HAS_TRITON:
    from autotune_kernels.kv_cache.append import plan_append

Tensors = Sequence[Tensor | None]
Layouts = list[Any]
"""For each tensor None, or a tuple that starts with its shape and its strides."""
FreeSizes = Callable[[Layouts, tuple[Any, ...]], tuple[Hashable, Sequence[int]]]

_LIBRARY = torch.library.Library("autotune", "DEF")
_TENSOR_TYPES: dict[Any, str] = {Tensor: "Tensor{}", Tensor | None: "Tensor{}?"}
_SETTING_TYPES: dict[Any, str] = {
    bool: "bool",
    str: "str",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
}


class Function:
    """A public function's Arguments class, its op, and the way from one to a launch."""

    def __init__(
        self,
        name: str,
        arguments: type[Arguments],
        writes: Sequence[str],
        traced_after: "Function | None" = None,
        free_sizes: FreeSizes | None = None,
    ) -> None:
        """Under torch.compile, `traced_after` first runs on the same arguments.

        No op may be said to write both K and V: where they are views of one pool, torch 2.11's Inductor loses a write.
        So one op appends V, and the next, which is said to write K alone, stores the same bytes in V again.

        `free_sizes` lets one warm call serve many sizes. It takes those out of the layouts, and returns what stands
        for the settings, and the sizes.
        """
        self._free_sizes = free_sizes
        self._arguments, self._traced_after = arguments, traced_after
        self._written: set[str] = {*writes, *(traced_after._written if traced_after else ())}
        types = {field.name: field.type for field in dataclasses.fields(arguments) if field.init}
        self._tensor_names = tuple(name for name in types if types[name] in _TENSOR_TYPES)
        self._setting_names = tuple(name for name in types if types[name] not in _TENSOR_TYPES)
        self._out_place = self._tensor_names.index("out") if "out" in writes else -1
        self._required = frozenset(name for name in types if types[name] is Tensor)

        # The op writes into results that the traced code allocates, so it has no shapes to infer.
        aliases = {field: f"(a{number}!)" for number, field in enumerate(writes)}
        schema = [
            f"{_TENSOR_TYPES[types[field]].format(aliases.get(field, ''))} {field}" for field in self._tensor_names
        ]
        schema += [f"{_SETTING_TYPES[types[field]]} {field}" for field in self._setting_names]
        _LIBRARY.define(f"{name}({', '.join(schema)}) -> ()", tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, self._run_op, "CompositeExplicitAutograd")
        torch.library.register_fake(f"autotune::{name}", lambda *values: None, lib=_LIBRARY)
        self._op = getattr(torch.ops.autotune, name).default

    def run(self, tensors: Tensors, settings: tuple[Any, ...], may_trace: bool = True) -> Results:
        """Takes the Arguments class's tensors and its other fields, each in order. Returns the results it allocated."""
        if may_trace and is_compiling():
            return self._trace(tensors, settings)
        if forward_ad._current_level >= 0:  # only then can a tensor have a tangent, which is slow to ask for
            self._check_tensors(dict(zip(self._tensor_names, tensors, strict=True)))
        addresses, takes_grad = [], is_grad_enabled()
        layouts: Layouts = []
        try:
            for tensor in tensors:
                if tensor is None:
                    layouts.append(None)
                    continue
                addresses.append(address := tensor.data_ptr())
                layouts.append(
                    (
                        tensor.shape,
                        tensor.stride(),
                        type(tensor),
                        tensor.dtype,
                        tensor.get_device(),
                        takes_grad and tensor.requires_grad,
                        tensor.is_neg(),
                        address & 15 if address else None,  # lazy zeros have no address
                    )
                )
            fixed, sizes = self._free_sizes(layouts, settings) if self._free_sizes else (settings, None)
            # The signature holds all that checking, planning and Triton's specialization depend on.
            signature: Hashable = (self, fixed, takes_grad, *layouts)
            warm: WarmCall | Aliases | None = warm_calls.entries.get(signature)
        except (AttributeError, IndexError, TypeError, ValueError, RuntimeError):  # the checks will name the argument
            signature = warm = sizes = None
        if type(warm) is Aliases:
            warm = warm_calls.entries.get(warm.signature(signature, addresses))
        if type(warm) is WarmCall and (warm.spans is None or not warm.spans.overlap(addresses, sizes)):
            return warm.run(addresses, sizes)
        if (spans := warm_calls.entries.get((Spans, signature))) and spans.overlap(addresses, sizes):
            return self._run_and_copy(tensors, settings)
        return self._run_cold(tensors, settings, signature, may_trace)

    def _trace(self, tensors: Tensors, settings: tuple[Any, ...]) -> Results:
        named = dict(zip(self._tensor_names, tensors, strict=True))
        device = self._check_tensors(named)
        arguments = self._arguments(**named, **dict(zip(self._setting_names, settings, strict=True)))
        results = {name: result.allocate(device) for name, result in arguments.results().items() if name in named}
        if self._traced_after is not None:
            self._traced_after._op(*tensors, *settings)
        self._op(*{**named, **results}.values(), *settings)
        return results

    def _run_op(self, *values: Any) -> None:
        self.run(values[: len(self._tensor_names)], values[len(self._tensor_names) :], may_trace=False)

    def _run_cold(self, tensors: Tensors, settings: tuple[Any, ...], signature: Hashable, may_trace: bool) -> Results:
        named = dict(zip(self._tensor_names, tensors, strict=True))
        device = self._check_tensors(named)
        if may_trace and any(map(has_no_memory, tensors)):
            return self._trace(tensors, settings)  # through the op, where each such class unwraps itself
        if any(tensor is not None and torch.func.debug_unwrap(tensor) is not tensor for tensor in tensors):
            raise UnsupportedError("autotune cannot run inside vmap or another torch.func transform: pass a batch")
        if lazy := lazy_among(named):
            with plain_copies(lazy, self._written, self._arguments.PUBLIC_NAMES) as copies:
                return self.run(tuple({**named, **copies}.values()), settings, may_trace=False)
        if any(isinstance(setting, Tensor) for setting in settings):
            signature = None  # a tensor hashes by identity, and its value may change
        if copies := _contiguous_copies(named, self._arguments.INDEX_TENSORS):
            return self.run(tuple({**named, **copies}.values()), settings, may_trace=False)
        given = _made_distinct(named)
        arguments = self._arguments(**{**named, **given}, **dict(zip(self._setting_names, settings, strict=True)))
        arguments.check()
        spans = None
        if self._out_place >= 0 and "out" in given and given["out"].numel():
            spans = Spans(given, by_token=("q", "out") if self._free_sizes else ())
            if spans.overlap([tensor.data_ptr() for tensor in given.values()], given["out"].shape[:1]):
                warm_calls.add(signature and (Spans, signature), lambda: spans)  # the checks are done for this layout
                return self._run_and_copy(tensors, settings)
        if signature and (pairs := arguments.deciding_aliases()):
            aliases = warm_calls.add(signature, lambda: Aliases([*given], pairs))
            signature = aliases.signature(signature, [tensor.data_ptr() for tensor in given.values()])
        results = {name: result.allocate(device) for name, result in arguments.results().items()}
        vars(arguments).update(results)
        work = arguments.work()

        if work.in_pytorch:
            call_counts["pytorch"] += 1
            work.in_pytorch()
        elif not runs_kernels(device):
            _run_reference(work, device)
        elif work.problem or work.append:
            bound = [*given.values(), *results.values()]
            warm_calls.add(signature, lambda: _run_kernels(work, bound, arguments.views, results, spans))
        if work.call and not work.problem:
            _fill_for_no_keys(work.call)
        return results

    def _run_and_copy(self, tensors: Tensors, settings: tuple[Any, ...]) -> Results:
        """For an `out` that overlaps an input. Not even q is safe to write over: several programs may read a row."""
        others = list(tensors)
        out, others[self._out_place] = others[self._out_place], None
        assert out is not None
        results = self.run(others, settings, may_trace=False)
        out.copy_(results.pop("out"))
        return results

    def _check_tensors(self, named: dict[str, Tensor | None]) -> torch.device:
        first_name, device = "", None
        for field, tensor in named.items():
            if tensor is None and field not in self._required:
                continue
            name = self._arguments.PUBLIC_NAMES.get(field, field)
            if not isinstance(tensor, Tensor):
                raise InvalidInputError(f"{name} must be a tensor, not {type(tensor).__name__}")
            if tensor.is_nested or tensor.layout != torch.strided:
                raise UnsupportedError(f"{name} is nested or sparse: pack sequences for flash_attn_varlen_func instead")
            refuse_derivatives(name, tensor)
            if device is None:
                first_name, device = name, tensor.device
            elif tensor.device != device:
                raise InvalidInputError(f"{name} is on {tensor.device}, but {first_name} is on {device}")
        assert device is not None
        if device.type not in DEVICE_TYPES and not self._arguments.FALLS_BACK_TO_PYTORCH:
            raise UnsupportedError(f"{first_name} is on {device}, and autotune runs on NVIDIA GPUs")
        return device


def _run_kernels(
    work: Work, tensors: list[Tensor], views: Views, results: Results, spans: Spans | None
) -> WarmCall | None:
    """Returns what would do the same for other tensors of this layout, if anything."""
    appending = plan_append(work.append) if work.append else []
    if work.problem:
        prepared = prepare(ATTENTION, work.problem, work.call, tensors, views, appending)
    else:
        prepared = prepare_launches(appending, tensors, views)
    prepared.run([tensor.data_ptr() for tensor in tensors])
    count_call(prepared.source, work.problem)
    if not prepared.is_reusable or (work.call and not work.problem):
        return None
    return WarmCall(prepared, work.problem, results, spans, tensors[0].device)


def _run_reference(work: Work, device: torch.device) -> None:
    warn_once(f"autotune runs its slow PyTorch reference on {device.type} tensors: it needs an NVIDIA GPU and Triton")
    if work.append:
        append_reference(work.append)
    if work.problem and work.call:
        out, lse = attention_reference(work.problem, work.call)
        work.call.out.copy_(out)
        if work.call.lse is not None:
            work.call.lse.copy_(lse)
        count_call("reference", work.problem)


def _fill_for_no_keys(call: AttentionCall) -> None:
    call.out.zero_()
    if call.lse is not None:
        call.lse.fill_(math.inf)
        if call.sinks is not None:
            call.lse.copy_(call.sinks[:, None])
    lengths = call.cu_seqlens_k.diff() if call.seqused_k is None and call.cu_seqlens_k is not None else call.seqused_k
    if lengths is None or not lengths.numel():
        return
    room = call.capacity if call.indices is not None and 0 not in call.k.shape else 0  # only the lists may be empty
    overruns = lengths + call.appended > room
    if call.cu_seqlens_q is None:
        rows, lse_rows = overruns[:, None, None, None], overruns[:, None, None]
    else:
        tokens = torch.arange(len(call.q), dtype=torch.int32, device=call.q.device)
        lse_rows = overruns[torch.bucketize(tokens, call.cu_seqlens_q[1:-1], right=True)]
        rows = lse_rows[:, None, None]
    call.out.masked_fill_(rows, math.nan)
    if call.lse is not None:
        call.lse.masked_fill_(lse_rows, math.nan)


def _contiguous_copies(named: dict[str, Tensor | None], names: Sequence[str]) -> Results:
    return {
        name: tensor.contiguous()
        for name in names
        if (tensor := named[name]) is not None and tensor.ndim and tensor.stride(-1) != 1 and not tensor.is_contiguous()
    }


def _made_distinct(named: dict[str, Tensor | None]) -> Results:
    """Plans are bound by identity, and a tensor that is both k and v in this call may not be in the next."""
    seen, distinct = set(), {}
    for name, tensor in named.items():
        if tensor is not None:
            distinct[name] = tensor.detach() if id(tensor) in seen else tensor
            seen.add(id(tensor))
    return distinct
