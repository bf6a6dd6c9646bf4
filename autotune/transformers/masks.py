"""The mask function. It builds a mask only where a window, lengths and padding cannot say the same."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from autotune.transformers.call import EVERY_KEY
from autotune.transformers.window_mask import WindowMask, additive
from autotune.transformers.windows import CAUSAL, Window, window_of


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor | None:
    """Runs once a step for each kind of layer, and is the only place that waits for the device."""
    options |= {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "device": device,
        "allow_is_causal_skip": False,
    }
    device = torch.device(device)
    like = ((batch_size, 1, q_length, kv_length), dtype, device)
    build: Callable[[], Tensor | None] = functools.partial(eager_mask, dtype=dtype, **options)
    describe = functools.partial(_described, like, q_offset - kv_offset, kv_offset, attention_mask)
    if torch.compiler.is_compiling():  # which can see neither padding nor into a closure
        return describe(CAUSAL) if attention_mask is None and mask_function is causal_mask_function else build()
    cannot_wait = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if cannot_wait and attention_mask is not None:
        return build()
    if window := window_of(mask_function):
        if (mask := describe(window)) is None:
            return build()
        hides_nothing = window == EVERY_KEY and mask.unpadded is None and mask.ends is None
        return None if hides_nothing and options.get("allow_is_bidirectional_skip") else mask
    if cannot_wait:
        return build()

    # A chunk, or a model's own overlay, often changes nothing.
    options["allow_is_bidirectional_skip"] = False
    visible = sdpa_mask(**options)
    assert visible is not None
    size = getattr(options.get("config"), "sliding_window", None)
    whole = [CAUSAL, EVERY_KEY] if kv_offset == 0 else []
    sliding = [(size - 1, 0), (size - 1, size - 1)] if size else []
    for candidate in sliding + whole if options.get("local_size") else whole + sliding:  # a short prompt fits both
        if (mask := describe(candidate)) is not None and torch.equal(visible, mask.visible()):
            return mask
    return additive(visible, dtype)


def _described(
    like: tuple[tuple[int, ...], torch.dtype, torch.device],
    first_query: int | Tensor,
    kv_offset: int,
    attention_mask: Tensor | None,
    window: Window,
) -> WindowMask | None:
    """`first_query` is the column that the first query stands at."""
    (batch, _, q_len, columns), _, device = like
    used, ends = columns if window == EVERY_KEY else first_query + q_len, None
    if isinstance(used, Tensor) or used != columns:  # a static cache, whose last slots are empty
        if window[1] != 0:
            return None
        ends = torch.zeros(batch, dtype=torch.int32, device=device).add_(used)
    unpadded = None
    if window == CAUSAL and kv_offset > 0:  # a cache that slides where the mask does not: its older keys count as gone
        unpadded = torch.full((batch,), columns, dtype=torch.int32, device=device)
    if attention_mask is None:
        return WindowMask(*like, window, unpadded, ends)
    used = int(used)
    is_token = attention_mask[:, kv_offset : kv_offset + used].bool()
    if is_token.shape != (batch, used):
        return None
    if is_token.all():
        return WindowMask(*like, window, unpadded, ends)
    tokens = is_token.sum(-1, dtype=torch.int32)
    if (is_token[:, 1:] >= is_token[:, :-1]).all():
        return WindowMask(*like, window, unpadded=tokens + (columns - used), ends=ends)
    if (window == EVERY_KEY or first_query == 0) and (is_token[:, 1:] <= is_token[:, :-1]).all():
        return WindowMask(*like, window, ends=tokens, top_left=window != EVERY_KEY)
    return None
