"""Launching through the CUDA driver itself, from parameters that already lie in memory as it wants them."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

PARAMETER_TYPES: dict[str, Any] = {
    **dict.fromkeys(("i1", "i8", "i16", "i32", "i64", "u1", "u8", "u16", "u32", "u64"), ctypes.c_uint64),
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}
"""By Triton's names. Hosts are little-endian, so the driver finds a narrower integer at the start of a wide one."""

_PROGRAMMATIC_STREAM_SERIALIZATION = 6


class Variable(NamedTuple):
    """A parameter that each run gives anew, at this place among its values."""

    place: int


class DriverLaunch(NamedTuple):
    function: int
    grid: tuple[int, ...]
    threads: int
    shared_memory: int
    is_dependent: bool
    """Whether it may start while the launch before it still runs."""
    parameters: Sequence[Any]
    """Each a `Variable`, or a constant of one of the PARAMETER_TYPES."""


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint64 * 8))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_memory", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


_DEPENDENT = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))


class Frame:
    """The memory that the driver reads some launches from. It serves one run at a time."""

    __slots__ = ("calls", "fill")

    def __init__(self, launches: Sequence[DriverLaunch | None], variables: int) -> None:
        words = (ctypes.c_int64 * variables)()
        self.fill = functools.partial(struct.Struct(f"{variables}q").pack_into, words, 0)
        """Takes the variables' values."""
        self.calls = [None if launch is None else _call(launch, words) for launch in launches]
        """A config, whose `stream` is to be set, and a function that launches and returns the driver's status."""


def _call(launch: DriverLaunch, words: Any) -> tuple[_Config, Callable[[], int]]:
    config = _Config(launch.grid, (launch.threads, 1, 1), launch.shared_memory, None, _DEPENDENT, launch.is_dependent)
    start, count = ctypes.addressof(words), len(words)
    places = [
        start + 8 * (each.place % count) if type(each) is Variable else ctypes.addressof(each)
        for each in launch.parameters
    ]
    handles = ctypes.byref(config), ctypes.c_void_p(launch.function), (ctypes.c_void_p * len(places))(*places), None
    return config, functools.partial(_library().cuLaunchKernelEx, *handles)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
