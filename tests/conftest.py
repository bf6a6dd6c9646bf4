"""With a GPU, kernels run on it. Without one they run in Triton's interpreter, on the CPU."""

import ctypes
import os
import subprocess
import sys

import pytest


def _has_gpu():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False  # known without the seconds that importing torch takes
    import torch

    return torch.cuda.is_available()


HAS_GPU = os.environ.get("TRITON_INTERPRET") != "1" and _has_gpu()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as each kernel is defined


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "run_compiling" in item.fixturenames:
            item.add_marker(pytest.mark.compiles)
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(scope="session")
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture(autouse=True)
def isolated_database(tmp_path_factory, monkeypatch):
    """The path in AUTOTUNE_DB, where nothing exists yet."""
    path = tmp_path_factory.mktemp("database") / "autotune.db"
    monkeypatch.setenv("AUTOTUNE_DB", str(path))
    monkeypatch.setenv("AUTOTUNE_TABLES", str(path.parent / "no-tables"))
    # Whatever an earlier test's database put in memory must go.
    for module in ("autotune.dispatch", "autotune.lookup"):
        if reload := getattr(sys.modules.get(module), "reload", None):
            reload()
    return path


@pytest.fixture(scope="session")
def run_compiling():
    """Runs Python, with these arguments, where Triton compiles: a process that interprets cannot. Returns stdout."""

    def run(*arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, env=environment | variables, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
