"""A call as JSON, from which one like it can be made elsewhere. docs/own-kernels.md says what that holds."""

import base64
import collections
import dataclasses
import functools
import json
import math
import sys
import zlib
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.capture import triton_internals
from autotune.capture.calls import Call, span_of, view_of
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.op import Json

MAX_INDICES = 2**24
"""In one tensor."""
_SAMPLE = 2**16


def sketch(call: Call, *, with_contents: bool) -> Json:
    """Raises UnsupportedError for an argument that JSON cannot describe."""
    tensors = call.tensors()
    storages = list(dict.fromkeys(tensor.untyped_storage() for tensor in tensors))
    largest = max((tensor.untyped_storage().nbytes() for tensor in tensors), default=0)

    def drawn(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            place = {"storage": storages.index(value.untyped_storage()), "offset": value.storage_offset()}
            layout = {"tensor": _name_of(value.dtype), "shape": [*value.shape], "strides": [*value.stride()], **place}
            return layout | (_contents(value.detach(), largest) if with_contents and value.numel() else {})
        if type(value) in (type(None), bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if type(value) is float:
            return {"float": str(value)}
        if isinstance(value, tuple | list):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [*map(drawn, value)]} | ({"fields": value._fields} if hasattr(value, "_fields") else {})
        if type(value) is TensorDescriptor:
            return {"descriptor": {each.name: drawn(getattr(value, each.name)) for each in dataclasses.fields(value)}}
        if triton_internals.is_reinterpreted(value):
            return {"reinterpret": [drawn(value.base), drawn(value.dtype)]}
        if isinstance(value, tl.constexpr):
            return {"constexpr": drawn(value.value)}
        if type(value) in (tl.dtype, torch.dtype):
            return {"dtype": str(value)}
        if isinstance(value, triton.KernelInterface) and "<" not in value.fn.__qualname__:
            return {"function": [value.fn.__module__, value.fn.__qualname__]}
        raise UnsupportedError(f"a {type(value).__name__} among its arguments cannot be recorded")

    arguments = {"args": [*map(drawn, call.args)], "kwargs": {name: drawn(each) for name, each in call.kwargs.items()}}
    return arguments | {"storages": [storage.nbytes() for storage in storages]}


def outline(call: Call) -> str:
    """Enough to compile from, and nothing of what the tensors hold. Empty where there is none."""
    try:
        return json.dumps(sketch(call, with_contents=False), separators=(",", ":"))
    except UnsupportedError:
        return ""


def rebuild(drawing: Json, device: str, seed: int = 0) -> Call:
    """It imports nothing. Raises InvalidInputError for what `sketch` cannot have made."""
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)

    def made(value: Any) -> Any:
        match value:
            case {"tensor": dtype, "storage": storage, "offset": offset, "shape": shape, "strides": strides}:
                tensor = view_of(storages[storage], _dtype(f"torch.{dtype}"), offset, shape, strides)
                if tensor.numel() and (offset + len(span_of(tensor))) * tensor.element_size() > len(storages[storage]):
                    raise ValueError("a tensor ends beyond its storage")
                return _filled(tensor, value, generator) if generator else tensor
            case {"float": text}:
                return float(text)
            case {"list": members}:
                return [*map(made, members)]
            case {"tuple": members, "fields": fields}:
                return _named_tuple(tuple(fields))(*map(made, members))
            case {"tuple": members}:
                return tuple(map(made, members))
            case {"descriptor": fields}:
                known = {each.name for each in dataclasses.fields(TensorDescriptor)}
                return TensorDescriptor(**{name: made(each) for name, each in fields.items() if each or name in known})
            case {"reinterpret": [base, dtype]}:
                return triton.reinterpret(made(base), made(dtype))
            case {"constexpr": inner}:
                return tl.constexpr(made(inner))
            case {"dtype": name}:
                return _dtype(name)
            case {"function": [module, name]}:
                if isinstance(function := vars(sys.modules[module])[name], triton.KernelInterface):
                    return function
            case None | bool() | int() | float() | str():
                return value
        raise ValueError(f"{value!r:.80} is no argument")

    try:
        allocate = torch.zeros if generator else torch.empty
        storages = [allocate(size, dtype=torch.uint8, device=device) for size in drawing["storages"]]
        return Call(tuple(map(made, drawing["args"])), {name: made(each) for name, each in drawing["kwargs"].items()})
    except torch.OutOfMemoryError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError, RuntimeError, zlib.error) as error:
        raise InvalidInputError(f"a recorded launch is damaged ({type(error).__name__}: {error})") from error


def _contents(tensor: torch.Tensor, largest_index: int) -> Json:
    """Integers that may be indices are kept. Of floats and bytes, only a few round figures are."""
    tensor = _unexpanded(tensor)
    if tensor.is_floating_point() or tensor.dtype in (torch.int8, torch.uint8):
        places = torch.arange(0, tensor.numel(), tensor.numel() // _SAMPLE | 1, device=tensor.device)
        strides = zip(torch.unravel_index(places, tensor.shape), tensor.stride(), strict=True) if tensor.ndim else ()
        offsets = sum((index * stride for index, stride in strides), torch.zeros_like(places))
        raw = span_of(tensor).view(torch.uint8).view(-1, tensor.element_size())[offsets]  # fp8 has no indexing
        sample = raw.view(tensor.dtype).cpu().double()
        sample = sample[sample.isfinite()] if sample.isfinite().any() else torch.zeros(1)
        if not tensor.is_floating_point():
            return {"range": [int(sample.min()), int(sample.max())]}
        figures = sample.min(), sample.max(), sample.mean(), sample.std(correction=0)
        return {"normal": [float(f"{each.nan_to_num().clamp(-1e300, 1e300):.2g}") for each in figures]}
    if tensor.numel() > MAX_INDICES:
        raise UnsupportedError(f"an integer tensor is past the limit of {MAX_INDICES:,} elements that are recorded")
    values = tensor.cpu().to(torch.int64, copy=True).flatten()
    # What is too large for an index is data, such as packed weights, or one marker.
    if (is_data := (values > largest_index) | (values < -largest_index)).any():
        values[is_data] = values[is_data].mode().values
    return {"values": base64.b64encode(zlib.compress(values.numpy().tobytes())).decode()}


def _filled(tensor: torch.Tensor, drawing: Json, generator: torch.Generator) -> torch.Tensor:
    own = _unexpanded(tensor)
    match drawing:
        case {"normal": [low, high, mean, deviation]}:
            wide = torch.float64 if own.dtype == torch.float64 else torch.float32
            noise = torch.randn(own.shape, generator=generator, dtype=wide, device=own.device)
            limit = torch.finfo(own.dtype).max
            own.copy_(noise.mul_(deviation).add_(mean).clamp_(max(low, -limit), min(high, limit)))
        case {"range": [low, high]}:
            own.random_(low, high + 1, generator=generator)
        case {"values": text}:
            raw = zlib.decompressobj().decompress(base64.b64decode(text), 8 * own.numel())
            own.copy_(torch.frombuffer(bytearray(raw), dtype=torch.int64).view(own.shape))
    return tensor


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> Any:
    if not name.startswith("torch."):
        return tl.dtype(name)
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise ValueError(f"{name!r:.80} is no dtype")
    return dtype


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Recorded", fields)
