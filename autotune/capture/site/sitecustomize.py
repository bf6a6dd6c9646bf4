"""`autotune run` puts this folder on PYTHONPATH, so every Python under it starts here, whatever its version."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _install() -> None:
    if importlib.util.find_spec("autotune_db") and sys.hexversion >= 0x030B0000:
        importlib.import_module("autotune.capture.installing").install()
    elif importlib.util.find_spec("triton"):
        sys.stderr.write(f"autotune is not installed for {sys.executable}, so Triton tunes its kernels\n")


try:
    _run_the_one_that_this_hides()
finally:
    _install()
