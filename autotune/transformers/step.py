"""What a QuantizedCache hands to the attention function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from autotune.api.append import append_kv, append_rotated, is_rotated
from autotune.api.arguments import Cache
from autotune.api.checks import DTYPE_NAMES
from autotune.api.derivatives import refuse_derivatives
from autotune.transformers.shared import Shared
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.kv_cache.quantized import format_of, write_rows
from autotune_kernels.quant.rotation import hadamard


@dataclass(eq=False, slots=True)
class Step:
    """Stands for a layer's keys and values, which only our attention function can read.

    The new tokens are not in the buffers yet: attention appends them, which saves a call. Doing so twice is harmless.
    """

    shared: Shared
    finish: Callable[[], None]
    """Tells the layer that the new tokens are written."""
    keys: Cache
    values: Cache
    capacity: int
    new_keys: Tensor
    """[batch, heads, tokens, dim], as the model gave them."""
    new_values: Tensor
    starts: Tensor
    end: int
    """The slot after the last new token."""
    columns: int
    """How many keys the new tokens can see between them."""

    def append(self) -> None:
        """For new tokens that attention will not see."""
        new_keys, new_values = self.new_keys.transpose(1, 2), self.new_values.transpose(1, 2)
        (batch, count), rotates = new_keys.shape[:2], self.shared.rotates
        if self.new_keys.dtype in DTYPE_NAMES:
            firsts = torch.arange(batch, device=self.starts.device) * self.capacity + (self.end - count)
            slots = (firsts[:, None] + torch.arange(count, device=firsts.device)).flatten()
            tensors = (self.keys, self.values, new_keys.flatten(0, 1), new_values.flatten(0, 1), slots)
            if rotates:
                append_rotated(*tensors, None)
            else:
                append_kv(*tensors)
            return
        for name, cache, new in (("k", self.keys, new_keys), ("v", self.values, new_values)):
            refuse_derivatives(name, new)
            index = (slice(None), slice(self.end - count, self.end))
            write_rows(cache, index, hadamard(new) if rotates and is_rotated(format_of(cache)) else new)

    @property
    def shape(self) -> torch.Size:
        """That of the keys. T5 sizes its position bias by it."""
        batch, heads, _, dim = self.new_keys.shape
        self.shared.reads_host_lengths = True
        return torch.Size((batch, heads, self.columns, dim))

    def to(self, *args: Any, **kwargs: Any) -> "Step":
        """Layers that share another's keys move them to their own device first."""
        if self.new_keys.to(*args, **kwargs) is not self.new_keys:
            self._refuse()
        return self

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(
            f"model type {self.shared.model_type} reads its cached keys itself, and a QuantizedCache hands "
            'them only to autotune\'s kernels: load it with attn_implementation="autotune", or if it is, use the '
            "default cache"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__slots__:
            raise AttributeError(name)
        self._refuse()

    def __getitem__(self, index: Any) -> NoReturn:
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        next(leaf for leaf in leaves if isinstance(leaf, cls))._refuse()
