"""What lookup needs of a kernel, whose problems are the values of its key. Imports neither torch nor Triton."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Config, Json
from autotune_kernels.runtime.targets import Target

Problem: TypeAlias = tuple[Any, ...]
"""The value of each field of the key, in order. A tensor's is the name of its dtype."""

DTYPES = "tensor-dtypes"
"""The field that `triton.autotune` adds to every key. No parameter can have this name."""


class KeyedOp:
    def __init__(self, name: str, title: str, key: Sequence[str], exact: frozenset[str] = frozenset()) -> None:
        self.name = name
        """What results are stored under."""
        self.title = title
        """What messages call it."""
        self.key = key
        self._exact = exact
        """The whole numbers that are no sizes, and so have no neighbours."""

    def problem_from_json(self, fields: Mapping[str, Any]) -> Problem:
        if wrong := set(fields) ^ set(self.key):
            name = min(wrong)
            what = f"has no field {name!r}" if name in fields else f"needs a value for {name}"
            raise InvalidInputError(f"{self.title} {what}: its fields are {', '.join(self.key)}")
        return tuple(self.field(name, fields[name]) for name in self.key)

    def field(self, name: str, value: Any) -> int | str:
        """As a problem spells it."""
        if not isinstance(value, int | str):
            raise InvalidInputError(f"{name} of {self.title} must be a whole number, a flag or text, not {value!r}")
        return value

    def is_size(self, name: str, value: Any) -> bool:
        return type(value) is int and name not in self._exact

    def problem_to_json(self, problem: Problem) -> Json:
        return dict(zip(self.key, problem, strict=True))

    def describe(self, problem: Problem) -> str:
        fields = self.problem_to_json(problem).items()
        return " ".join([self.title, *(value if name == DTYPES else f"{name}={value}" for name, value in fields)])

    def kind(self, problem: Problem) -> Json:
        return {name: value for name, value in self.problem_to_json(problem).items() if not self.is_size(name, value)}

    def distance(self, problem: Problem, other: Problem) -> float:
        sizes = (pair for name, *pair in zip(self.key, problem, other, strict=True) if self.is_size(name, pair[0]))
        return sum(abs(math.log2(max(a, 1) / max(b, 1))) for a, b in sizes)

    def carries_over(self, config: Config, tuned: Problem, problem: Problem, target: Target) -> bool:
        return True

    def is_legal(self, problem: Problem, config: Config, target: Target) -> bool:
        """Only a launch can tell, since the kernel's author prunes by its arguments."""
        return True

    def default_configs(self, problem: Problem, target: Target) -> Sequence[Config]:
        return ()

    def compile_key(self, problem: Problem, config: Config) -> Hashable:
        return problem, *config.items()

    def variant(self, config: Config) -> str:
        return self.title
