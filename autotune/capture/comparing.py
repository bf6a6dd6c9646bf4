"""Whether two configs give the same results. What a kernel writes is found by watching it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autotune.capture.calls import Call, span_of, view_of
from autotune_kernels.op import Check

CHUNK = 2**22
"""Elements that are compared at once, which bounds the memory that comparing takes."""
COMPARING_BYTES = 40 * CHUNK

_UNITS = 4  # of precision
_TF32_EPS = 2.0**-10
_BF16_EPS = 2.0**-7


class Sandbox:
    """A call on copies of its tensors' whole storages, so that views, aliases and alignment stay as they were."""

    def __init__(self, call: Call, keeps_floats: bool = False) -> None:
        """`keeps_floats` is for a kernel that other values could lead out of bounds, such as a histogram."""
        self.keeps_floats = keeps_floats
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        storages: dict[torch.UntypedStorage, torch.Tensor] = {}
        dtypes: dict[torch.UntypedStorage, set[torch.dtype]] = {}

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            if (storage := tensor.untyped_storage()) not in storages:
                original = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
                shift = original.data_ptr() % 16  # memory from elsewhere than torch's allocator may be off
                storages[storage] = original.new_empty(shift + len(original))[shift:]
                self._copies.append((storages[storage], original))
            copy = storages[storage]
            dtypes.setdefault(copy.untyped_storage(), set()).add(tensor.dtype)
            offset = copy.storage_offset() // tensor.element_size() + tensor.storage_offset()
            return view_of(copy, tensor.dtype, int(offset), tensor.shape, tensor.stride())

        self.call = call.with_tensors(copied)
        spans = map(span_of, self.call.tensors())
        self.spans = list({(span.data_ptr(), len(span), span.dtype): span for span in spans if len(span)}.values())
        self._shrunk = [
            span
            for span in (() if keeps_floats else self.spans)
            if span.is_floating_point() and span.element_size() > 1 and len(dtypes[span.untyped_storage()]) == 1
        ]
        self.restore()

    def restore(self) -> None:
        """Floats are shrunk, each tensor by its own factor: an output often still holds the last step's answer."""
        for copy, original in self._copies:
            copy.copy_(original)
        for place, span in enumerate(self._shrunk):
            span.mul_(1 - (place + 1) / (2 * len(self._shrunk) + 1))


def bytes_of(call: Call) -> int:
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in call.tensors()})


@dataclass
class _Output:
    actual: torch.Tensor
    expected: torch.Tensor
    scale: float
    tolerance: float
    is_summed: bool
    untouched: torch.Tensor | None = None
    """What it held before, if a config may as well leave it alone."""

    def check(self) -> Check:
        check = Check(largest_difference(self.actual, self.expected) / self.scale, self.tolerance)
        if not check.passed and self.untouched is not None and _have_same_bytes(self.actual, self.untouched):
            return Check(0.0, self.tolerance)
        if check.passed or not self.is_summed:
            return check
        total, expected = (float(each.sum(dtype=torch.float32)) for each in (self.actual, self.expected))
        of_total = Check(abs(total - expected) / self.scale, self.tolerance)
        return of_total if of_total.passed else check


