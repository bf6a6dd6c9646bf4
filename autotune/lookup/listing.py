"""The stored winners that match, read as they are needed, so that any number of them can be listed."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any

from autotune.lookup.answers import Answer, Filters, as_in_a_step, preferred
from autotune.lookup.inheriting import inherited_winners
from autotune.ops import ATTENTION_OP, AnyOp, load_op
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
                yield _spellings(op, name, values)


def _spellings(op: AnyOp, name: str, values: list[Any]) -> AnyOf:
    """A stored problem leaves its defaults out."""
    if op is not load_op(ATTENTION_OP):
        return {name: [*values, *(each for each in (0, 1, False, True) if each in values), None]}
    values = [*values, *(as_in_a_step(name, value) for value in values)]
    if name == "v_head_dim":
        return {name: values, "head_dim": values}
    if name == "q_len":
        return {name: values + [None] * (1 in values), "seqlen": values}
    default = vars(op.problem_from_json({"head_dim": 1, "seqlen": 1}))[name]
    return {name: values + [None] * (default in values)}
