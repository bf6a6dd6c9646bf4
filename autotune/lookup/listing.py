"""The stored winners that match, read as they are needed, so that any number of them can be listed."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

from autotune.lookup.answers import Answer, preferred
from autotune.lookup.inheriting import inherited_winners
from autotune.ops import AnyOp
from autotune.ops.front import Filters, front_of
from autotune_db import Device, Store
from autotune_db.store import AnyOf, Filter


def stored_answers(
    store: Store, op: AnyOp, filters: Filters, *, arch: str | None = None, device: Device | None = None
) -> Iterator[Answer]:
    """For each matching problem and device, the winner that lookup prefers. In the database's order."""
    winners = store.each_winner(_narrowing(op, filters), op=op.name, arch=arch, device=device)
    inherited = inherited_winners(store, op, Filter(arch=arch, device=device))
    for _, rivals in groupby(chain(winners, inherited), key=lambda winner: (winner.problem, winner.device)):
        yield from preferred(op, rivals, filters)


def _narrowing(op: AnyOp, filters: Filters) -> Iterator[AnyOf]:
    """What every match has, for the database to check: decoding a winner costs far more. Others may have it too."""
    for alternatives in filters.values():
        wanted: dict[str, list[Any]] = defaultdict(list)
        for fields in alternatives:
            for name, value in fields.items():
                wanted[name].append(value)
        for name, values in wanted.items():
            if len(values) == len(alternatives):
                yield front_of(op).stored_forms(name, values)
