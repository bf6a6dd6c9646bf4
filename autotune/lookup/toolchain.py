"""The toolchain that a config runs under here, found without importing Triton."""

from functools import cache
from importlib import metadata
from typing import NamedTuple, Protocol

from autotune_db import Measurement, Toolchain
from autotune_kernels.op import Config

_DISTRIBUTIONS = ("triton", "pytorch-triton", "triton-windows")
IN_A_PROGRAM = "live"
"""In place of a fingerprint: timed inside a running program, by single launches, on whatever sizes it had."""


class Sourced(Protocol):
    def source_hash(self, config: Config) -> str: ...


class Stamp(NamedTuple):
    """The parts of a toolchain's `source`. Of a sweep's records, only a winner has the second."""

    source: str
    """The op's source hash, which lookup can afford."""
    fingerprint: str = ""
    """Of the machine code and the launches that were timed."""

    @classmethod
    def of(cls, record: Measurement) -> "Stamp":
        return cls(*record.toolchain.source.split(":", 1))

    def __str__(self) -> str:
        return ":".join(self) if self.fingerprint else self.source


@cache
def triton_version() -> str:
    """Empty where Triton is not installed."""
    for distribution in _DISTRIBUTIONS:
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return ""


def toolchain_of(op: Sourced, config: Config, fingerprint: str = "") -> Toolchain:
    return Toolchain(triton_version(), str(Stamp(op.source_hash(config), fingerprint)))


def has_other_source(op: Sourced, record: Measurement) -> bool:
    """An empty hash means that the kernel is not installed here, so that nothing can be told."""
    return op.source_hash(record.config) not in ("", Stamp.of(record).source)


def staleness(op: Sourced, record: Measurement) -> str:
    """Why a record with a legal config is stale, or nothing. Without Triton, only the kernel's source can tell."""
    if (here := triton_version()) and here != record.toolchain.triton:
        return f"tuned under Triton {record.toolchain.triton}, and this is {here}"
    return "the kernel has changed since it was tuned" if has_other_source(op, record) else ""
