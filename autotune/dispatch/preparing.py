"""Choosing the config that serves a call, and binding its plan. It works for any op."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from autotune import lookup
from autotune.devices import Gpu, local_gpu
from autotune.dispatch.state import failed_compiles, warn_once
from autotune.ops import AnyOp
from autotune_kernels.errors import AutotuneError, NotInterpretedError, UnsupportedError
from autotune_kernels.op import Config, Launch
from autotune_kernels.runtime import torch_internals
from autotune_kernels.runtime.causes import cause_of
from autotune_kernels.runtime.targets import KNOWN_TARGETS

HAS_TRITON = importlib.util.find_spec("triton") is not None
"""False on macOS and Windows, where CPU tensors still get the reference."""

if HAS_TRITON:
    from autotune_kernels.runtime import triton_internals
    from autotune_kernels.runtime.binding import bind_plan
    from autotune_kernels.runtime.launching import DoesNotFitError, run_plan

Views = Sequence[tuple[torch.Tensor, torch.Tensor]]
Run = Callable[..., None]
Loaded = TypeVar("Loaded")

_INTERPRETED_GPU = Gpu.compile_only(KNOWN_TARGETS["sm86"])


class Prepared(NamedTuple):
    run: Run
    """Takes the address of each tensor, in order. It counts nothing: add to `call_counts[source]`."""
    source: str
    is_reusable: bool
    """Whether `run` serves other tensors of the same layout. In the interpreter it runs on the first ones only."""


def gpu_of(device: torch.device) -> Gpu | None:
    """Whose configs serve tensors on this device. None where no kernel can run."""
    if not HAS_TRITON:
        return None
    if triton_internals.is_interpreting():
        return _INTERPRETED_GPU
    return _local_gpu(device.index) if device.type == "cuda" else None


_local_gpu = functools.cache(local_gpu)


def runs_kernels(device: torch.device) -> bool:
    return gpu_of(device) is not None


def has_no_memory(tensor: torch.Tensor | None) -> bool:
    """True of fake tensors and of wrappers, such as a pending collective's result, whose address is null."""
    return tensor is not None and type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def prepare(
    op: AnyOp,
    problem: Any,
    inputs: Any,
    tensors: Sequence[torch.Tensor],
    views: Views = (),
    before: Sequence[Launch] = (),
) -> Prepared:
    """Binds the first config that lookup offers and that launches here. Nothing is launched yet.

    `inputs` is what `op.plan` takes, and `before` are launches to go first. Every tensor in them is one of `tensors`,
    which are distinct objects on one device, or the view in a `(view, its tensor)` pair.
    """
    gpu = require_gpu(tensors[0].device)

    def bind(choice: lookup.Choice) -> Prepared:
        launches = [*before, *op.plan(problem, choice.config, inputs, gpu.target)]
        return prepare_launches(launches, tensors, views, choice.source)

    return first_that_launches(op, problem, gpu, bind)


def first_that_launches(
    op: AnyOp,
    problem: Any,
    gpu: Gpu,
    load: Callable[[lookup.Choice], Loaded],
    choices: Iterable[lookup.Choice] | None = None,
) -> Loaded:
    """A config that `load` fails on is skipped with one warning, unless a default only has to shrink.

    `choices` are by default those that lookup offers.
    """
    obstacle = ""  # not the error itself, whose traceback would keep the call's tensors alive
    failed = []
    for choice in lookup.choices(op, problem, gpu) if choices is None else choices:
        if failed_compiles and _compile_key(op, problem, choice.config, gpu) in failed_compiles:
            continue
        try:
            loaded = load(choice)
        except DoesNotFitError as error:
            obstacle = f": {error}"
            if not _is_default_of_last_kernel(op, problem, choice, gpu):
                _warn_of_skipped(op, problem, choice, error)
        except UnsupportedError as error:  # of these tensors only, such as ones that TMA cannot read
            obstacle = f": {error}"
            if not isinstance(error, NotInterpretedError):  # the interpreter has no speed to lose
                _warn_of_skipped(op, problem, choice, error)
        except Exception as error:
            if _is_default_of_last_kernel(op, problem, choice, gpu):
                raise
            obstacle = f": {cause_of(error)}"
            if not isinstance(error, AutotuneError):
                failed.append(choice.config)
            _warn_of_skipped(op, problem, choice, error)
        else:
            # Only now is it known that the fault was not the call's. Triton would compile them again for each length.
            failed_compiles.update(_compile_key(op, problem, config, gpu) for config in failed)
            return loaded
    raise UnsupportedError(f"no config for {op.describe(problem)} fits {gpu.device.name or gpu.target.arch}{obstacle}")


def prepare_launches(
    launches: Sequence[Launch], tensors: Sequence[torch.Tensor], views: Views = (), source: str = ""
) -> Prepared:
    """For launches that have no config to choose."""
    if triton_internals.is_interpreting():
        return Prepared(lambda addresses: run_plan(launches), source, is_reusable=False)
    gpu = require_gpu(tensors[0].device)
    with on_gpu(gpu):
        return Prepared(bind_plan(launches, tensors, gpu.target, views), source, is_reusable=True)


def on_gpu(gpu: Gpu) -> contextlib.AbstractContextManager[Any]:
    is_current = gpu.index == torch_internals.current_device_getter()()
    return contextlib.nullcontext() if is_current else torch.cuda.device(gpu.index)


def require_gpu(device: torch.device) -> Gpu:
    gpu = gpu_of(device)
    if gpu is None:
        raise UnsupportedError(f"kernels cannot run on {device}: move the tensors to an NVIDIA GPU")
    return gpu


def _compile_key(op: AnyOp, problem: Any, config: Config, gpu: Gpu) -> tuple[Any, ...]:
    return op.name, gpu.target, op.compile_key(problem, config)


def _is_default_of_last_kernel(op: AnyOp, problem: Any, choice: lookup.Choice, gpu: Gpu) -> bool:
    """Whether all later choices run the same code, only in smaller tiles."""
    if choice.source != "default":
        return False
    return op.variant(choice.config) == op.variant(op.default_configs(problem, gpu.target)[-1])


def _warn_of_skipped(op: AnyOp, problem: Any, choice: lookup.Choice, error: Exception) -> None:
    warn_once(
        f"autotune skips the {choice.source} config {choice.config} for {op.describe(problem)}, "
        f"which cannot launch here: {cause_of(error)}",
        topic=(op.name, str(op.kind(problem)), str(choice.config)),
    )
