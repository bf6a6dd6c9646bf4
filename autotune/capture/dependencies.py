"""The source of a user's function, and of the functions and values that it uses."""

import argparse
import ast
import functools
import inspect
import numbers
import sys
import textwrap
from collections.abc import Iterator, Mapping, Set
from types import FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from autotune_kernels.runtime.parsing import parse

_LIBRARIES = frozenset({"autotune", "triton", "torch", "numpy", *sys.stdlib_module_names})
_MAX_DEPTH = 6  # of values within values: an object may lead to most of the program


def sources_of(value: Any) -> list[str]:
    """Texts that change when what `value` does may change, and are the same in every process."""
    return list(_sources(value, set(), _MAX_DEPTH))


def scope_of(function: FunctionType) -> dict[str, Any]:
    return function.__globals__ | closure_of(function)


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values


def named(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    """What a name, or a module's attribute, stands for. Otherwise None."""
    if isinstance(node, ast.Attribute):
        owner = named(node.value, scope)
        return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def label_of(value: Any) -> str:
    """Tells a value from others without looking into any code, and holds no address."""
    if type(value).__name__ == "constexpr":
        return label_of(value.value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(label_of, value))})"
    if isinstance(value, numbers.Number | str | bytes | range | None) or type(value).__name__ == "dtype":
        return repr(value)
    return str(getattr(getattr(value, "fn", value), "__qualname__", type(value).__qualname__))


def _sources(value: Any, seen: set[Any], depth: int) -> Iterator[str]:
    if isinstance(value, FunctionType):
        yield from _function_sources(value, seen)
    elif not isinstance(value, ModuleType):
        yield f"value = {label_of(value)}"
        for member in _members(value) if depth else ():
            yield from _sources(member, seen, depth - 1)


def _members(value: Any) -> list[Any]:
    if isinstance(value, dict | MappingProxyType):
        return [each for pair in value.items() for each in pair]
    if isinstance(value, Set):
        return sorted(value, key=label_of)
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return [vars(value)]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if is_in_a_library(value if isinstance(value, type) else type(value)):
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        # What `triton.jit`, `tl.constexpr`, `functools.cache` or `property` wraps.
        held = (inspect.getattr_static(value, name, None) for name in ("fn", "value", "__wrapped__"))
        return [value.fget] if isinstance(value, property) else [each for each in held if each is not None]
    own = {
        name: each for name, each in getattr(value, "__dict__", {}).items() if name == "__call__" or name[:2] != "__"
    }
    return [own, value.__bases__ if isinstance(value, type) else type(value)]


def is_in_a_library(value: FunctionType | ModuleType | type) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
    return module.partition(".")[0] in _LIBRARIES


def _function_sources(function: FunctionType, seen: set[Any]) -> Iterator[str]:
    if function in seen or is_in_a_library(function):
        yield function.__name__
        return
    seen.add(function)
    text, names = _definition_of(function)
    yield text
    own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    # The text names what it takes from a library, whose state, such as `sys.argv`, differs between processes.
    scope = {
        name: value
        for name, value in scope_of(function).items()
        if name not in own and not (isinstance(value, ModuleType) and is_in_a_library(value))
    }
    used = (value for node in names if (value := named(node, scope)) is not None)
    for value in (function.__defaults__, function.__kwdefaults__, *used):
        yield from _sources(value, seen, _MAX_DEPTH)


def _definition_of(function: FunctionType) -> tuple[str, list[ast.AST]]:
    """Its text without decorators, which hold the configs, and the nodes of its body."""
    code = function.__code__
    try:
        text = "".join(inspect.findsource(code)[0])
        nodes = [node for node in _functions_in(text) if _first_line(node) == code.co_firstlineno]
    except (OSError, SyntaxError):
        nodes = []
    if code.co_name == "<lambda>":  # of several on one line, the innermost that holds all the instructions
        spans = [span for span in code.co_positions() if None not in span and span[2:] != (0, 0)]
        nodes = [node for node in nodes if isinstance(node, ast.Lambda) and all(_holds(node, s) for s in spans)]
    else:
        nodes = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    if not nodes:  # typed at a prompt, or made by `exec`
        constants = [label_of(each) for each in code.co_consts]
        return repr((code.co_code, constants)), [ast.Name(name) for name in (*code.co_names, *code.co_freevars)]
    node = nodes[-1]
    body = [node.body] if isinstance(node, ast.Lambda) else node.body
    source = textwrap.dedent(ast.get_source_segment(text, node, padded=True) or "")
    return source.strip(), [inner for statement in body for inner in ast.walk(statement)]


@functools.lru_cache(16)
def _functions_in(text: str) -> list[ast.FunctionDef | ast.Lambda]:
    return [node for node in ast.walk(parse(text)) if isinstance(node, ast.FunctionDef | ast.Lambda)]


def _first_line(node: ast.FunctionDef | ast.Lambda) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _holds(function: ast.Lambda, span: tuple[Any, ...]) -> bool:
    line, end_line, column, end_column = span
    body = function.body
    starts_within = (body.lineno, body.col_offset) <= (line, column)
    return starts_within and (end_line, end_column) <= (body.end_lineno, body.end_col_offset)
