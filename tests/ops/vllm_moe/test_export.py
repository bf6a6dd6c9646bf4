"""`db export --format`. The names below follow files that vLLM 0.36 and SGLang 1.0 come with."""

import json

import pytest

from autotune.cli import main
from autotune.ops.vllm_moe import installed
from autotune.ops.vllm_moe.problem import TOKEN_COUNTS
from autotune.ops.vllm_moe.space import SMALLEST
from autotune_db import Device, Store, Toolchain
from autotune_db.folders import MANIFEST
from tests.ops.vllm_moe.factories import config_at, winners_of
from tests.store.factories import H100, RTX_3060, SM86, day

FILE = "E=16,N=256,device_name=NVIDIA_H100_80GB_HBM3.json"
H200_NVL = Device("sm90", "NVIDIA H200 NVL", 132, 232_448)
H100_SLICE = Device("sm90", "NVIDIA H100 80GB HBM3 MIG 3g.40gb", 60, 232_448)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my configs"


@pytest.fixture
def export(folder, isolated_database, capsys):
    """Adds these winners, exports, and returns all that was printed."""

    def run(winners, *flags, status=0, format="vllm"):
        Store(isolated_database, writable=True).add(winners)
        actual = main(["db", "export", str(folder), f"--format={format}", *flags])
        printed = "".join(capsys.readouterr())
        assert actual == status, printed
        return printed

    return run


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("E=*")}


@pytest.mark.parametrize(
    ("format", "layer", "device", "name"),
    [
        ("vllm", {}, H100, FILE),
        ("vllm", {}, H100_SLICE, FILE),
        ("vllm", {"dtype": "fp16", "ep": 4}, RTX_3060, "E=4,N=256,device_name=NVIDIA_GeForce_RTX_3060.json"),
        ("vllm", {"dtype": "fp8"}, H200_NVL, "E=16,N=256,device_name=NVIDIA_H200,dtype=fp8_w8a8.json"),
        ("vllm", {"dtype": "fp8_block"}, H100, f"{FILE[:-5]},dtype=fp8_w8a8,block_shape=[128,128].json"),
        ("sglang", {}, H200_NVL, "configs/triton_3_6_0/E=16,N=256,device_name=NVIDIA_H200_NVL.json"),
        (
            "sglang",
            {"dtype": "fp8_block"},
            H100,
            f"configs/triton_3_6_0/{FILE[:-5]},dtype=fp8_w8a8,block_shape=[128, 128].json",
        ),
        ("vllm", {}, Device("sm90", "../../a/b", 132, 232_448), "E=16,N=256,device_name=.._.._a_b.json"),
    ],
)
def test_names_and_keys(export, folder, format, layer, device, name):
    printed = export(winners_of(layer, device, toolchain=Toolchain("3.6.0+git12ab", "abc")), format=format)
    assert {name: json.loads(text) for name, text in files_in(folder).items()} == {
        name: {str(tokens): config_at(tokens) for tokens in TOKEN_COUNTS}
    }
    assert f"='{folder}' {format} serve" in printed
    assert ("timed on vLLM's kernel" in printed) == (format == "sglang")
    assert ("vLLM is not installed" in printed) == (format == "vllm")


@pytest.mark.parametrize(
    ("winners", "cause"),
    [
        (lambda: winners_of(device=SM86), "never timed"),
        (lambda: winners_of(device=Device("sm86-on-sm90", "H100 as sm86", 132, 101_376)), "TRITON_OVERRIDE_ARCH"),
        (lambda: winners_of(counts=TOKEN_COUNTS[:-2]), "no winner at 3072,4096 tokens"),
        (lambda: winners_of({"dtype": "fp8_block"}, config=SMALLEST | {"BLOCK_SIZE_K": 256}), "nothing in"),
    ],
)
def test_what_could_mislead_an_engine_is_left_out(export, folder, winners, cause):
    assert cause in export(winners(), status=2)
    assert not folder.exists()
    export(winners_of({"experts": 8}))
    assert list(files_in(folder)) == [FILE.replace("E=16", "E=8")]


