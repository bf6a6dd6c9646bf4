"""Kernels as the database knows them, by name. Nothing of them is imported, and neither is torch or Triton."""

from collections.abc import Callable, Iterable
from typing import Any

from autotune.capture.keyed import DTYPES, KeyedOp
from autotune.capture.naming import is_pattern, matching
from autotune.lookup.toolchain import Stamp
from autotune.ops import BUILT_IN, AnyOp, load_op
from autotune_db import Store
from autotune_db.records import recency
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Config, Json
from autotune_sweeps import Axes

_NAMES_SHOWN = 5


class StoredOp(KeyedOp):
    """Its latest winner stands for the kernel as it now is: that gives the key, and the source that is fresh."""

    is_one_of_many = True

    def __init__(self, name: str, problem: Json, kind: Json, source: str) -> None:
        key = sorted(problem, key=lambda field: field == DTYPES)
        sizeless = frozenset(field for field, value in kind.items() if type(value) is int)
        super().__init__(name, name.rpartition(".")[2], key, sizeless)
        self._source = source

    @classmethod
    def like(cls, name: str, problem: Json | None, store: Store) -> "StoredOp":
        """With the key of `problem`, if one is given."""
        if latest := min(store.winners(op=name), key=recency, default=None):
            return cls(name, problem or latest.problem, latest.kind, Stamp.of(latest).source)
        return cls(name, problem or {}, {}, "")

    def source_hash(self, config: Config) -> str:
        return self._source


def stored_ops(store: Store, pattern: str) -> list[Any]:
    if not (names := matching(stored := store.ops(), pattern)):
        others = matching(stored, "*")
        known = ", ".join([*BUILT_IN, *others[:_NAMES_SHOWN], *["..."] * bool(others[_NAMES_SHOWN:])])
        raise InvalidInputError(
            f"{pattern!r} does not name an op: write module:name or file.py:name, or one of {known}"
        )
    return [StoredOp.like(name, None, store) for name in names]


def ops_named(reference: str, store: Store) -> list[AnyOp]:
    return stored_ops(store, reference) if is_pattern(reference) else [load_op(reference)]


def with_axes(ops: Iterable[AnyOp], axes_of: Callable[[AnyOp], Axes]) -> dict[AnyOp, Axes]:
    """Leaves out the ops that lack a field that is asked for, unless all do."""
    found, refusals = {}, []
    for op in ops:
        try:
            found[op] = axes_of(op)
        except InvalidInputError as error:
            refusals.append(error)
    if refusals and not found:
        raise refusals[0]
    return found
