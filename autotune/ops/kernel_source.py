"""What the tuner needs to know of a user's `triton.jit` function, read from the Python function inside it."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import triton.language as tl
from triton.runtime.jit import ConstexprFunction

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.runtime.source_hash import hash_sources


@dataclass(frozen=True)
class Kernel:
    jit: Any
    function: FunctionType
    heuristics: Mapping[str, Callable[[dict[str, Any]], Any]]

    @classmethod
    def of(cls, decorated: Any) -> "Kernel":
        if hasattr(decorated, "configs"):
            raise InvalidInputError("autotune.tunable takes the place of triton.autotune: remove that decorator")
        heuristics: dict[str, Callable[[dict[str, Any]], Any]] = {}
        while isinstance(getattr(decorated, "values", None), Mapping):  # triton.heuristics
            heuristics |= decorated.values
            decorated = decorated.fn
        if not _is_jit(decorated):
            raise InvalidInputError("autotune.tunable goes on a Triton kernel: put it above @triton.jit")
        return cls(decorated, decorated.fn, heuristics)

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @property
    def constants(self) -> frozenset[str]:
        return frozenset(name for name, each in self.parameters.items() if "constexpr" in str(each.annotation))

    @property
    def unspecialized(self) -> frozenset[str]:
        """Those of `do_not_specialize`, which may be given by name or by position."""
        listed = getattr(self.jit, "do_not_specialize", None) or ()
        return frozenset(name for place, name in enumerate(self.parameters) if name in listed or place in listed)

    def source_hash(self) -> str:
        """Of the kernel and of the functions and constants that it uses, without comments or docstrings."""
        return hash_sources(_sources(self.function, set()))


def _is_jit(value: Any) -> bool:
    return isinstance(getattr(value, "fn", None), FunctionType) and hasattr(value, "run")


def _sources(function: FunctionType, seen: set[FunctionType]) -> Iterator[str]:
    if function in seen or function.__module__.startswith("triton."):
        return
    seen.add(function)
    source = textwrap.dedent(inspect.getsource(function))
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    yield "\n".join(source.splitlines()[definition.lineno - 1 :])  # the decorators hold the configs
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    for node in (node for statement in definition.body for node in ast.walk(statement)):
        used = _named(node, scope)
        if isinstance(used, tl.constexpr):
            yield f"value = {str(used.value)!r}" if isinstance(used.value, int | float | str | tl.dtype) else ""
        elif _is_jit(used) or isinstance(used, ConstexprFunction):
            yield from _sources(used.fn, seen)


def _named(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _named(node.value, scope)
        return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
    return scope.get(node.id) if isinstance(node, ast.Name) else None
