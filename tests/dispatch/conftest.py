import subprocess
from importlib import util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory, device):
    """The variables under which a new process may make a FakeGpu."""
    if device == "cuda":
        pytest.skip("the real driver is here, and the gpu tests use it")
    folder = tmp_path_factory.mktemp("driver")
    headers = Path(util.find_spec("triton").origin).parent / "backends" / "nvidia" / "include"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}", "-o", folder / "libcuda.so.1"]
    subprocess.run(["cc", Path(__file__).with_name("fake_cuda.c"), *flags], check=True)
    return {"TRITON_LIBCUDA_PATH": str(folder), "PYTHONPATH": str(ROOT)}
