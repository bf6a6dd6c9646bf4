"""`autotune.tunable`: the tuner for one kernel, without `autotune.install`, and with options for sweeps."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
import triton
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from autotune import recording
from autotune.api.derivatives import refuse_derivatives
from autotune.api.lazy import lazy_among, plain_copies
from autotune.capture.autotuner import Autotuner
from autotune.capture.declared import Arguments, Declaration, DeclaredOp
from autotune.capture.kernel_source import Kernel
from autotune.capture.launcher import LAUNCH_OPTIONS
from autotune.capture.op import KernelOp
from autotune.dispatch import Prepared, call_counts, prepare_launches, warm_calls
from autotune.dispatch.preparing import has_no_memory, on_gpu, require_gpu
from autotune.ops.plans import can_be_bound
from autotune.ops.registry import BUILT_IN
from autotune_kernels.errors import InvalidInputError, UnsupportedError

_NUMBERS = (int, float, str, type(None), triton.language.dtype)


def tunable(
    configs: Iterable[Any],
    key: Sequence[str],
    *,
    grid: Callable[[Arguments], Sequence[int]] | None = None,
    inputs: Callable[..., Arguments] | None = None,
    reference: Callable[[Arguments], torch.Tensor | Sequence[torch.Tensor]] | None = None,
    outputs: Sequence[str] = (),
    in_place: Sequence[str] = (),
    problems: Iterable[Mapping[str, Any]] = (),
    legal: Callable[[Arguments], bool] | None = None,
    flops: Callable[[Arguments], int] | None = None,
    tolerance: float | None = None,
    name: str | None = None,
    **tritons: Any,
) -> Callable[[Any], "TunableKernel"]:
    """Takes the place of `@triton.autotune`, and all of its arguments. A launch tunes only under `autotune run`.

    With `grid`, the kernel can be called without `[grid]`. With `inputs` and `reference` too, which the options after
    them go with, `autotune sweep --op module:kernel` needs no recording.

    Args:
        configs: `triton.Config`s, or dicts. The default is the first that fits.
        key: The parameters that decide which config is best. An integer is a size, whose neighbours' winners serve
            it too. A tensor stands for its dtype. That, a flag and a constant must match.
        grid: From the arguments and the config, by name, as in `kernel[grid]`.
        inputs: `inputs(device, **key)` makes random arguments, by name. On the meta device they serve to compile.
        reference: From the arguments, the right values of `outputs` and then of `in_place`.
        outputs: The tensors that the kernel overwrites whole.
        in_place: The tensors that it reads and changes, or writes in part.
        problems: What a sweep tunes unless told otherwise: for each, the values of `key`.
        legal: From the key and a config, by name: whether they go together.
        flops: From the key. Only for the table of results.
        tolerance: The largest error, as a share of the reference's largest magnitude.
        name: What results are stored under. By default the kernel's module and name, and for a file outside any
            package its folder's too.
    """

    def decorate(decorated: Any) -> TunableKernel:
        function = Kernel.of(decorated).function
        title, listed = name or function.__name__, [*map(_as_config, _listed("configs", configs))]
        if not listed:
            raise InvalidInputError(f"{title} needs at least one config")
        if name in BUILT_IN:
            raise InvalidInputError(f"{name} is a built-in op's name: give yours another with name=")
        for each in (names := _names("key", key)):
            if each not in decorated.arg_names:
                raise InvalidInputError(f"{title} has no argument {each!r}: it takes {', '.join(decorated.arg_names)}")
        options = {"reset_to_zero": None, "restore_value": None, **tritons}
        tuner = TunableKernel(decorated, decorated.arg_names, listed, names, **options)
        functools.update_wrapper(tuner, function, updated=())
        declared = {"inputs": inputs, "reference": reference}
        is_declared = any((*declared.values(), outputs, in_place, problems, legal, flops, tolerance))
        for argument, value in {"grid": grid, **declared}.items():
            if not callable(value) and (is_declared or value is not None):
                raise InvalidInputError(f"{argument} of {title} must be a function, not {value!r}")
        if grid and inputs and reference:
            declaration = Declaration(
                grid=grid,
                inputs=inputs,
                reference=reference,
                output_names=_names("outputs", outputs),
                in_place_names=_names("in_place", in_place),
                problems=[_fields(fields) for fields in _listed("problems", problems)],
                legal=legal,
                count_flops=flops,
                tolerance=tolerance,
            )
            tuner._op = DeclaredOp(tuner, name, declaration)
            _check(tuner._op)
        else:
            tuner._op = KernelOp(tuner, name)
            tuner._op.grid = grid
        return tuner

    return decorate


class TunableKernel(Autotuner):
    _op: KernelOp

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        """Launches on its own grid, and on the tensors' GPU."""
        if is_dynamo_compiling():  # a decorator would import Dynamo for everyone
            return torch.compiler.disable(_call)(self, arguments, keywords)  # type: ignore[no-any-return]
        return _call(self, arguments, keywords)


