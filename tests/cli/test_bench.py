import contextlib
import dataclasses
import json

import pytest

from autotune.bench import comparing
from autotune.bench.racing import Track
from autotune.cli import main
from autotune.tuning.timing import HostClock


def test_bad_flags_exit_2(capsys, device):
    assert main(["bench", "--peers", "cudnn,xformers"]) == 2
    assert "unknown peer 'xformers'" in capsys.readouterr().err
    if device == "cpu":
        assert main(["bench"]) == 2
        assert "no NVIDIA GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_command_on_a_gpu(capsys):
    flags = ["--phase", "decode", "--head-dim", "64", "--seqlen", "1k", "--peers", "flash", "--rounds", "1", "--json"]
    assert main(["bench", *flags]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["speedup"] == row["peers"]["flash"]["latency_us"] / row["latency_us"]


@pytest.mark.gpu
def test_a_users_kernel_on_a_gpu(cli):
    flags = ["--op", "tests.tuning.toy_kernels:axpy", "--set", "x=half", "--set", "n=4k", "--rounds", "1", "--json"]
    (row,) = json.loads(cli("bench", *flags))["rows"]
    assert (row["problem"], row["peers"]) == ({"x": "float16", "n": 4096}, {})
    assert 0 < row["latency_us"] == row["default_us"] < 1000


def test_a_users_kernel_has_no_peers(cli):
    flags = ["--op", "tests.tuning.toy_kernels:axpy", "--set", "x=half", "--set", "n=64", "--peers", "cudnn"]
    assert "axpy_kernel has none" in cli("bench", *flags, status=2)


def test_the_command_from_its_flags_to_its_json(cli, track, monkeypatch):
    """All but the card is real: without one, the interpreter is timed against PyTorch's CPU kernel."""
    track = dataclasses.replace(track, clock=HostClock())
    monkeypatch.setattr("autotune.cli.bench._local_card", lambda spec: track.gpu)
    monkeypatch.setattr("autotune.api.warmup.on_gpu", contextlib.nullcontext)
    monkeypatch.setattr(Track, "on_card", lambda gpu, rounds: track)
    monkeypatch.setattr(comparing, "measure_ceilings", lambda track: comparing.Ceilings(100.0, 1000.0))
    flags = ["--phase", "decode", "--head-dim", "32", "--seqlen", "40", "--heads", "2/2", "--dtype", "fp16"]
    report = json.loads(cli("bench", *flags, "--kv-quant", "none,q8_0", "--peers", "flash,fa3", "--json"))
    assert list(report) == ["device", "torch", "triton", "matmul_tflops", "read_gbps", "rows"]
    assert [row["problem"]["k_quant"] for row in report["rows"]] == ["none", "q8_0"]
    for row in report["rows"]:
        assert row["speedup"] == row["peers"]["flash"]["latency_us"] / row["latency_us"]
        assert list(row["peers"]) == ["flash", "fa3"]
