"""What the tuner needs to know of a user's `triton.jit` function, read from the Python function inside it."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

import triton.language as tl
from triton.runtime.jit import ConstexprFunction

from autotune.capture.dependencies import closure_of, label_of, named, scope_of, sources_of
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.runtime.parsing import parse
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

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: each.default for name, each in self.parameters.items() if each.default is not each.empty}

    @functools.cached_property
    def constants(self) -> frozenset[str]:
        return frozenset(name for name, each in self.parameters.items() if "constexpr" in str(each.annotation))

    @property
    def unspecialized(self) -> frozenset[str]:
        """Those of `do_not_specialize`, which may be given by name or by position."""
        listed = getattr(self.jit, "do_not_specialize", None) or ()
        return frozenset(name for place, name in enumerate(self.parameters) if name in listed or place in listed)

    @functools.cached_property
    def names(self) -> list[str]:
        """What its results are stored under, and then the shorter names that they may also be found under."""
        name = self.function.__qualname__.replace(".<locals>", "")
        if closure := closure_of(self.function):  # one of the kernels that a function makes
            name += f"-{hash_sources([label_of([*closure.values()])])[:8]}"
        qualified = (f"{module}.{name}" for module in _module_names(self.function))
        return list(dict.fromkeys((*qualified, self.function.__name__)))

    @functools.cached_property
    def loose_file(self) -> Path | None:
        """Its file, if that is in no package."""
        path = _file_of(self.function)
        return None if path is None or _is_package(path.parent) else path

    def may_have_moved_from(self, name: str) -> bool:
        """Whether that is its name in another folder, such as a checkout's, and not that of a file next door."""
        if (path := self.loose_file) is None:
            return False
        folder = name.removesuffix(f".{self.names[-2]}")
        return folder != name and not (path.parent.parent / folder / path.name).is_file()

    def source_hash(self, grid: Callable[..., Any] | None) -> str:
        """Of all that decides a launch, and of the functions and values that it uses. Comments do not count."""
        unaligned = getattr(self.jit, "do_not_specialize_on_alignment", None) or ()
        parts = (self.function, grid, self.heuristics, self.unspecialized, frozenset(unaligned))
        return hash_sources(text for part in parts for text in sources_of(part))

    def device_code_hash(self) -> str:
        """Of the kernel and its callees alone. Results that are stored under its bare name carry this one."""
        return hash_sources(_sources(self.function, set()))


def _module_names(function: FunctionType) -> list[str]:
    """By its file, so that it is the same in a script and under `--op file.py`. A namespace package's comes first."""
    imported = getattr(function.__globals__.get("__spec__"), "name", function.__module__)
    if not (path := _file_of(function)):
        return [imported]
    parts = [] if path.stem == "__init__" else [path.stem]
    for folder in path.parents:
        if not _is_package(folder):
            break
        parts.insert(0, folder.name)
    by_file = ".".join(parts)
    # Outside a package, only its folder tells a file from others of its name.
    names = [by_file] if _is_package(path.parent) else [f"{path.parent.name}.{by_file}", by_file]
    return [imported, *names] if imported.endswith(f".{by_file}") else names


def _file_of(function: FunctionType) -> Path | None:
    return Path(file).resolve() if (file := function.__globals__.get("__file__")) else None


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _is_jit(value: Any) -> bool:
    return isinstance(getattr(value, "fn", None), FunctionType) and hasattr(value, "run")


def _sources(function: FunctionType, seen: set[FunctionType]) -> Iterator[str]:
    if function in seen or function.__module__.startswith("triton."):
        return
    seen.add(function)
    source = textwrap.dedent(inspect.getsource(function))
    definition = parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    yield "\n".join(source.splitlines()[definition.lineno - 1 :])  # the decorators hold the configs
    scope = scope_of(function)
    for node in (node for statement in definition.body for node in ast.walk(statement)):
        used = named(node, scope)
        if isinstance(used, tl.constexpr):
            yield f"value = {str(used.value)!r}" if isinstance(used.value, int | float | str | tl.dtype) else ""
        elif _is_jit(used) or isinstance(used, ConstexprFunction):
            yield from _sources(used.fn, seen)