def test_of_two_layers_with_one_name_the_later_is_taken_unless_the_other_is_asked_for(export, folder):
    printed = export(winners_of() + winners_of({"hidden": 1024}, config=SMALLEST, date=day(1)))
    assert "left out bf16 e16 n256 h512" in printed
    assert json.loads(files_in(folder)[FILE])["1"] == SMALLEST
    assert "holds winners that this export lacks" in export([], "--set=hidden=512", status=2)
    export([], "--set=hidden=512", "--force")
    assert json.loads(files_in(folder)[FILE])["1"] == config_at(1)


def test_a_slice_does_not_take_the_file_of_its_whole_card(export, folder):
    printed = export(winners_of() + winners_of(device=H100_SLICE, config=SMALLEST, date=day(1)))
    assert "left out bf16 e16 n256 h512 top2 on NVIDIA H100 80GB HBM3 MIG" in printed
    assert json.loads(files_in(folder)[FILE])["1"] == config_at(1)


@pytest.mark.parametrize(("format", "further"), [("vllm", {"768": SMALLEST, "8192": SMALLEST}), ("sglang", {})])
def test_vllms_own_configs_stay_at_the_counts_that_were_not_timed(
    export, folder, tmp_path, monkeypatch, format, further
):
    (shipped := tmp_path / "vllm" / "configs").mkdir(parents=True)
    (shipped / FILE).write_text(json.dumps({"triton_version": "3.5.0"} | dict.fromkeys((1, 768, 8192), SMALLEST)))
    monkeypatch.setattr(installed, "source_file", lambda: shipped.with_name("fused_moe.py"))
    assert "not installed" not in export(winners_of(), format=format)
    (text,) = files_in(folder).values()
    assert json.loads(text) == {str(tokens): config_at(tokens) for tokens in TOKEN_COUNTS} | further


def test_an_export_replaces_its_own_files_and_keeps_others(export, folder):
    export(winners_of() + winners_of(device=RTX_3060))
    (folder / FILE).chmod(0o640)
    export(winners_of(config=SMALLEST), "--gpu=sm90")
    assert json.loads(files_in(folder)[FILE])["1"] == SMALLEST
    assert (folder / FILE).stat().st_mode & 0o777 == 0o640
    export(winners_of(device=RTX_3060, config=SMALLEST))
    assert len(files_in(folder)) == 2


@pytest.mark.parametrize(
    ("meddle", "cause"),
    [
        (lambda folder: (folder / FILE).write_text('{"1": {}}'), "something other than an unchanged export"),
        (lambda folder: (folder / MANIFEST).unlink(), "something other than an unchanged export"),
        (lambda folder: (folder / MANIFEST).write_text("[1]"), "something other than a list"),
        (lambda folder: (folder / FILE).chmod(0o444), "write-protected"),
    ],
)
def test_nothing_is_written_if_any_file_is_not_ours_to_replace(export, folder, meddle, cause):
    export(winners_of())
    meddle(folder)
    before = files_in(folder)
    assert cause in export(winners_of({"experts": 8}, date=day(2)) + winners_of(config=SMALLEST), status=2)
    assert files_in(folder) == before
    export([], "--force")
    assert json.loads(files_in(folder)[FILE])["1"] == SMALLEST


def test_a_stale_winner_is_exported_with_a_note(export, folder):
    assert "verify --op vllm-moe" in export(winners_of(toolchain=Toolchain("3.0.0", "abc")))
    assert list(files_in(folder)) == [FILE]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-", "--format=vllm"], "name a folder"),
        (["DATABASE", "--format=vllm", "--force"], "is no folder"),
        (["out", "--format=trtllm"], "use vllm or sglang"),
        (["out.jsonl", "--set=hidden=512"], "add --format"),
        (["out", "--format=vllm", "--set=heads=2"], "no field 'heads'"),
    ],
)
def test_mistakes(cli, isolated_database, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    Store(isolated_database, writable=True).add(winners_of())
    assert cause in cli("db", "export", *(isolated_database if a == "DATABASE" else a for a in arguments), status=2)
    assert not list(tmp_path.iterdir())
