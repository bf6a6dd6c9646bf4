"""Whether some of a call's tensors start at one address, where that decides its problem, as it does for MLA."""

from collections.abc import Hashable, Iterable, Sequence


class Aliases:
    """Stands in the cache of warm calls for a layout that has two: one for each answer."""

    __slots__ = ("_places",)

    def __init__(self, names: Sequence[str], pairs: Iterable[tuple[str, str]]) -> None:
        """`names` are in the order of a call's addresses."""
        self._places = [(names.index(first), names.index(second)) for first, second in pairs]

    def signature(self, of_layout: Hashable, addresses: Sequence[int]) -> Hashable:
        return of_layout, all(addresses[first] == addresses[second] for first, second in self._places)
