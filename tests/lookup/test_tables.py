from collections import Counter

import pytest

import autotune
from autotune import lookup
from autotune.devices import select_gpu
from autotune.lookup.answers import list_winners
from autotune.ops import ATTENTION_OP, load_op
from autotune.tables import MEASURED_PRESETS, PRESETS, shipped_arches, shipped_winners
from autotune.tables.__main__ import COMPILE_ONLY, MEASURED
from autotune.tables.__main__ import main as rebuild
from autotune_sweeps import load_workload

ONE_PROBLEM = {"phase": "decode", "head_dim": 32, "seqlen": 256, "batch": 1, "heads": "8/8", "kv_quant": "none"}


def test_one_command_rebuilds_a_table_that_then_serves(tmp_path, monkeypatch, isolated_database):
    arch = next(arch for arch in ("sm86", "sm89") if not select_gpu(arch).is_local)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ONE_PROBLEM.items()]
    assert rebuild([arch, "--output", str(tmp_path), "--", *flags, "--window=none", "--trials=1"]) == 0

    monkeypatch.setenv("AUTOTUNE_TABLES", str(tmp_path))
    choice = autotune.best_config(gpu=arch, **ONE_PROBLEM | {"heads": 8})
    assert (choice.source, choice.stale, "shipped" in choice.reason) == ("compiled", False, True)
    assert b'"measurement"' not in (tmp_path / f"{arch}.jsonl").read_bytes()
    assert not isolated_database.exists()


def test_a_measured_table_is_never_replaced_by_a_compiled_one(tmp_path):
    if select_gpu("sm90").is_local:
        pytest.skip("there is an sm90 card")
    (table := tmp_path / "sm90.jsonl").write_text("measured")
    assert rebuild(["sm90", "--output", str(tmp_path)]) == 2
    assert table.read_text() == "measured"


def test_a_killed_sweep_fails_the_rebuild_though_another_succeeds(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.tables.__main__.rebuild", lambda arch, *_: {"sm80": 0, "sm86": -9}[arch])
    assert rebuild(["SM80", "sm_86", "--output", str(tmp_path)]) == 137


def problems_shipped_for(arch):
    return load_workload(MEASURED_PRESETS if arch in MEASURED else PRESETS).problems


def test_each_table_in_the_package_covers_the_presets_with_legal_configs(monkeypatch):
    monkeypatch.delenv("AUTOTUNE_TABLES", raising=False)
    assert set(shipped_arches()) == {*MEASURED, *COMPILE_ONLY}
    for arch in shipped_arches():
        answers = list_winners(load_op(ATTENTION_OP), shipped_winners(arch), {})
        assert {answer.problem for answer in answers} >= set(problems_shipped_for(arch)), arch
        assert {answer.device.is_card for answer in answers} == {arch in MEASURED}
        assert {answer.device.arch for answer in answers} == {arch}


@pytest.mark.gpu
def test_an_empty_database_serves_the_presets_from_the_package(monkeypatch):
    from autotune.bench.public import public_call

    monkeypatch.delenv("AUTOTUNE_TABLES", raising=False)
    op, gpu = load_op(ATTENTION_OP), select_gpu(None)
    problems = problems_shipped_for(gpu.target.arch)
    if gpu.target.arch not in shipped_arches():
        pytest.skip(f"the package holds no table for {gpu.target.arch}")
    assert all("shipped" in next(lookup.choices(op, problem, gpu)).reason for problem in problems)

    before = Counter(autotune.stats())
    public_call(problems[0], op.make_inputs(problems[0], "cuda", 0))()
    assert Counter(autotune.stats()) - before == {next(lookup.choices(op, problems[0], gpu)).source: 1}
