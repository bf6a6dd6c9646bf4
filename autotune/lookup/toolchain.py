"""The toolchain that a config runs under here, found without importing Triton."""

import re
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple

from autotune_db import Measurement, Toolchain
from autotune_kernels.op import Config, Op

_DISTRIBUTIONS = ("triton", "pytorch-triton", "triton-windows")


class Stamp(NamedTuple):
    """The parts of a toolchain's `source`. Only a winner has more than the first."""

    source: str
    """The op's source hash, which lookup can afford."""
    fingerprint: str = ""
    """Of the machine code and the launches that were timed."""
    memory_bandwidth: int = 0
    """The card's. Plans depend on it, and a device does not hold it."""

    @classmethod
    def of(cls, record: Measurement) -> "Stamp":
        parts = re.fullmatch(r"(.*):(\w+):([0-9]{1,18})", record.toolchain.source)
        return cls(parts[1], parts[2], int(parts[3])) if parts else cls(record.toolchain.source)

    def __str__(self) -> str:
        return ":".join(map(str, self)) if self.fingerprint else self.source


@cache
def triton_version() -> str:
    """Empty where Triton is not installed."""
    for distribution in _DISTRIBUTIONS:
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return ""


def toolchain_of(op: Op[Any, Any], config: Config, fingerprint: str = "", memory_bandwidth: int = 0) -> Toolchain:
    return Toolchain(triton_version(), str(Stamp(op.source_hash(config), fingerprint, memory_bandwidth)))


def has_other_source(op: Op[Any, Any], record: Measurement) -> bool:
    return Stamp.of(record).source != op.source_hash(record.config)


def staleness(op: Op[Any, Any], record: Measurement) -> str:
    """Why a record with a legal config is stale, or nothing. Without Triton, only the kernel's source can tell."""
    if (here := triton_version()) and here != record.toolchain.triton:
        return f"tuned under Triton {record.toolchain.triton}, and this is {here}"
    return "the kernel has changed since it was tuned" if has_other_source(op, record) else ""
