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
        mask.built, mask._leftpads = None, {}
        return mask

    def leftpad(self, key_count: int, starts: Tensor | None = None) -> Tensor | None:
        """For a layer whose last key is in slot `key_count - 1`. A cache gives the slots of its new tokens too."""
        if self.unpadded is None:
            return None
        if torch.compiler.is_compiling():
            return (key_count - self.unpadded).clamp(min=0)
        if key_count not in self._leftpads:
            end = key_count if starts is None else starts + self.shape[2]  # a CUDA graph must read it on the device
            self._leftpads[key_count] = (end - self.unpadded).clamp(min=0)
        return self._leftpads[key_count]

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
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if like.dtype != self.dtype or self.built is not None:
            return super().to(*args, **kwargs)
        return self if like.device == self.device else self._like(self.shape, like.device)

    def __getitem__(self, index: Any) -> Tensor:
        """Models cut the mask to the keys that it has anyway, or to the last queries."""
        is_box = isinstance(index, tuple) and len(index) == self.ndim and all(type(part) is slice for part in index)
        if is_box and self.built is None:
            batch, heads, rows, keys = (range(size)[part] for size, part in zip(self.shape, index, strict=True))
            shape = (self.shape[0], 1, len(rows), self.shape[3])
            last_rows = range(0 if self.top_left else self.shape[2] - len(rows), self.shape[2])
            if (batch, heads, rows, keys) == (range(shape[0]), range(1), last_rows, range(shape[3])):
                return self._like(shape, self.device)
        return super().__getitem__(index)

    def _like(self, shape: tuple[int, ...], device: torch.device) -> "WindowMask":
        unpadded, ends = (None if each is None else each.to(device) for each in (self.unpadded, self.ends))
        return WindowMask(shape, self.dtype, device, self.window, unpadded, ends, self.top_left)

    # With these two, torch.compile takes it as an input, as it must under transformers' static cache.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [name for name in ("unpadded", "ends") if getattr(self, name) is not None]
        return names, (self.dtype, self.device, self.window, self.top_left)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], rest: Any, shape: Any, strides: Any) -> "WindowMask":
        dtype, device, window, top_left = rest
        return WindowMask(shape, dtype, device, window, top_left=top_left, **tensors)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WindowMask(shape={tuple(self.shape)}, window={self.window})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        warn_once("this model reads its attention mask itself, so autotune builds the mask in full, which is slower")
        args, kwargs = tree_map_only(cls, cls.build, (args, kwargs or {}))
        return func(*args, **kwargs)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, torch.zeros((), dtype=dtype, device=visible.device), torch.finfo(dtype).min)