class Reference:
    """What one config makes of a sandbox. Any other must write the same, and nothing else.

    The author's declarations loosen that. What is in `reset_to_zero` may hold partial sums, as many as a config likes.
    What is in `restore_value` may be scratch to some configs, as long as the kernel has other outputs.
    """

    def __init__(self, sandbox: Sandbox, launch: Callable[[], object], tuner: Any) -> None:
        sandbox.restore()
        launch()
        results = [span.clone() for span in sandbox.spans]
        sandbox.restore()
        given = sandbox.call.named(tuner.arg_names)
        summed, scratch = (
            {given[name].data_ptr() for name in names if isinstance(given.get(name), torch.Tensor)}
            for names in (tuner.reset_to_zero, tuner.restore_value)
        )
        spans = [
            (span, after, _largest_written(after, span)) for span, after in zip(sandbox.spans, results, strict=True)
        ]
        written = {span.data_ptr() for span, _, scale in spans if scale is not None}
        if written and written <= scratch:
            scratch = set()
        self._outputs: list[_Output] = []
        self._inputs: list[tuple[torch.Tensor, torch.Tensor]] = []
        for span, after, scale in spans:
            is_summed, is_scratch = span.data_ptr() in summed, span.data_ptr() in scratch
            tolerance = _tolerance(span.dtype, sandbox.spans)
            if sandbox.keeps_floats and span.is_floating_point() and not is_scratch:
                whole = max(float(part.nan_to_num(0.0, 0.0, 0.0).abs_().max()) for part, _ in _chunks(after, after))
                if largest_difference(after, span) < tolerance * whole:  # it may be an output that held its answer
                    scale = whole
            if scale is not None or is_summed:
                untouched = span.clone() if is_scratch else None
                self._outputs.append(_Output(span, after, scale or 1.0, tolerance, is_summed, untouched))
            elif not is_scratch:
                self._inputs.append((span, after))
        launch()
        for output in self._outputs:  # atomics may land in any order
            output.tolerance = max(output.tolerance, _UNITS * min(output.check().error, 1e9))

    @property
    def is_telling(self) -> bool:
        """False if the launch wrote nothing but NaN and infinities, or nothing that it would write again."""
        return any(output.tolerance < 1 and bool(output.expected.float().isfinite().any()) for output in self._outputs)

    def check(self) -> Check:
        """Of the sandbox as it now stands."""
        if any(not _have_same_bytes(*pair) and largest_difference(*pair) for pair in self._inputs):
            return Check(math.inf, 0.0)
        return worst(output.check() for output in self._outputs)


def worst(checks: Iterable[Check]) -> Check:
    return max(checks, key=lambda check: (not check.passed, check.error), default=Check(0.0, 0.0))


def largest_difference(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """NaN equals NaN, and is infinitely far from all else."""
    differences = (
        (found - wanted).abs_().masked_fill_(_same(found, wanted), 0).nan_to_num_(math.inf, math.inf).max()
        for found, wanted in _chunks(actual, expected)
    )
    return float(torch.stack(list(differences)).max()) if actual.numel() else 0.0


def _largest_written(after: torch.Tensor, before: torch.Tensor) -> float | None:
    """The largest finite magnitude among the elements that changed, if any did. The others may hold anything."""
    magnitudes = (
        now.nan_to_num(0.0, 0.0, 0.0).abs_().masked_fill_(_same(now, earlier), -1).max()
        for now, earlier in _chunks(after, before)
    )
    largest = float(torch.stack(list(magnitudes)).max())
    return largest if largest >= 0 else None


def _chunks(first: torch.Tensor, second: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    wide = torch.float32 if first.element_size() < 4 or first.dtype == torch.float32 else torch.float64
    for one, other in zip(first.flatten().split(CHUNK), second.flatten().split(CHUNK), strict=True):
        yield one.to(wide), other.to(wide)


def _have_same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    chunks = (each.view(torch.uint8).split(COMPARING_BYTES) for each in (first, second))
    return all(map(torch.equal, *chunks))


def _same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _tolerance(dtype: torch.dtype, spans: Sequence[torch.Tensor]) -> float:
    """A float32 result is only as exact as the TF32 or 16-bit products that it is summed from."""
    if not dtype.is_floating_point:
        return 0.01 if dtype in (torch.int8, torch.uint8) else 0.0  # a quantized value may round the other way
    if all(span.dtype == torch.float64 for span in spans if span.is_floating_point()):
        return 1e-10
    has_halves = any(span.is_floating_point() and span.element_size() <= 2 for span in spans)
    return max(_UNITS * (_BF16_EPS if has_halves else _TF32_EPS), torch.finfo(dtype).eps)
