"""`autotune.tunable`: any Triton kernel gets the sweep, the store and the dispatcher."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from autotune import lookup, recording
from autotune.api.derivatives import refuse_derivatives
from autotune.api.lazy import lazy_among, plain_copies
from autotune.dispatch import Prepared, call_counts, warm_calls
from autotune.dispatch.preparing import first_that_launches, has_no_memory, prepare_launches, require_gpu
from autotune.ops.kernel_op import LAUNCH_OPTIONS, Arguments, KernelOp, Problem, Tensors
from autotune.ops.kernel_source import Kernel
from autotune.ops.registry import BUILT_IN
from autotune_db import canonical
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.op import Config


def tunable(
    *,
    configs: Iterable[Any],
    key: Sequence[str],
    grid: Callable[[Arguments], Sequence[int]],
    inputs: Callable[..., Arguments],
    reference: Callable[[Arguments], torch.Tensor | Sequence[torch.Tensor]],
    outputs: Sequence[str] = (),
    in_place: Sequence[str] = (),
    problems: Iterable[Mapping[str, Any]] = (),
    legal: Callable[[Arguments], bool] | None = None,
    flops: Callable[[Arguments], int] | None = None,
    tolerance: float | None = None,
    name: str | None = None,
) -> Callable[[Any], "TunableKernel"]:
    """Goes above `@triton.jit`, in place of `@triton.autotune`. Tune with `autotune sweep --op module:kernel`.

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
        kernel = Kernel.of(decorated)
        names = [name] if name else kernel.names
        op = KernelOp(
            name=names[0],
            title=name or kernel.function.__name__,
            other_names=names[1:],
            kernel=kernel,
            configs=list({canonical(flat): flat for flat in map(_flattened, _listed("configs", configs))}.values()),
            key=_names("key", key),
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
        _check(op)
        return TunableKernel(op)

    return decorate


class TunableKernel:
    """Call it with the kernel's arguments, less those that configs set. It launches the best stored config."""

    def __init__(self, op: KernelOp) -> None:
        self._op = op
        functools.update_wrapper(self, op.kernel.function, updated=())

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        if is_dynamo_compiling():  # Dynamo fails in the dispatcher. A decorator would import it for everyone.
            return torch.compiler.disable(self.__call__)(*arguments, **keywords)  # type: ignore[no-any-return]
        if forward_ad._current_level >= 0:  # only then can a tensor have a tangent, which is slow to ask for
            self._refuse_tangents(self._named(arguments, keywords))
        signature: list[Any] = [self, *keywords]
        addresses = []
        for value in (*arguments, *keywords.values()):
            if isinstance(value, torch.Tensor):
                addresses.append(address := value.data_ptr())
                alignment = address % 16 if address else None  # lazy zeros have no address
                signature += (
                    type(value),
                    value.dtype,
                    value.shape,
                    value.stride(),
                    value.device,
                    value.is_neg(),
                    alignment,
                )
            else:
                signature += type(value), value
        key: Hashable = tuple(signature)
        try:
            warm = warm_calls.entries.get(key)
        except TypeError:  # an argument that cannot be hashed, which preparing will name
            key = warm = None
        if warm is None:
            given = self._named(arguments, keywords)
            if lazy := lazy_among(given):
                with plain_copies(lazy, (*self._op.output_names, *self._op.in_place_names), {}) as copies:
                    return self(**given | copies)
            warm = warm_calls.add(key, lambda: self._prepare(given))
            if not warm[0].is_reusable:
                warm_calls.entries.pop(key, None)
        prepared, problem = warm
        prepared.run(addresses)
        call_counts[prepared.source] += 1
        if recording.active:
            recording.note(self._op, problem)

    def __getitem__(self, grid: Any) -> NoReturn:
        raise UnsupportedError(f"{self._op.title} knows its own grid: call it without [grid]")

    def _named(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Arguments:
        op = self._op
        if len(arguments) > len(op.given) or keywords.keys() & op.given[: len(arguments)]:
            raise InvalidInputError(f"{op.title} takes {', '.join(op.given)}, each once")
        return {**dict(zip(op.given, arguments, strict=False)), **keywords}

    def _refuse_tangents(self, given: Arguments) -> None:
        with torch.no_grad():  # a tensor that needs gradients passes, as it does into any Triton kernel
            for name, value in given.items():
                if isinstance(value, torch.Tensor):
                    refuse_derivatives(name, value)

    def _prepare(self, given: Arguments) -> tuple[Prepared, Problem]:
        op = self._op
        for name, value in given.items():
            if isinstance(value, torch.Tensor) and has_no_memory(value):
                raise UnsupportedError(f"{name} of {op.title} is a {type(value).__name__}, with no address: unwrap it")
        # Detached, so that one tensor given twice is two objects, which later calls may fill differently.
        given = {name: value.detach() if isinstance(value, torch.Tensor) else value for name, value in given.items()}
        tensors = [value for value in given.values() if isinstance(value, torch.Tensor)]
        complete = op.complete(given, f"a call of {op.title}")
        if len(devices := {str(tensor.device) for tensor in tensors}) != 1:
            raise InvalidInputError(f"{op.title} needs tensors on one device, not on {sorted(devices)}")
        problem = op.problem_from_json({name: complete[name] for name in op.key})
        gpu = require_gpu(tensors[0].device)

        def bind(choice: lookup.Choice) -> Prepared:
            launches = op.plan(problem, choice.config, Tensors(complete), gpu.target)
            return prepare_launches(launches, tensors, source=choice.source)

        return first_that_launches(op, problem, gpu, bind), problem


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


def _flattened(config: Any) -> Config:
    if not isinstance(config, Mapping):
        if not hasattr(config, "all_kwargs"):
            raise InvalidInputError(f"each of configs must be a triton.Config or a dict, not {config!r}")
        if config.pre_hook is not None:
            raise UnsupportedError(
                "a config's pre_hook cannot be stored: do its work in the kernel, or before the call"
            )
        config = {name: value for name, value in config.all_kwargs().items() if (name, value) != ("num_ctas", 1)}
    for name, value in config.items():
        if not isinstance(value, int | str):
            raise InvalidInputError(f"a config's {name} must be a whole number, a flag or text, not {value!r}")
    return dict(config)


def _check(op: KernelOp) -> None:
    if op.name in BUILT_IN:
        raise InvalidInputError(f"{op.name} is a built-in op's name: give yours another with name=")
    for argument, function in (("grid", op.grid), ("inputs", op.inputs), ("reference", op.reference)):
        if not callable(function):
            raise InvalidInputError(f"{argument} of {op.title} must be a function, not {function!r}")
    if op.tolerance is not None and not (isinstance(op.tolerance, int | float) and op.tolerance >= 0):
        raise InvalidInputError(f"tolerance of {op.title} must be a number from 0, not {op.tolerance!r}")
    if not op.configs:
        raise InvalidInputError(f"{op.title} needs at least one config")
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
