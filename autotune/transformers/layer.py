"""The layers of a QuantizedCache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from autotune.api.arguments import Cache
from autotune.transformers.shared import DeviceLength, Shared
from autotune.transformers.step import Step
from autotune_kernels.attention.problem import MAX_DECODE_Q_LEN
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.kv_cache.quantized import QuantizedKV, map_rows
from autotune_kernels.quant.formats import UNQUANTIZED

_LEAST_SPARE_TOKENS = 32
_SPARE_FRACTION = 64
_TOKEN_ALIGNMENT = 16
_TOKENS_FOR_LATER_CHUNKS = 2048


class QuantizedLayer(CacheLayerMixin):
    """Buffers [batch, capacity, kv_heads, dim] whose first `stored` slots hold the latest tokens.

    They keep their shape from step to step, so the dispatcher knows each call at once. When they are full, the tokens
    that still matter move to the front, or to larger buffers. With `max_cache_len`, every decode step finds them in the
    same buffers: a sliding layer leaves those only while it reads a prompt.
    """

    keys: Any
    values: Any
    is_croppable = True

    def __init__(self, shared: Shared, window: int | None) -> None:
        CacheLayerMixin.__init__(self)  # type: ignore[no-untyped-call]
        self.shared, self.window, self.is_sliding = shared, window, window is not None
        self.record_past = self._awaits_chunks = False
        self.seen = self.stored = self.capacity = self._committed = 0
        self._home: tuple[Cache, Cache] | None = None
        self._unwritten: Step | None = None

    @property
    def is_compileable(self) -> bool:  # type: ignore[override]
        return self.shared.max_cache_len is not None

    @property
    def nbytes(self) -> int:
        buffers = {id(each): each for each in (self.keys, self.values, *(self._home or ())) if each is not None}
        return sum(each.nbytes for each in buffers.values())

    def reset(self) -> None:
        self.record_past, self._awaits_chunks, self._unwritten = False, False, None
        self.seen = self.stored = self._committed = 0
        if self._home is None:
            self.keys = self.values = None
            self.is_initialized, self.capacity = False, 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.keys = _no_tokens(key_states, self.shared.formats[0], value_states.dtype)
        self.values = _no_tokens(value_states, self.shared.formats[1], value_states.dtype)
        self.dtype, self.is_initialized = value_states.dtype, True
        self._settle()

    def _settle(self) -> None:
        """Follows a change of the batch."""
        self._batch, self.capacity = self.keys.shape[:2]
        key = (self.window, self._batch, self.keys.device)
        if key not in self.shared.starts:
            self.shared.starts[key] = DeviceLength((self._batch,), torch.int32, self.keys.device)
        self._starts, self._home = self.shared.starts[key], None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        batch, _, count, _ = key_states.shape
        if not self.is_initialized or (self.seen == 0 and not self._is_made_for(value_states)):
            QuantizedLayer.lazy_initialization(self, key_states, value_states)
        if batch != self._batch:
            raise InvalidInputError(
                f"this QuantizedCache holds a batch of {self._batch}, not {batch}: reset() it, or make another"
            )
        if key_states.dtype != value_states.dtype:  # under autocast, rotary embedding leaves keys in fp32
            key_states = key_states.to(value_states.dtype)
        starts = self.make_room(count)
        columns = self._visible(self.seen) + count
        self.advance(count)
        new = key_states, value_states
        step = self._unwritten = Step(
            self.shared, self.finish_step, self.keys, self.values, self.capacity, *new, starts, self.stored, columns
        )
        return step, step

    def _is_made_for(self, states: Tensor) -> bool:
        return (self._batch, self.dtype, self.keys.device) == (len(states), states.dtype, states.device)

    def make_room(self, count: int) -> Tensor:
        """All that the host does before a step. Returns where each sequence's new tokens go."""
        if self._unwritten is not None:
            self._flush()
        self._check_limit(count)
        if self.stored + count > self.capacity:
            self._move(count, self._room_for_later_chunks(count))
        elif count == 1 and self._is_oversized():
            self._move(count)
        return self._starts.set(self.stored)

    def advance(self, count: int) -> None:
        self.stored += count
        self.seen += count

    def finish_step(self) -> None:
        """Called once the new tokens are written. A sliding layer lets go of a long prompt here."""
        self._unwritten = None
        if self.window and not (self.record_past or self._awaits_chunks) and self.capacity > _capacity_for(self.window):
            self._move(room=1)

    def _flush(self) -> None:
        if self._unwritten is not None:  # `update` was called, but not by a model
            self._unwritten.append()
            self.finish_step()

    def _check_limit(self, count: int) -> None:
        limit = self.shared.max_cache_len
        if limit is not None and self.seen + count > limit:
            raise InvalidInputError(
                f"this QuantizedCache has max_cache_len={limit}: it holds {self.seen} tokens, and cannot take {count} "
                "more. Give it room for the prompt and max_new_tokens, and reset() it between prompts"
            )

    def _visible(self, seen: int) -> int:
        """How many of `seen` tokens a later one can see."""
        return seen if self.window is None else min(seen, self.window - 1)

    def _kept(self) -> int:
        """The tokens that a later one can see, even after a `crop`."""
        drafts = self.seen - self._committed if self.record_past else 0
        return min(self._visible(self.seen - drafts) + drafts, self.stored)

    def _room_for_later_chunks(self, count: int) -> int:
        """Moving for each chunk of a prompt would cost the host more than the chunk's attention does."""
        rest = self.shared.prompt_length - self.seen - count
        if rest >= 0 and self.window is None and self.shared.max_cache_len is None:
            return rest
        if self.seen == 0 or count <= MAX_DECODE_Q_LEN:
            return 0
        return min(self.window or _TOKENS_FOR_LATER_CHUNKS, _TOKENS_FOR_LATER_CHUNKS) // count * count

    def _is_oversized(self) -> bool:
        if self.shared.max_cache_len is not None:
            return self._home is None or self.keys is not self._home[0]
        return self.capacity > _capacity_for(self._kept() + 1 + MAX_DECODE_Q_LEN)

    def _move(self, room: int, for_later_chunks: int = 0) -> None:
        kept, old = self._kept(), (self.keys, self.values)
        room, self._awaits_chunks = room + for_later_chunks, for_later_chunks > 0
        capacity = _capacity_for(kept + room)
        if (limit := self.shared.max_cache_len) is not None:
            home = min(_aligned(limit), _capacity_for(self.window or limit))
            self._home = self._home or self._buffers(home)
            capacity = home if kept + room <= home else capacity
        if self._home is not None and capacity == self._home[0].shape[1]:
            new = self._home
        else:
            new = old if capacity == self.capacity else self._buffers(capacity)
        first = self.stored - kept
        for sources, targets in zip(old, new, strict=True) if kept else ():
            for source, target in zip(_rows(sources), _rows(targets), strict=True):
                tokens = source.narrow(1, first, kept)
                target.narrow(1, 0, kept).copy_(tokens.clone() if source is target else tokens)
        (self.keys, self.values), self.stored, self.capacity = new, kept, capacity

    def _buffers(self, capacity: int) -> tuple[Cache, Cache]:
        def empty(rows: Tensor) -> Tensor:
            batch, _, heads, width = rows.shape
            head_major = (heads * capacity * width, width, capacity * width, 1)
            return rows.new_empty_strided((batch, capacity, heads, width), head_major)

        with torch.inference_mode(False):
            return _mapped(self.keys, empty), _mapped(self.values, empty)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        self._check_limit(query_length)  # before any layer has changed its state
        visible = self._visible(self.seen)
        return visible + query_length, self.seen - visible

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return min(filter(None, (self.window, self.shared.max_cache_len)), default=-1)

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Keeps tokens that leave the window until the next `crop`, for assisted generation to go back to."""
        self.record_past, self._committed = True, self.seen

    def crop(self, tokens_to_remove: int) -> None:
        """Takes minus the number of tokens to forget or, as early transformers 5 does, the number to keep."""
        self._flush()
        tokens_to_remove = int(tokens_to_remove)  # assisted generation passes a tensor
        count = min(-tokens_to_remove, self.seen) if tokens_to_remove <= 0 else max(self.seen - tokens_to_remove, 0)
        if max(self.stored - count, 0) < self._visible(self.seen - count):
            raise UnsupportedError(f"cannot go back {count} tokens: a sliding layer has dropped the window before them")
        self.seen, self.stored = self.seen - count, max(self.stored - count, 0)
        self._committed = self.seen
        was_recording, self.record_past = self.record_past, False
        self.finish_step()
        self.record_past = was_recording

    def batch_select_indices(self, indices: Tensor) -> None:
        if not self.is_initialized:
            return
        self._flush()
        indices = torch.as_tensor(indices, device=self.keys.device)
        was_home = self._home is not None and self.keys is self._home[0]

        def selected(rows: Tensor) -> Tensor:
            tokens = rows.transpose(1, 2)[:, :, : self.stored][indices]
            new_rows = rows.new_empty_strided((len(tokens), *rows.shape[1:]), rows.stride())
            new_rows[:, : self.stored] = tokens.transpose(1, 2)
            return new_rows

        self.keys, self.values = _mapped(self.keys, selected), _mapped(self.values, selected)
        self._settle()
        self._home = (self.keys, self.values) if was_home else None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(self._batch).repeat_interleave(repeats))


def _aligned(tokens: int) -> int:
    return -(-tokens // _TOKEN_ALIGNMENT) * _TOKEN_ALIGNMENT


def _capacity_for(tokens: int) -> int:
    """Little room to spare, since memory is the point; the moves still cost far less than attention's own reads."""
    return _aligned(tokens + max(tokens // _SPARE_FRACTION, _LEAST_SPARE_TOKENS))


def _mapped(cache: Cache, function: Callable[[Tensor], Tensor]) -> Cache:
    return function(cache) if isinstance(cache, Tensor) else map_rows(cache, function)


def _rows(cache: Cache) -> list[Tensor]:
    """Its tensors that have a row for each token."""
    return [cache] if isinstance(cache, Tensor) else [each for each in (cache.codes, cache.scales) if each.ndim]


def _no_tokens(states: Tensor, kv_quant: str, dtype: torch.dtype) -> Cache:
    batch, heads, _, dim = states.shape
    if kv_quant == UNQUANTIZED:
        return states.new_empty((batch, 0, heads, dim), dtype=dtype)
    return QuantizedKV.zeros((batch, 0, heads, dim), kv_quant, states.device)
