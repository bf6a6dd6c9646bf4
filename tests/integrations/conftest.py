import importlib.util
import os
from pathlib import Path

import pytest

from tests.dispatch.conftest import fake_driver as fake_driver

# `make vllm` runs these.
collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_vllm_engine*.py", "test_vllm_moe*.py"]

_OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_ON_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_CI_ENV": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(scope="session")
def vllm_environment(device):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (_OFFLINE | (_ON_CPU if device == "cpu" else {})).items():
            patch.setenv(name, value)
        if device == "cpu":
            patch.setenv("PYTHONPATH", folder := str(Path(__file__).with_name("on_cpu")), prepend=os.pathsep)
            patch.syspath_prepend(folder)
        yield
