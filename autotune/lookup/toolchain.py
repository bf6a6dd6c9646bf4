"""The toolchain that a config runs under here, found without importing Triton."""

from functools import cache
from importlib import metadata
from typing import Any

from autotune_db import Measurement, Toolchain
from autotune_kernels.op import Config, Op

_DISTRIBUTIONS = ("triton", "pytorch-triton", "triton-windows")


@cache
def triton_version() -> str:
    """Empty where Triton is not installed."""
    for distribution in _DISTRIBUTIONS:
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            continue
    return ""


def toolchain_of(op: Op[Any, Any], config: Config) -> Toolchain:
    return Toolchain(triton_version(), op.source_hash(config))


def staleness(op: Op[Any, Any], record: Measurement) -> str:
    """Why a record with a legal config is stale, or nothing. Without Triton, only the kernel's source can tell."""
    here = toolchain_of(op, record.config)
    if here.triton and here.triton != record.toolchain.triton:
        return f"tuned under Triton {record.toolchain.triton}, and this is {here.triton}"
    return "" if here.source == record.toolchain.source else "the kernel has changed since it was tuned"
