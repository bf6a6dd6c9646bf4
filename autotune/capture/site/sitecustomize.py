"""`autotune run` puts this folder on PYTHONPATH, so every Python under it starts here, whatever its version."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _namesake() -> str:
    """The program's own module `autotune`, which ours would hide. Its folder is not yet on the path."""
    script = os.path.realpath(sys.argv[0] or "-")  # `-c` and `-m` come out in the current folder
    spec = importlib.machinery.PathFinder.find_spec("autotune", [os.path.dirname(script)])
    if not (spec and spec.origin) or spec.origin == script:
        return ""
    return "" if os.path.isfile(os.path.join(os.path.dirname(spec.origin), "capture", "installing.py")) else spec.origin


def _install() -> None:
    if namesake := _namesake():
        sys.stderr.write(f"{namesake} has the name of autotune's package, so Triton tunes this program's kernels\n")
    elif importlib.util.find_spec("autotune_db") and sys.hexversion >= 0x030B0000:
        importlib.import_module("autotune.capture.installing").install()
    elif importlib.util.find_spec("triton"):
        sys.stderr.write(f"autotune is not installed for {sys.executable}, so Triton tunes its kernels\n")


try:
    _run_the_one_that_this_hides()
finally:
    _install()
