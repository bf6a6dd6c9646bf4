"""`autotune.install`. Every Python under `autotune run` imports this, so it waits for the program to import Triton."""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from autotune.capture import summary

FROZEN_VARIABLE = "AUTOTUNE_FROZEN"

is_installed = False
may_tune = False
"""Whether a launch that has no winner starts a search."""


def install(frozen: bool = False) -> None:
    """Gives every `triton.autotune` kernel of this process the database, and a tuner that nobody waits for.

    With `frozen`, or under `autotune run --frozen`, configs are only looked up.
    """
    global is_installed, may_tune
    is_installed = True
    may_tune = not (frozen or os.environ.get(FROZEN_VARIABLE) == "1")
    summary.begin()
    if "triton" in sys.modules:
        _take_over()
    elif not any(isinstance(finder, _AfterTriton) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterTriton())


def _take_over() -> None:
    """That module may be the one that is importing Triton. It then takes over by itself, as its last step."""
    if take_over := getattr(importlib.import_module("autotune.capture.autotuner"), "take_over", None):
        take_over()


class _AfterTriton:
    """An import hook. It stays until Triton is really imported: many libraries only ask whether it could be."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "triton":
            return None
        others = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_take_over(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and hasattr(module, "autotune"):  # a program may have its own triton.py
                    _take_over()

            spec.loader.exec_module = execute_and_take_over  # type: ignore[method-assign]
        return spec
