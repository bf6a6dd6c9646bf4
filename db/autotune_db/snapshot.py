"""Winners held in memory as one text for each kind, and decoded when asked for: that is most of what loading costs."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from autotune_db import codec
from autotune_db.records import Device, Json, Winner, canonical
from autotune_db.schema import COLUMNS

# A text has a line for each row, which starts with the problem: the columns before it are the same in all.
FIRST_COLUMN = COLUMNS.index("problem")
BETWEEN_COLUMNS = "\t"
BETWEEN_ROWS = "\n"


class Snapshot:
    def __init__(self, texts: Mapping[tuple[str, str], str]) -> None:
        """`texts` holds the rows of each op and kind."""
        self._texts = texts
        self.ops = {op for op, _ in texts}
        self._lines_by_problem: dict[tuple[str, str], dict[str, list[str]]] = {}

    @classmethod
    def of(cls, winners: Iterable[Winner]) -> "Snapshot":
        lines = defaultdict(list)
        for winner in winners:
            lines[winner.op, canonical(winner.kind)].append(BETWEEN_COLUMNS.join(codec.to_row(winner)[FIRST_COLUMN:]))
        return cls({key: BETWEEN_ROWS.join(own) for key, own in lines.items()})

    def problems(self, op: str, kind: Json) -> Iterator[Json]:
        """Each problem of this kind that has a winner on any device."""
        key, by_problem = (op, canonical(kind)), defaultdict(list)
        for line in self._texts.get(key, "").split(BETWEEN_ROWS):
            by_problem[line.partition(BETWEEN_COLUMNS)[0]].append(line)
        self._lines_by_problem[key] = by_problem
        for text in by_problem:
            with suppress(ValueError, RecursionError):
                if isinstance(problem := json.loads(text), dict):
                    yield problem

    def winners(self, op: str, kind: Json, problem: Json, on: Callable[[Device], bool]) -> Iterator[Winner]:
        """Those of one problem, on the devices that `on` accepts."""
        key = (op, canonical(kind))
        for line in self._lines(key, canonical(problem)):
            with suppress(ValueError, IndexError):  # a row that this release cannot use
                columns = line.split(BETWEEN_COLUMNS)
                device = codec.device_from_key(columns[1])
                if on(device) and (winner := codec.from_row(Winner, (device.arch, *key, *columns))):
                    yield winner

    def _lines(self, key: tuple[str, str], problem: str) -> Iterator[str]:
        if key in self._lines_by_problem:
            yield from self._lines_by_problem[key].get(problem, ())
            return
        # For one problem, a search is much quicker than splitting the text.
        text, end = self._texts.get(key, ""), 0
        while (start := text.find(problem + BETWEEN_COLUMNS, end)) >= 0:
            end = text.find(BETWEEN_ROWS, start) % (len(text) + 1)  # the last line has no mark, and -1 becomes its end
            if start == 0 or text[start - 1] == BETWEEN_ROWS:
                yield text[start:end]
