"""Notes on the lines that a reader passes over."""

from collections import defaultdict

_PLACES_NAMED = 3
_CAUSES_NAMED = 10


class LeftOut:
    def __init__(self) -> None:
        self._places: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, where: str, why: str) -> None:
        is_named = why in self._places or len(self._places) < _CAUSES_NAMED
        self._places[why if is_named else "other causes"].append(where)

    def notes(self) -> list[str]:
        """One for each cause."""
        notes = []
        for why, places in self._places.items():
            others = f" and {len(places) - _PLACES_NAMED:,} more" if places[_PLACES_NAMED:] else ""
            notes.append(f"left out {'; '.join(places[:_PLACES_NAMED])}{others}: {why}")
        return notes
