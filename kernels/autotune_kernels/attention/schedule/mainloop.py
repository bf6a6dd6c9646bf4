"""Makes a kernel of a schedule and a variant's mainloop."""

import functools
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from autotune_kernels.op import Launch


def with_mainloop(draft: Launch, attend: Any, arguments: dict[str, Any], **options: Any) -> Launch:
    """`attend` is a `triton.jit` or `gluon.jit` function that takes a work tile, as `attend_portable` does.

    `arguments` hold its constants LOOP, K and V, and replace any of the draft's.
    """
    kernel, arange = _compiled_alike(draft.kernel, attend)
    return launch_of(
        kernel, draft.grid, {**draft.arguments, "ATTEND": attend, "ARANGE": arange, **arguments}, **options
    )


def launch_of(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any], **options: Any) -> Launch:
    """Takes those of `arguments` that the kernel has."""
    return Launch(kernel, grid, {name: arguments[name] for name in kernel.arg_names}, options)


@triton.jit
def _arange(LANES: tl.constexpr) -> tl.tensor:
    return tl.arange(0, LANES)


@functools.cache
def _compiled_alike(schedule: Callable[..., None], attend: Any) -> tuple[Any, Any]:
    jit, arange = triton.jit, _arange
    if isinstance(attend, triton.JITFunction) and attend.is_gluon():
        from triton.experimental import gluon

        from autotune_kernels.attention.common import gluon_tiles

        jit, arange = gluon.jit, gluon_tiles.arange
    name = f"{attend.fn.__name__.removeprefix('attend_')}_{schedule.__name__}"  # as profiles will show it
    numbers = [parameter for parameter, annotation in schedule.__annotations__.items() if annotation is tl.tensor]
    return jit(schedule, repr=lambda _: name, do_not_specialize=numbers), arange
