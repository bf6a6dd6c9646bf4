"""What every plan needs of a problem: the kernels' compile-time constants, and the Gluon kernels themselves."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

from autotune_kernels.attention import operands
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.common.arguments import PAGE_RUN, AttentionSpec, CacheSpec
from autotune_kernels.attention.problem import UNBOUNDED, AttentionProblem
from autotune_kernels.attention.tiles import has_small_pages, narrowest_tile, padded_width, split_widths
from autotune_kernels.errors import NotInterpretedError, UnsupportedError
from autotune_kernels.quant.formats import KV_FORMATS, UNQUANTIZED
from autotune_kernels.runtime.numerics import INTERPRETED
from autotune_kernels.runtime.targets import Target


def attention_spec(problem: AttentionProblem, call: AttentionCall, target: Target) -> AttentionSpec:
    """The schedule and the variant set the rest."""
    left, right = problem.reach
    page_size = problem.page_size or 0
    return AttentionSpec(
        group_size=problem.group_size,
        packed_heads=problem.group_size,
        page_size=page_size,
        page_run=page_size and (1 if has_small_pages(problem) else PAGE_RUN),
        left_bounded=left != UNBOUNDED,
        right_bounded=right != UNBOUNDED,
        top_left=call.top_left,
        dependent_launch=target.capability >= 90 and not INTERPRETED,
    )


def cache_specs(
    problem: AttentionProblem, is_portable: bool, *, staged: bool = False, allows_tail: bool = True
) -> dict[str, CacheSpec]:
    """K and V. The portable kernel pads to a size that its matmuls take, and may read K as two tiles."""

    def spec(kv_quant: str, dim: int, has_tail: bool) -> CacheSpec:
        kv_quant = UNQUANTIZED if staged else kv_quant
        narrowest = narrowest_tile(problem, kv_quant) if is_portable else 16
        width, tail_width = split_widths(dim, narrowest) if has_tail else (padded_width(dim, narrowest), 0)
        kv_format = KV_FORMATS[kv_quant]
        headroom = kv_format.scale_bits if problem.dtype == "bf16" else 0
        return CacheSpec(kv_quant, dim, width, tail_width, kv_format.planes, headroom)

    k = spec(problem.k_quant, problem.head_dim, is_portable and allows_tail)
    return {"K": k, "V": spec(problem.v_quant, problem.v_head_dim, False)}


def gluon_function(module: str, name: str) -> Any:
    # Gluon is experimental. If a later Triton changes it, only these kernels are lost.
    try:
        kernel = getattr(importlib.import_module(f"autotune_kernels.attention.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(f"{name} does not load under this Triton: {error}") from error
    if INTERPRETED:
        raise NotInterpretedError(f"{name} does not run in Triton's interpreter")
    return kernel


def for_async_copies(variant: str, problem: AttentionProblem, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What a kernel that loads by `kv_copy` adds to a schedule's arguments."""
    for name in "kv":
        if not operands.suits_async_copies(arguments[name]):
            raise UnsupportedError(
                f"the {variant} variant needs contiguous rows of {name} that are 4n bytes apart, and start as aligned"
            )
    own: dict[str, Any] = cache_specs(problem, False)
    if problem.page_size and arguments["lengths"].cache_leftpad is not None and problem.reach[0] == UNBOUNDED:
        # Tiles start where a run of a page does, so the padding before the first key has to be masked.
        own |= {"SPEC": dataclasses.replace(arguments["SPEC"], left_bounded=True), "window_left": arguments["capacity"]}
    return own