def _call(tuner: TunableKernel, arguments: Sequence[Any], keywords: Arguments) -> None:
    """A call with the layouts and the numbers of an earlier one needs no checks and no grid: its launch is bound."""
    signature: list[Any] = [tuner, *keywords]
    addresses = []
    for value in (*arguments, *keywords.values()):
        if isinstance(value, torch.Tensor):
            addresses.append(address := value.data_ptr())
            alignment = address % 16 if address else None  # lazy zeros have no address
            signature += type(value), value.dtype, value.shape, value.stride(), value.device, value.is_neg(), alignment
        elif isinstance(value, _NUMBERS):
            signature += type(value), value
        else:
            return _checked_call(tuner, arguments, keywords, None)
    key = tuple(signature)
    # Only within a dual level can a tensor have a tangent, which is slow to ask for.
    if (warm := warm_calls.entries.get(key)) is None or recording.active or forward_ad._current_level >= 0:
        return _checked_call(tuner, arguments, keywords, key)
    prepared, tuner.best_config = warm
    prepared.run(addresses)
    call_counts[prepared.source] += 1
    return None


def _checked_call(tuner: TunableKernel, arguments: Sequence[Any], keywords: Arguments, key: Hashable) -> None:
    op = tuner._op
    if op.grid is None:
        raise InvalidInputError(f"{op.title} has no grid of its own: launch it as {op.title}[grid](...)")
    if len(arguments) > len(op.given) or keywords.keys() & op.given[: len(arguments)]:
        raise InvalidInputError(f"{op.title} takes {', '.join(op.given)}, each once")
    passed = dict(zip(op.given, arguments, strict=False), **keywords)
    given = op.complete(passed, f"a call of {op.title}")
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    if forward_ad._current_level >= 0:
        with torch.no_grad():  # a tensor that needs gradients passes, as it does into any Triton kernel
            for name, tensor in tensors.items():
                refuse_derivatives(name, tensor)
    if lazy := lazy_among(tensors):
        written = (*op.output_names, *op.in_place_names) if isinstance(op, DeclaredOp) else tuple(lazy)
        with plain_copies(lazy, written, {}) as copies:
            return _call(tuner, (), given | copies)
    for name, tensor in tensors.items():
        if has_no_memory(tensor):
            raise UnsupportedError(f"{name} of {op.title} is a {type(tensor).__name__}, with no address: unwrap it")
    call = op.call_of(given)
    if len(devices := {tensor.device for tensor in tensors.values() or call.tensors()}) != 1:
        raise InvalidInputError(f"{op.title} needs tensors on one device, not on {sorted(map(str, devices))}")
    gpu = require_gpu(devices.pop())
    with on_gpu(gpu) if gpu.is_local else contextlib.nullcontext():
        tuner._dispatcher.run(*call)
    if key is not None and gpu.is_local and key not in warm_calls.entries:
        warm_calls.add(key, lambda: _bound(tuner, passed))
    return None


def _bound(tuner: TunableKernel, passed: Arguments) -> tuple[Prepared, triton.Config] | None:
    # Detached, so that one tensor given twice is two objects, which later calls may fill differently.
    own = {name: value.detach() for name, value in passed.items() if isinstance(value, torch.Tensor)}
    call = tuner._op.call_of(tuner._op.complete(passed | own, ""))
    served = tuner._dispatcher.settled(call)
    if not (served and can_be_bound(plan := tuner._op.planned(call, served.config))):
        return None
    return prepare_launches(plan, list(own.values()), source=served.source), served.config


def _listed(argument: str, values: Any) -> list[Any]:
    if isinstance(values, Mapping) or not isinstance(values, Iterable):
        raise InvalidInputError(f"{argument} must be a list, not {values!r}")
    return list(values)


def _names(argument: str, names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else _listed(argument, names)


def _fields(problem: Any) -> Arguments:
    if not isinstance(problem, Mapping):
        raise InvalidInputError(f"each of problems must be a dict of the key's values, not {problem!r}")
    return dict(problem)


def _as_config(config: Any) -> triton.Config:
    if isinstance(config, Mapping):
        for name, value in config.items():
            if not isinstance(value, int | str):
                raise InvalidInputError(f"a config's {name} must be a whole number, a flag or text, not {value!r}")
        return triton.Config(dict(config), num_warps=None, num_stages=None, num_ctas=None)
    if not hasattr(config, "all_kwargs"):
        raise InvalidInputError(f"each of configs must be a triton.Config or a dict, not {config!r}")
    return config


def _check(op: DeclaredOp) -> None:
    if op.tolerance is not None and not (isinstance(op.tolerance, int | float) and op.tolerance >= 0):
        raise InvalidInputError(f"tolerance of {op.title} must be a number from 0, not {op.tolerance!r}")
    if not (op.output_names or op.in_place_names):
        raise InvalidInputError(f"{op.title} has nothing to check: name what it writes in outputs= or in_place=")
    for name in (*op.key, *op.output_names, *op.in_place_names):
        if name not in op.given:
            raise InvalidInputError(f"{op.title} has no argument {name!r}: it takes {', '.join(op.given)}")
    parameters = op.kernel.parameters.keys()
    chosen = parameters - {*op.given, *op.kernel.heuristics, *op.defaults}
    for config in op.configs:
        if unknown := config.keys() - parameters - LAUNCH_OPTIONS:
            raise InvalidInputError(f"a config sets {min(unknown)!r}, which is no parameter of {op.title}")
        if missing := chosen - config.keys():
            raise InvalidInputError(f"the config {config} does not set {min(missing)}, as others do")
    for fields in op.problems:
        op.problem_from_json(fields)
