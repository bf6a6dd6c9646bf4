"""What reading a workload needs to know of an op."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json, Op
from autotune_sweeps.axes import Axes

_BOOLEANS = {"true": True, "false": False}


class Schema:
    """How people spell an op's fields. As it stands, a value is a whole number such as `4k`, a flag or a word.

    An op may list its fields in `key`, and give a value its one spelling in `field(name, value)`.
    """

    def __init__(self, op: Op[Any, Any]) -> None:
        self.op = op

    def axes(self, given: Mapping[str, Any]) -> Axes:
        """Each value is one value, a list, or text with commas."""
        axes = {}
        for name, values in given.items():
            if isinstance(values, str):
                values = [text.strip() for text in values.split(",") if text.strip()]
            if values == []:
                raise InvalidInputError(f"{name} has no values: give at least one")
            axes[name] = tuple(self.value(name, value) for value in (values if isinstance(values, list) else [values]))
        return axes

    def value(self, name: str, value: Any) -> Json:
        """The fields that one value of an axis sets."""
        if name not in (names := getattr(self.op, "key", [name])):
            raise InvalidInputError(f"op {self.op.name} has no field {name!r}: its fields are {', '.join(names)}")
        if isinstance(value, str):
            size = re.fullmatch(r"(-?[0-9]{1,18})(k?)", value.lower())
            value = int(size[1]) * (1024 if size[2] else 1) if size else _BOOLEANS.get(value.lower(), value)
        return {name: self.op.field(name, value) if hasattr(self.op, "field") else value}

    def fields(self, problem: Any) -> Json:
        """Every field, defaults too."""
        return self.op.problem_to_json(problem)

    def sizes(self, problem: Any) -> dict[str, int]:
        """The fields that vary from call to call of one layer."""
        kind = self.op.kind(problem)
        return {name: value for name, value in self.fields(problem).items() if type(value) is int and name not in kind}

    def size_class(self, problem: Any) -> Hashable:
        """Equal for sizes so alike that one may be tuned for all."""
        return tuple((size - 1).bit_length() for size in self.sizes(problem).values())

    def is_named(self, name: str) -> bool:
        """Whether calls that were recorded under this name are the op's."""
        return name == self.op.name or (hasattr(self.op, "was_named") and self.op.was_named(name))
