"""Winners held in memory as text, and decoded when asked for: decoding is most of the cost of loading them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

from autotune_db import codec
from autotune_db.records import Device, Json, Winner, canonical


class Snapshot:
    def __init__(self, rows: Iterable[Sequence[str]] = ()) -> None:
        self._rows: dict[tuple[str, str], dict[str, list[Sequence[str]]]] = defaultdict(lambda: defaultdict(list))
        for row in rows:
            self._rows[row[1], row[2]][row[4]].append(row)

    @classmethod
    def of(cls, winners: Iterable[Winner]) -> "Snapshot":
        return cls(map(codec.to_row, winners))

    def devices(self, op: str, kind: Json) -> set[Device]:
        """Those with a winner of this kind."""
        firsts = (self._decode(rows, limit=1) for rows in self._rows.get((op, canonical(kind)), {}).values())
        return {winner.device for first in firsts for winner in first}

    def winners(self, op: str, kind: Json, device: Device, problem: Json | None = None) -> list[Winner]:
        rows = self._rows.get((op, canonical(kind)), {}).get(codec.device_key(device), [])
        if problem is not None:
            key = canonical(problem)
            rows = [row for row in rows if row[3] == key]
        return self._decode(rows)

    @staticmethod
    def _decode(rows: Iterable[Sequence[str]], limit: int | None = None) -> list[Winner]:
        return list(islice(filter(None, (codec.from_row(Winner, row) for row in rows)), limit))
