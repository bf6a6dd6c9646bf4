"""Finding an op from the `module:name` that flags and worker processes know it by."""

import functools
import importlib
import os
import sys
from pathlib import Path
from typing import Any, TypeAlias, cast

from autotune_kernels.errors import AutotuneError, InvalidInputError
from autotune_kernels.op import Op

AnyOp: TypeAlias = Op[Any, Any]

ATTENTION_OP = "autotune_kernels.attention.op:ATTENTION"


@functools.cache
def load_op(reference: str) -> AnyOp:
    """The op at `package.module:name` or `path/to/file.py:name`. Modules are also looked for in the current folder."""
    where, _, name = reference.rpartition(":") if isinstance(reference, str) else ("", "", "")
    if not where or not name:
        raise InvalidInputError(f"{reference!r} does not name an op: write module:name or file.py:name")
    module = _import(where)
    if not hasattr(module, name):
        raise InvalidInputError(f"{where} has nothing named {name!r}")
    found = getattr(module, name)
    op = getattr(found, "_op", found)
    if not all(hasattr(op, method) for method in ("space", "plan", "checker")):
        raise InvalidInputError(f"{reference} is a {type(found).__name__}, not an op: wrap it in autotune.tunable")
    return cast(AnyOp, op)


def _import(where: str) -> Any:
    folder, module_name, file = os.getcwd(), where, None
    if where.endswith(".py"):
        file = Path(where).resolve()
        if not file.is_file():
            raise InvalidInputError(f"there is no file {where}")
        folder, module_name = str(file.parent), file.stem
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        module = importlib.import_module(module_name)
    except AutotuneError:
        raise
    except (Exception, SystemExit) as error:  # a script's exit status must not pass for ours
        raise InvalidInputError(f"cannot import {where}: {type(error).__name__}: {error}") from error
    if file and Path(module.__file__ or "").resolve() != file:
        raise InvalidInputError(f"{where} has the name of another module, {module_name}: rename the file")
    return module
