"""Finding an op from the name, or the `module:name`, that flags and worker processes know it by."""

import functools
import importlib
import importlib.util
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, cast

from autotune.ops.mistakes import described, place_of
from autotune.ops.registry import BUILT_IN
from autotune_kernels.errors import AutotuneError, InvalidInputError
from autotune_kernels.op import Op

AnyOp: TypeAlias = Op[Any, Any]


@functools.cache
def built_in_front(name: str) -> Any:
    return pkgutil.resolve_name(BUILT_IN[name])


@functools.cache
def load_op(reference: str) -> AnyOp:
    """A built-in op, or the one at `package.module:name` or `path/to/file.py:name`, or the kernel at `RECORDING:name`.

    Modules are also looked for in the current folder.
    """
    if reference in BUILT_IN:
        return cast(AnyOp, built_in_front(reference).op)
    where, _, name = reference.rpartition(":") if isinstance(reference, str) else ("", "", "")
    if not where or not name:
        raise InvalidInputError(
            f"{reference!r} does not name an op: write module:name or file.py:name, or one of {', '.join(BUILT_IN)}"
        )
    if is_recorded(reference):
        return cast(AnyOp, pkgutil.resolve_name("autotune.capture.recorded:RecordedOp")(where, name))
    module = import_module(where)
    if not hasattr(module, name):
        raise InvalidInputError(f"{where} has nothing named {name!r}")
    found = getattr(module, name)
    while isinstance(getattr(found, "values", None), dict):  # triton.heuristics
        found = found.fn
    op = getattr(found, "_op", found)
    if hasattr(found, "configs") and not hasattr(op, "checker"):
        raise InvalidInputError(
            f"{reference} does not say how to make its inputs: note its launches with `autotune run --record FILE`, "
            "and name FILE in place of --op"
        )
    if not all(hasattr(op, method) for method in ("space", "plan", "checker")):
        raise InvalidInputError(f"{reference} is a {type(found).__name__}, not an op: wrap it in autotune.tunable")
    return cast(AnyOp, op)


def is_recorded(reference: str) -> bool:
    where = reference.rpartition(":")[0]
    return os.sep in where and not where.endswith(".py") and os.path.isfile(where)


def import_module(where: str) -> ModuleType:
    file = Path(where).resolve() if where.endswith(".py") else None
    if file and not file.is_file():
        raise InvalidInputError(f"there is no file {where}")
    if (folder := str(file.parent) if file else os.getcwd()) not in sys.path:
        sys.path.append(folder)
    try:
        return _import_file(file) if file else importlib.import_module(where)
    except AutotuneError as error:
        raise InvalidInputError(f"{place_of(error)}{error}") from error
    except (Exception, SystemExit) as error:  # a script's exit status must not pass for ours
        raise InvalidInputError(f"cannot import {where}: {place_of(error)}{described(error)}") from error


def _import_file(file: Path) -> ModuleType:
    """Under its own name, so that it is the module that the user's program imports, unless another has that name."""
    found = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
    if found and found.origin and Path(found.origin).resolve() == file:
        return importlib.import_module(file.stem)
    spec = importlib.util.spec_from_file_location(str(file).replace(".", "_"), file)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
