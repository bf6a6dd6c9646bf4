"""Which records belong to toolchains that are over."""

from collections.abc import Sequence
from functools import cache

from packaging.version import InvalidVersion, Version

from autotune.lookup.answers import target_of
from autotune.lookup.toolchain import triton_version
from autotune.ops import AnyOp
from autotune_db import Measurement
from autotune_kernels.errors import InvalidInputError


def outdated(records: Sequence[Measurement], op: AnyOp) -> list[Measurement]:
    """Those of an older Triton, and those of this Triton and `op` whose kernel has changed since.

    What a newer Triton made, or what this release cannot judge, may be in use elsewhere in a fleet, and stays. Where
    Triton is not installed, the newest among the records counts as this one.
    """
    stored = filter(None, (_version(record.toolchain.triton) for record in records))
    current = _version(triton_version()) or max(stored, default=None)

    def is_outdated(record: Measurement) -> bool:
        version = _version(record.toolchain.triton)
        if version is None or current is None:
            return False
        return version < current or (version == current and record.op == op.name and _kernel_changed(op, record))

    return list(filter(is_outdated, records))


def _kernel_changed(op: AnyOp, record: Measurement) -> bool:
    try:
        problem = op.problem_from_json(record.problem)
    except InvalidInputError:
        return False
    target = target_of(record.device)
    is_known = target is not None and op.is_legal(problem, record.config, target)
    return is_known and op.source_hash(record.config) != record.toolchain.source


@cache
def _version(text: str) -> Version | None:
    try:
        return Version(Version(text).public)  # builds of one release, such as 3.6.0+git1234, have no order
    except InvalidVersion:
        return None
