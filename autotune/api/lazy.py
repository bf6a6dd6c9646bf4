"""Negated views and lazy zeros: tensors whose memory does not hold their values."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from autotune.dispatch import warn_once


def lazy_among(named: Mapping[str, Any]) -> dict[str, Tensor]:
    """A conjugate view is complex, which no kernel takes."""
    return {
        name: value
        for name, value in named.items()
        if isinstance(value, Tensor) and (value.is_neg() or value._is_zerotensor())
    }


@contextmanager
def plain_copies(
    lazy: Mapping[str, Tensor], written: Collection[str], public_names: Mapping[str, str]
) -> Iterator[dict[str, Tensor]]:
    """Kernels read and write memory as it is, so they get copies that hold what the lazy tensors stand for."""
    names = " and ".join(public_names.get(name, name) for name in lazy)
    warn_once(f"autotune copies {names} on every call, as it does any negated view or lazy zeros: pass a clone()")
    copies = {name: tensor.clone() for name, tensor in lazy.items()}
    yield copies
    for name in lazy.keys() & written:
        lazy[name].copy_(copies[name])
