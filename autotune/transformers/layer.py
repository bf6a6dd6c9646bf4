"""One layer of a QuantizedCache, and what it hands to the attention function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from autotune.api.append import append_kv
from autotune.api.arguments import Cache
from autotune.api.checks import DTYPE_NAMES
from autotune.api.derivatives import refuse_derivatives
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.kv_cache.quantized import QuantizedKV, map_rows, write_rows
from autotune_kernels.quant.formats import UNQUANTIZED

_LEAST_SPARE_TOKENS = 32
_SPARE_FRACTION = 64
_TOKEN_ALIGNMENT = 16


class Lengths:
    """Lengths as device tensors. Layers of one kind hold equally many tokens, so a step makes one for each kind."""

    def __init__(self) -> None:
        self._recent: dict[tuple[int, int, torch.device], Tensor] = {}

    def get(self, length: int, batch: int, device: torch.device) -> Tensor:
        key = (length, batch, device)
        if key not in self._recent:
            if len(self._recent) >= 16:
                self._recent.clear()
            self._recent[key] = torch.full((batch,), length, dtype=torch.int32, device=device)
        return self._recent[key]


@dataclass(eq=False, slots=True)
class Step:
    """Stands for a layer's keys and values, which only our attention function can read.

    The new tokens are not in the buffers yet: attention appends them, which saves a call. Doing so twice is harmless.
    """

    layer: "QuantizedLayer"
    keys: Cache
    values: Cache
    new_keys: Tensor
    new_values: Tensor
    starts: Tensor
    end: int
    """The slot after the last new token."""

    def append(self) -> None:
        batch, count = self.new_keys.shape[:2]
        if self.new_keys.dtype in DTYPE_NAMES:
            firsts = torch.arange(batch, device=self.starts.device) * self.keys.shape[1] + (self.end - count)
            slots = (firsts[:, None] + torch.arange(count, device=firsts.device)).flatten()
            append_kv(self.keys, self.values, self.new_keys.flatten(0, 1), self.new_values.flatten(0, 1), slots)
        else:
            refuse_derivatives("k", self.new_keys)
            refuse_derivatives("v", self.new_values)
            index = (slice(None), slice(self.end - count, self.end))
            write_rows(self.keys, index, self.new_keys)
            write_rows(self.values, index, self.new_values)

    def to(self, *args: Any, **kwargs: Any) -> "Step":
        """Layers that share another's keys move them to their own device first."""
        if self.new_keys.to(*args, **kwargs) is not self.new_keys:
            self._refuse()
        return self

    def _refuse(self) -> NoReturn:
        raise UnsupportedError(
            f"model type {self.layer.model_type} reads its cached keys itself, and a QuantizedCache hands them only to "
            'autotune\'s kernels: load it with attn_implementation="autotune", or if it is, use the default cache'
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


class QuantizedLayer(CacheLayerMixin):
    """Buffers [batch, capacity, kv_heads, dim] whose first `stored` slots hold the latest tokens.

    They keep their shape from step to step, so the dispatcher knows each call at once. When they are full, the tokens
    that still matter move to new ones, with a little room to spare.
    """

    keys: Any
    values: Any
    is_croppable = True

    def __init__(self, formats: tuple[str, str], window: int | None, lengths: Lengths, model_type: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.formats, self.window, self.lengths, self.model_type = formats, window, lengths, model_type
        self.is_sliding = window is not None
        self.reset()

    def reset(self) -> None:
        self.keys = self.values = None
        self.is_initialized = self.record_past = False
        self.seen = self.stored = self.capacity = 0
        self._unwritten: Step | None = None

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.keys = _no_tokens(key_states, self.formats[0], value_states.dtype)
        self.values = _no_tokens(value_states, self.formats[1], value_states.dtype)
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self._flush()
        batch, _, count, _ = key_states.shape
        if batch != self.keys.shape[0]:
            raise InvalidInputError(
                f"this QuantizedCache holds a batch of {self.keys.shape[0]}, not {batch}: reset() it, or make another"
            )
        if key_states.dtype != value_states.dtype:  # under autocast, rotary embedding leaves keys in fp32
            key_states = key_states.to(value_states.dtype)
        if self.stored + count > self.capacity:
            self._move(room=count)
        starts = self.lengths.get(self.stored, batch, key_states.device)
        self.stored += count
        self.seen += count
        new_keys, new_values = key_states.transpose(1, 2), value_states.transpose(1, 2)
        step = self._unwritten = Step(self, self.keys, self.values, new_keys, new_values, starts, self.stored)
        return step, step

    def finish_step(self) -> None:
        """Called once the new tokens are written. A sliding layer lets go of a long prompt here."""
        self._unwritten = None
        if self.window is not None and not self.record_past and self.capacity > _capacity_for(self.window):
            self._move(room=1)

    def _flush(self) -> None:
        if self._unwritten is not None:  # `update` was called, but not by a model
            self._unwritten.append()
            self.finish_step()

    def _visible(self, seen: int) -> int:
        """How many of `seen` tokens a later one can see."""
        return seen if self.window is None else min(seen, self.window - 1)

    def _move(self, room: int) -> None:
        kept = self.stored if self.record_past else self._visible(self.stored)
        first, capacity = self.stored - kept, _capacity_for(kept + room)

        def moved(rows: Tensor) -> Tensor:
            batch, _, heads, width = rows.shape
            head_major = (heads * capacity * width, width, capacity * width, 1)
            new_rows = rows.new_empty_strided((batch, capacity, heads, width), head_major)
            if kept:
                new_rows.narrow(1, 0, kept).copy_(rows.narrow(1, first, kept))
            return new_rows

        self._map_buffers(moved)
        self.stored, self.capacity = kept, capacity

    def _map_buffers(self, function: Callable[[Tensor], Tensor]) -> None:
        self.keys = function(self.keys) if isinstance(self.keys, Tensor) else map_rows(self.keys, function)
        self.values = function(self.values) if isinstance(self.values, Tensor) else map_rows(self.values, function)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        visible = self._visible(self.seen)
        return visible + query_length, self.seen - visible

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return self.window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Keeps tokens that leave the window until the next `crop`, for assisted generation to go back to."""
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """Takes minus the number of tokens to forget or, as early transformers 5 does, the number to keep."""
        self._flush()
        tokens_to_remove = int(tokens_to_remove)  # assisted generation passes a tensor
        count = min(-tokens_to_remove, self.seen) if tokens_to_remove <= 0 else max(self.seen - tokens_to_remove, 0)
        if max(self.stored - count, 0) < self._visible(self.seen - count):
            raise UnsupportedError(f"cannot go back {count} tokens: a sliding layer has dropped the window before them")
        self.seen, self.stored = self.seen - count, max(self.stored - count, 0)
        was_recording, self.record_past = self.record_past, False
        self.finish_step()
        self.record_past = was_recording

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            self._flush()
            indices = torch.as_tensor(indices, device=self.keys.device)
            self._map_buffers(lambda rows: rows.transpose(1, 2)[indices].transpose(1, 2))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(self.keys.shape[0]).repeat_interleave(repeats))


def _capacity_for(tokens: int) -> int:
    """Little room to spare, since memory is the point; the moves still cost far less than attention's own reads."""
    wanted = tokens + max(tokens // _SPARE_FRACTION, _LEAST_SPARE_TOKENS)
    return -(-wanted // _TOKEN_ALIGNMENT) * _TOKEN_ALIGNMENT


def _no_tokens(states: Tensor, kv_quant: str, dtype: torch.dtype) -> Cache:
    batch, heads, _, dim = states.shape
    if kv_quant == UNQUANTIZED:
        return states.new_empty((batch, 0, heads, dim), dtype=dtype)
    return QuantizedKV.zeros((batch, 0, heads, dim), kv_quant, states.device)
