"""Winners that a user's kernel has under another name. Others may share it, so the source says whose they are."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from autotune.lookup.choice import SOURCES, Choice
from autotune.lookup.toolchain import Stamp
from autotune.ops import AnyOp
from autotune_db import Store, Winner, canonical
from autotune_db.store import Filter


def with_inherited(
    op: AnyOp, choices_of: Callable[[AnyOp], Iterator[Choice]], stored_ops: Callable[[], Iterable[str]]
) -> Iterator[Choice]:
    """The op's choices. Within each tier, the inherited ones follow its own."""
    if not (aliases := _aliases(op, stored_ops)):
        return choices_of(op)
    inherited = (
        (choice for choice in choices_of(alias) if choice._winner and _is_own(op, choice._winner)) for alias in aliases
    )
    return heapq.merge(choices_of(op), *inherited, key=lambda choice: SOURCES.index(choice.source))


def inherited_winners(store: Store, op: AnyOp, where: Filter) -> list[Winner]:
    """Under the op's full name, for the problems and devices that have no winner there."""

    def stored_for(each: AnyOp) -> list[Winner]:
        return store.winners(**where | Filter(op=each.name))

    stored = (winner for alias in _aliases(op, store.ops) for winner in stored_for(alias))
    if not (inherited := [replace(winner, op=op.name) for winner in stored if _is_own(op, winner)]):
        return []
    taken = {(canonical(winner.problem), winner.device) for winner in stored_for(op)}
    return [winner for winner in inherited if (canonical(winner.problem), winner.device) not in taken]


def _aliases(op: AnyOp, stored_ops: Callable[[], Iterable[str]]) -> list[AnyOp]:
    return op.aliases(stored_ops) if hasattr(op, "aliases") else []


def _is_own(op: AnyOp, winner: Winner) -> bool:
    return Stamp.of(winner).source in (op.source_hash(winner.config), getattr(op, "device_code_hash", None))
