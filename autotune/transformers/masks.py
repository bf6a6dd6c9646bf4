"""The mask function. A mask that is only causality or a window, and left padding, is described, and never built."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import causal_mask_function, eager_mask, sdpa_mask

from autotune.dispatch import warn_once
from autotune_kernels.attention.problem import UNBOUNDED

_CAUSAL, _EVERY_KEY = (UNBOUNDED, 0), (UNBOUNDED, UNBOUNDED)


class WindowMask(Tensor):
    """To our attention function, a description. To any other code, eager attention's [batch, 1, q_len, keys] mask."""

    window: tuple[int, int]
    """Keys seen before and after a query's own position, as in flash-attn."""
    end: int
    """The position after the last query and key."""
    padding: Tensor | None
    """int32 [batch]: the position of each sequence's first token."""
    built: Tensor | None
    _leftpads: dict[int, Tensor]

    @classmethod
    def describing(
        cls,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        window: tuple[int, int],
        end: int,
        padding: Tensor | None,
    ) -> "WindowMask":
        mask: WindowMask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.window, mask.end, mask.padding, mask.built, mask._leftpads = window, end, padding, None, {}
        return mask

    def leftpad(self, key_count: int) -> Tensor | None:
        """`cache_leftpad` for a layer that holds the last `key_count` keys."""
        if self.padding is None:
            return None
        if key_count not in self._leftpads:
            self._leftpads[key_count] = (self.padding - (self.end - key_count)).clamp(min=0)
        return self._leftpads[key_count]

    def visible(self) -> Tensor:
        q_len, key_count = self.shape[2:]
        keys = torch.arange(self.end - key_count, self.end, device=self.device)
        queries = torch.arange(self.end - q_len, self.end, device=self.device)[:, None]
        left, right = (self.end if side == UNBOUNDED else side for side in self.window)
        visible = (keys >= queries - left) & (keys <= queries + right)
        if self.padding is not None:
            visible = visible & (keys >= self.padding[:, None, None, None])
        return visible.expand(self.shape)

    def build(self) -> Tensor:
        if self.built is None:
            self.built = _additive(self.visible(), self.dtype)
        return self.built

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """A model spread over several GPUs moves the mask to each layer's."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.dtype != self.dtype or self.built is not None:
            return super().to(*args, **kwargs)
        if like.device == self.device:
            return self
        padding = None if self.padding is None else self.padding.to(like.device)
        return self.describing(self.shape, self.dtype, like.device, self.window, self.end, padding)

    def __getitem__(self, index: Any) -> Tensor:
        """Models cut the mask to the keys that it has anyway, or to the last queries."""
        is_box = isinstance(index, tuple) and len(index) == self.ndim and all(type(part) is slice for part in index)
        if is_box and self.built is None:
            batch, heads, rows, keys = (range(size)[part] for size, part in zip(self.shape, index, strict=True))
            shape = (self.shape[0], 1, len(rows), self.shape[3])
            last_rows = range(self.shape[2] - len(rows), self.shape[2])
            if (batch, heads, rows, keys) == (range(shape[0]), range(1), last_rows, range(shape[3])):
                return self.describing(shape, self.dtype, self.device, self.window, self.end, self.padding)
        return super().__getitem__(index)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        warn_once("this model reads its attention mask itself, so autotune builds the mask in full, which is slower")
        args, kwargs = tree_map_only(cls, cls.build, (args, kwargs or {}))
        return func(*args, **kwargs)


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
    config, local_size = options.get("config"), options.get("local_size")
    window = getattr(config, "sliding_window", None)
    is_plain = options.pop("allow_is_causal_skip", True)
    is_bidirectional = options.get("allow_is_bidirectional_skip")  # and has no overlay
    options |= {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "device": device,
    }
    end = kv_offset + kv_length
    if (
        torch.compiler.is_compiling()
        # Signs of a static cache, whose steps transformers compiles.
        or isinstance(q_offset, Tensor)
        or (q_length == 1 and not is_plain)
        or q_offset + q_length != end
        or (is_bidirectional and not local_size)
        or not _is_left_padded(attention_mask := _unless_full(attention_mask, end), end)
    ):
        mask: Tensor | None = eager_mask(dtype=dtype, **options)
        return mask

    padding = None if attention_mask is None else (~attention_mask).sum(-1, dtype=torch.int32)
    shape = (batch_size, 1, q_length, kv_length)
    describe = functools.partial(WindowMask.describing, shape, dtype, torch.device(device), end=end, padding=padding)
    if is_bidirectional and local_size:
        return describe((local_size, local_size))
    if is_plain and mask_function is causal_mask_function and kv_offset == 0:
        return describe(_CAUSAL)
    if is_plain and window and local_size == window and not getattr(config, "attention_chunk_size", None):
        return describe((window - 1, 0))

    # An overlay often changes nothing: Gemma 3 adds the one for images to a prompt that has none.
    visible = sdpa_mask(allow_is_causal_skip=False, **options)
    assert visible is not None
    whole = [_CAUSAL, _EVERY_KEY] if kv_offset == 0 else []
    sliding = [(window - 1, 0), (window - 1, window - 1)] if window else []
    for candidate in sliding + whole if local_size else whole + sliding:  # on a short prompt, both would fit
        if torch.equal(visible, (described := describe(candidate)).visible()):
            return described
    return _additive(visible, dtype)


def _unless_full(attention_mask: Tensor | None, end: int) -> Tensor | None:
    if attention_mask is None or (attention_mask.shape[1:] == (end,) and attention_mask.all()):
        return None
    return attention_mask.bool()


def _is_left_padded(attention_mask: Tensor | None, end: int) -> bool:
    if attention_mask is None:
        return True
    return attention_mask.shape[1:] == (end,) and bool((attention_mask[:, 1:] >= attention_mask[:, :-1]).all())


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, torch.zeros((), dtype=dtype, device=visible.device), torch.finfo(dtype).min)
