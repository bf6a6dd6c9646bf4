import json
import shutil
from pathlib import Path

import pytest

import autotune_kernels
from autotune.cli import main
from autotune.devices import Gpu
from autotune_kernels.attention import samples
from autotune_kernels.runtime.targets import KNOWN_TARGETS, Target


@pytest.fixture
def check_up(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("autotune.cli.doctor.local_gpus", list)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "new" / "cache"))
    monkeypatch.setattr("autotune.tuning.variants.obstacles_by_variant", lambda op, target: {})

    def run(wanted="failed"):
        status = main(["doctor", "--json"])
        findings = json.loads(capsys.readouterr().out)
        return status, {each["check"]: each["detail"] for each in findings if each["status"] == wanted}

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
    ("version", "fault"), [("3.5.1", "too old"), ("", "not installed"), ("3.6.0rc1+git12ab", None), ("3.9.7", None)]
)
def test_tritons_version_is_judged(check_up, monkeypatch, version, fault):
    monkeypatch.setattr("autotune.cli.doctor.triton_version", lambda: version)
    status, failures = check_up()
    assert (status, set(failures)) == ((1, {"Triton"}) if fault else (0, set()))
    assert not fault or fault in failures["Triton"]


@pytest.mark.parametrize(("version", "is_flagged"), [("3.9.7", False), ("3.10.0rc1", True), ("4.0.0", True)])
def test_a_triton_past_the_cap_is_flagged(check_up, monkeypatch, version, is_flagged):
    monkeypatch.setattr("autotune.cli.doctor.triton_version", lambda: version)
    status, warnings = check_up("warning")
    assert (status, "<3.10" in warnings.get("Triton", "")) == (0, is_flagged)


@pytest.mark.parametrize(
    ("cards", "arches"), [([], ["sm86", "sm90"]), ([Gpu.card("L4", KNOWN_TARGETS["sm89"], 0)] * 2, ["sm89"])]
)
def test_variants_are_tried_for_the_local_cards_or_else_two_common_ones(check_up, monkeypatch, cards, arches):
    monkeypatch.setattr("autotune.cli.doctor.local_gpus", lambda: cards)
    monkeypatch.setattr("autotune.tuning.variants.obstacles_by_variant", lambda op, target: {"portable": ""})
    assert [check for check in check_up("ok")[1] if "portable" in check] == [f"portable on {arch}" for arch in arches]


@pytest.mark.compiles
def test_a_variant_that_does_not_compile_is_named_with_its_cause(tmp_path, monkeypatch, capsys):
    package = shutil.copytree(Path(autotune_kernels.__file__).parent, tmp_path / "autotune_kernels")
    with (package / "runtime" / "async_copies.py").open("a") as file:
        file.write("from triton.experimental.gluon.language._core import builtin\n")
        file.write("@builtin\ndef cp_async(*arguments, _semantic=None):\n    raise RuntimeError('it was removed')\n")
    monkeypatch.syspath_prepend(tmp_path)  # for the workers
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("autotune.cli.doctor._COMMON_ARCHES", ["sm90"])
    monkeypatch.setattr("autotune.cli.doctor.local_gpus", list)
    monkeypatch.setattr(samples, "SAMPLE_PROBLEMS", [{"head_dim": 64, "seqlen": 700, "q_len": 1}])
    assert main(["doctor", "--json"]) == 1
    findings = {each["check"]: each for each in json.loads(capsys.readouterr().out)}
    assert [findings[f"{name} on sm90"]["status"] for name in ("portable", "swap_ab")] == ["ok", "failed"]
    assert "RuntimeError: it was removed, at `cp_async(" in findings["swap_ab on sm90"]["detail"]
    assert not (tmp_path / "cache").exists()
