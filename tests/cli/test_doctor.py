import json

import pytest

from autotune.cli import main
from autotune.devices import Gpu
from autotune_kernels.runtime.targets import Target


@pytest.fixture
def check_up(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("autotune.cli.doctor.local_gpus", list)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "new" / "cache"))

    def run():
        status = main(["doctor", "--json"])
        findings = json.loads(capsys.readouterr().out)
        return status, {each["check"]: each["detail"] for each in findings if each["status"] == "failed"}

    return run


def test_a_sound_machine_passes_and_nothing_is_created(check_up, isolated_database, tmp_path):
    assert check_up() == (0, {})
    assert not isolated_database.exists()
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_each_fault_is_named_with_its_fix(check_up, isolated_database, monkeypatch, compiler):
    isolated_database.write_text("not a database")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(isolated_database / "cache"))
    status, failures = check_up()
    assert (status, set(failures)) == (1, {"database", "C compiler", "Triton cache"})
    assert "TRITON_CACHE_DIR" in failures["Triton cache"]


def test_an_old_card_and_a_torch_that_cannot_use_it(check_up, monkeypatch):
    monkeypatch.setattr("autotune.cli.doctor.local_gpus", lambda: [Gpu.card("Tesla T4", Target(75, 65_536, 40), 0)])
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    _, failures = check_up()
    assert set(failures) == {"GPU 0", "CUDA"}
    assert "needs sm80" in failures["GPU 0"]


@pytest.mark.parametrize(
    ("version", "fault"), [("3.5.1", "too old"), ("", "not installed"), ("3.6.0rc1+git12ab", None), ("3.10.0", None)]
)
def test_tritons_version_is_judged(check_up, monkeypatch, version, fault):
    monkeypatch.setattr("autotune.cli.doctor.triton_version", lambda: version)
    status, failures = check_up()
    assert (status, set(failures)) == ((1, {"Triton"}) if fault else (0, set()))
    assert not fault or fault in failures["Triton"]
