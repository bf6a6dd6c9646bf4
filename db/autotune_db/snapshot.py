"""Winners held in memory as one text for each kind, and decoded when asked for: that is most of what loading costs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from autotune_db import codec
from autotune_db.records import Device, Json, Winner, canonical
from autotune_db.schema import COLUMNS

# No column holds either.
BETWEEN_COLUMNS = "\t"
BETWEEN_ROWS = "\n"

_PROBLEM, _DEVICE = map(COLUMNS.index, ("problem", "device"))
_Rows = list[Sequence[str]]


class Snapshot:
    def __init__(self, texts: Mapping[tuple[str, str], str]) -> None:
        """`texts` holds the rows of each op and kind."""
        self._texts = texts
        self._split: dict[tuple[str, str], dict[str, _Rows]] = {}

    @classmethod
    def of(cls, winners: Iterable[Winner]) -> "Snapshot":
        lines = defaultdict(list)
        for winner in winners:
            lines[winner.op, canonical(winner.kind)].append(BETWEEN_COLUMNS.join(codec.to_row(winner)))
        return cls({key: BETWEEN_ROWS.join(own) for key, own in lines.items()})

    def devices(self, op: str, kind: Json) -> set[Device]:
        """Those with a winner of this kind."""
        firsts = (next(_decode(rows), None) for rows in self._rows_by_device(op, kind).values())
        return {winner.device for winner in firsts if winner}

    def winners(self, op: str, kind: Json, device: Device, problem: Json | None = None) -> list[Winner]:
        rows = self._rows_by_device(op, kind).get(codec.device_key(device), [])
        if problem is not None:
            key = canonical(problem)
            rows = [row for row in rows if row[_PROBLEM] == key]
        return list(_decode(rows))

    def _rows_by_device(self, op: str, kind: Json) -> dict[str, _Rows]:
        key = (op, canonical(kind))
        if key not in self._split:
            by_device: dict[str, _Rows] = {}
            for line in self._texts.get(key, "").split(BETWEEN_ROWS):
                if len(row := tuple(line.split(BETWEEN_COLUMNS))) == len(COLUMNS):
                    by_device.setdefault(row[_DEVICE], []).append(row)
            self._split[key] = by_device
        return self._split[key]


def _decode(rows: _Rows) -> Iterator[Winner]:
    return filter(None, (codec.from_row(Winner, row) for row in rows))
