"""Reads the window out of one of transformers' mask functions, without running it."""

from collections.abc import Callable
from typing import Any

from transformers import masking_utils as masking

from autotune.transformers.call import EVERY_KEY
from autotune_kernels.attention.problem import UNBOUNDED

Window = tuple[int, int]
"""Keys seen before and after a query's own position, as in flash-attn."""

CAUSAL = (UNBOUNDED, 0)

_AND, _OR = masking.and_masks().__code__, masking.or_masks().__code__
_SLIDING = masking.sliding_window_overlay(1).__code__
_BIDIRECTIONAL_SLIDING = masking.sliding_window_bidirectional_overlay(1).__code__
_BLOCKS = masking.blockwise_overlay(None).__code__  # type: ignore[arg-type]


def window_of(function: Callable[..., Any]) -> Window | None:
    """None where the function says more than a window, or is a model's own."""
    if function is masking.causal_mask_function:
        return CAUSAL
    if function is masking.bidirectional_mask_function:
        return EVERY_KEY
    code = getattr(function, "__code__", None)
    if code is _SLIDING:
        return _argument(function) - 1, UNBOUNDED
    if code is _BIDIRECTIONAL_SLIDING:
        return _argument(function), _argument(function)
    if code is _OR:
        parts = [part for part in _argument(function) if not _has_no_blocks(part)]
        return window_of(parts[0]) if len(parts) == 1 else None
    if code is _AND and all(windows := [window_of(part) for part in _argument(function)]):
        left, right = (min(set(sides) - {UNBOUNDED}, default=UNBOUNDED) for sides in zip(*windows, strict=True))
        return left, right
    return None


def _has_no_blocks(function: Callable[..., Any]) -> bool:
    """Gemma 3 adds the overlay for images to a prompt that has none."""
    return getattr(function, "__code__", None) is _BLOCKS and bool((_argument(function) < 0).all())


def _argument(closure: Any) -> Any:
    """What its factory was given."""
    return closure.__closure__[0].cell_contents
