"""Which records belong to toolchains that are over."""

from collections.abc import Iterator
from functools import cache

from packaging.version import InvalidVersion, Version

from autotune.lookup.answers import target_of
from autotune.lookup.toolchain import has_other_source, triton_version
from autotune.ops import AnyOp
from autotune_db import Measurement, Store
from autotune_kernels.errors import InvalidInputError


def outdated(store: Store, op: AnyOp) -> Iterator[Measurement]:
    """The op's records of an older Triton, and those of this Triton whose kernel has changed since.

    What a newer Triton made, or what this release cannot judge, may be in use elsewhere in a fleet, and stays. Where
    Triton is not installed, the newest among the op's records counts as this one.
    """
    current = _version(triton_version()) or _newest(store, op)

    def is_outdated(record: Measurement) -> bool:
        version = _version(record.toolchain.triton)
        if version is None or current is None:
            return False
        return version < current or (version == current and _kernel_changed(op, record))

    return filter(is_outdated, store.contents(op=op.name))


def _newest(store: Store, op: AnyOp) -> Version | None:
    stored = (_version(holding.toolchain.triton) for holding in store.holdings() if holding.op == op.name)
    return max(filter(None, stored), default=None)


def _kernel_changed(op: AnyOp, record: Measurement) -> bool:
    try:
        problem = op.problem_from_json(record.problem)
    except InvalidInputError:
        return False
    target = target_of(record.device)
    is_known = target is not None and op.is_legal(problem, record.config, target)
    return is_known and has_other_source(op, record)


@cache
def _version(text: str) -> Version | None:
    try:
        return Version(Version(text).public)  # builds of one release, such as 3.6.0+git1234, have no order
    except InvalidVersion:
        return None
