"""A mask that is only a window, lengths and padding: it is described, and never built."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from autotune.dispatch import warn_once
from autotune.transformers.windows import Window
from autotune_kernels.attention.problem import UNBOUNDED


class WindowMask(Tensor):
    """To our attention function, a description. To any other code, eager attention's [batch, 1, q_len, keys] mask."""

    window: Window
    unpadded: Tensor | None
    """int32 [batch]: how many of the last columns lie after the left padding."""
    ends: Tensor | None
    """int32 [batch]: the column after each sequence's last key. The last query stands at that key."""
    top_left: bool
    """Whether query i stands at column i instead, as it does before right padding."""
    built: Tensor | None
    _leftpads: dict[int, Tensor]
    _like: Tensor
    """Empty. torch.compile wants a wrapper to hold at least one tensor."""

    def __new__(
        cls,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        window: Window,
        unpadded: Tensor | None = None,
        ends: Tensor | None = None,
        top_left: bool = False,
    ) -> "WindowMask":
        mask: WindowMask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.window, mask.unpadded, mask.ends, mask.top_left = window, unpadded, ends, top_left
        mask.built, mask._leftpads, mask._like = None, {}, torch.empty(0, dtype=dtype, device=device)
        return mask

    def visible(self) -> Tensor:
        q_len, key_count = self.shape[2:]
        ends = key_count if self.ends is None else self.ends[:, None, None, None]
        keys = torch.arange(key_count, device=self.device)
        queries = torch.arange(q_len, device=self.device)[:, None] + (0 if self.top_left else ends - q_len)
        left, right = (key_count + q_len if side == UNBOUNDED else side for side in self.window)
        visible = (keys >= queries - left) & (keys <= queries + right) & (keys < ends)
        if self.unpadded is not None:
            visible = visible & (keys >= key_count - self.unpadded[:, None, None, None])
        return visible.expand(self.shape)

    def build(self) -> Tensor:
        if self.built is None:
            self.built = additive(self.visible(), self.dtype)
        return self.built

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """A model spread over several GPUs moves the mask to each layer's."""
        like = self._like.to(*args, **kwargs)
        if like.dtype != self.dtype or self.built is not None:
            return super().to(*args, **kwargs)
        return self if like.device == self.device else self._resized(self.shape, like.device)

    def __getitem__(self, index: Any) -> Tensor:
        """Models cut the mask to the keys that it has anyway, or to the last queries."""
        is_box = isinstance(index, tuple) and len(index) == self.ndim and all(type(part) is slice for part in index)
        if is_box and self.built is None:
            batch, heads, rows, keys = (range(size)[part] for size, part in zip(self.shape, index, strict=True))
            shape = (self.shape[0], 1, len(rows), self.shape[3])
            last_rows = range(0 if self.top_left else self.shape[2] - len(rows), self.shape[2])
            if (batch, heads, rows, keys) == (range(shape[0]), range(1), last_rows, range(shape[3])):
                return self._resized(shape, self.device)
        return super().__getitem__(index)

    def _resized(self, shape: tuple[int, ...], device: torch.device) -> "WindowMask":
        unpadded, ends = (None if each is None else each.to(device) for each in (self.unpadded, self.ends))
        return WindowMask(shape, self.dtype, device, self.window, unpadded, ends, self.top_left)

    # With these two, torch.compile takes it as an input, as it must under transformers' static cache.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [name for name in ("_like", "unpadded", "ends") if getattr(self, name) is not None]
        return names, (self.window, self.top_left)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], rest: Any, shape: Any, strides: Any) -> "WindowMask":
        like, (window, top_left) = tensors["_like"], rest
        mask = WindowMask(
            shape, like.dtype, like.device, window, tensors.get("unpadded"), tensors.get("ends"), top_left
        )
        mask._like = like
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WindowMask(shape={tuple(self.shape)}, window={self.window})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        warn_once("this model reads its attention mask itself, so autotune builds the mask in full, which is slower")
        args, kwargs = tree_map_only(cls, cls.build, (args, kwargs or {}))
        return func(*args, **kwargs)


def leftpad_of(mask: WindowMask, key_count: int, starts: Tensor | None = None, appended: int = 0) -> Tensor | None:
    """For a layer whose last key is in slot `key_count - 1`.

    A QuantizedCache also says where its new tokens start, and how many they are: Gemma 4 drops some of their queries.
    """
    if mask.unpadded is None:
        return None
    if torch.compiler.is_compiling():  # which would not look into a method
        return (key_count - mask.unpadded).clamp(min=0)
    if key_count not in mask._leftpads:
        end = key_count if starts is None else starts + appended  # a CUDA graph must read it on the device
        mask._leftpads[key_count] = (end - mask.unpadded).clamp(min=0)
    return mask._leftpads[key_count]


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, torch.zeros((), dtype=dtype, device=visible.device), torch.finfo(dtype).min)
