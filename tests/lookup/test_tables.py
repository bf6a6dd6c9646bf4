from collections import Counter
from dataclasses import replace

import pytest

import autotune
from autotune import lookup
from autotune.devices import Gpu, select_gpu
from autotune.lookup.answers import list_winners, target_of
from autotune.lookup.toolchain import Stamp
from autotune.ops import load_op
from autotune.tables import MEASURED_PRESETS, PRESETS, shipped_arches, shipped_winners
from autotune.tables.__main__ import COMPILE_ONLY, MEASURED
from autotune.tables.__main__ import main as rebuild
from autotune_db import Store
from autotune_db.files import read_export, write_export
from autotune_kernels.attention.schedule.tiling import Tiling
from autotune_sweeps import load_workload
from tests.store.factories import attention_winner

ONE_PROBLEM = {"phase": "decode", "head_dim": 32, "seqlen": 256, "batch": 1, "heads": "8/8", "kv_quant": "none"}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in ONE_PROBLEM.items()]
ONE_TRIAL = ["--", *FLAGS, "--window=none", "--trials=1"]


@pytest.fixture
def arch():
    return next(arch for arch in ("sm86", "sm89") if not select_gpu(arch).is_local)


def test_one_command_rebuilds_a_table_that_then_serves(arch, tmp_path, monkeypatch, isolated_database):
    assert rebuild([arch, "--output", str(tmp_path), *ONE_TRIAL]) == 0

    monkeypatch.setenv("AUTOTUNE_TABLES", str(tmp_path))
    choice = autotune.best_config(gpu=arch, **ONE_PROBLEM | {"heads": 8})
    assert (choice.source, choice.stale, "shipped" in choice.reason) == ("compiled", False, True)
    assert b'"measurement"' not in (tmp_path / f"{arch}.jsonl").read_bytes()
    assert not isolated_database.exists()


def test_restamping_renews_only_what_is_unchanged(arch, tmp_path, capsys):
    assert rebuild([arch, "--output", str(tmp_path), *ONE_TRIAL]) == 0
    table = tmp_path / f"{arch}.jsonl"
    fresh, *_ = read_export(table)
    fingerprint = Stamp.of(fresh).fingerprint
    for stored, status, source in ((fingerprint, 0, fresh.toolchain.source), ("other", 1, "old:other")):
        write_export(table, [replace(fresh, toolchain=replace(fresh.toolchain, source=f"old:{stored}"))])
        assert rebuild([arch, "--output", str(tmp_path), "--restamp"]) == status
        assert [winner.toolchain.source for winner in read_export(table)] == [source]
    assert "Needs a sweep" in capsys.readouterr().err


def test_a_preset_is_swept_again_and_resumed_and_other_winners_stay(arch, tmp_path):
    gpu, table, database = select_gpu(arch), tmp_path / f"{arch}.jsonl", tmp_path / "sweeps.db"
    problems = (ONE_PROBLEM | {"heads": 8, "seqlen": seqlen} for seqlen in (256, 512, 1024))
    old, other, unasked = (attention_winner(gpu.device, problem=problem) for problem in problems)
    write_export(table, [old, other])
    Store(database, writable=True).add([unasked])
    command = [arch, "--output", str(tmp_path), "--db", str(database), "--preset", "default", "--preset", "llama3-8b"]
    assert rebuild([*command, *ONE_TRIAL]) == 0
    winners = {winner.problem["seqlen"]: winner for winner in read_export(table)}
    assert (winners.keys(), winners[512]) == ({256, 512}, other)
    assert winners[256].date > old.date

    written, tried = table.read_bytes(), Store(database).measurements()
    write_export(table, [old, other])
    assert rebuild([*command, *ONE_TRIAL]) == 0
    assert (table.read_bytes(), Store(database).measurements()) == (written, tried)


@pytest.mark.parametrize("holds", ["something other than a table", "1 result that this sweep would not replace"])
def test_a_file_that_is_not_its_own_stays(arch, tmp_path, capsys, holds):
    (path := tmp_path / f"{arch}.jsonl").write_text("notes")
    if "result" in holds:
        write_export(path, [attention_winner(select_gpu(arch).device)])
    before = path.read_bytes()
    assert rebuild([arch, "--output", str(tmp_path), *ONE_TRIAL]) == 2
    assert path.read_bytes() == before
    assert f"holds {holds}" in capsys.readouterr().err


def test_a_measured_table_is_never_replaced_by_a_compiled_one(tmp_path):
    if select_gpu("sm90").is_local:
        pytest.skip("there is an sm90 card")
    (table := tmp_path / "sm90.jsonl").write_text("measured")
    assert rebuild(["sm90", "--output", str(tmp_path), "--force"]) == 2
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
        answers = list_winners(load_op("attention"), shipped_winners(arch), {})
        covered = {answer.problem for answer in answers}
        assert len(answers) == len(shipped_winners(arch)), arch
        assert covered == set(problems_shipped_for(arch)), arch
        assert {answer.device.is_card for answer in answers} == {arch in MEASURED}
        assert {answer.device.arch for answer in answers} == {arch}


def the_tables_card(monkeypatch):
    monkeypatch.delenv("AUTOTUNE_TABLES", raising=False)
    device = shipped_winners("sm90")[0].device
    return Gpu(device, target_of(device))


def served_on_the_tables_card(monkeypatch, **fields):
    op, gpu = load_op("attention"), the_tables_card(monkeypatch)
    problem = op.problem_from_json(fields)
    choice = next(lookup.choices(op, problem, gpu))
    return choice, Tiling.of(problem, choice.config, gpu.target)


@pytest.mark.parametrize("rows", [{"q_len": 8, "heads": 32}, {"q_len": 1, "heads": 32, "kv_heads": 1, "batch": 128}])
def test_a_one_token_tile_does_not_serve_many_rows(monkeypatch, rows):
    _, tiling = served_on_the_tables_card(monkeypatch, **{"batch": 32, "head_dim": 128, "seqlen": 8192} | rows)
    assert tiling.row_tiles == 1


@pytest.mark.parametrize(("heads", "head_dim", "q_len", "seqlen"), [(16, 256, 128, 4096), (32, 128, 32, 32768)])
def test_a_short_chunk_still_fills_the_card(monkeypatch, heads, head_dim, q_len, seqlen):
    _, tiling = served_on_the_tables_card(monkeypatch, heads=heads, head_dim=head_dim, q_len=q_len, seqlen=seqlen)
    assert tiling.kv_heads * tiling.work_per_kv_head * tiling.splits > 100


@pytest.mark.parametrize(("phase", "seqlen"), [("decode", 12001), ("decode", 131072), ("prefill", 2900)])
def test_other_lengths_of_a_tuned_model_get_a_neighbour(monkeypatch, phase, seqlen):
    fields = {"heads": 16, "head_dim": 256, "kv_quant": "q8_0", "phase": phase, "seqlen": seqlen}
    assert served_on_the_tables_card(monkeypatch, **fields)[0].source == "nearest"


def test_each_measured_winner_serves_the_card_that_it_was_timed_on(monkeypatch):
    monkeypatch.delenv("AUTOTUNE_TABLES", raising=False)
    op = load_op("attention")
    choices = [
        next(lookup.choices(op, answer.problem, Gpu(answer.device, target_of(answer.device))))
        for answer in list_winners(op, shipped_winners("sm90"), {})
    ]
    assert {(choice.source, "shipped" in choice.reason) for choice in choices} == {("measured", True)}


@pytest.mark.gpu
def test_an_empty_database_serves_the_presets_from_the_package(monkeypatch):
    from autotune.ops.attention.public import public_call

    monkeypatch.delenv("AUTOTUNE_TABLES", raising=False)
    op, gpu = load_op("attention"), select_gpu(None)
    problems = load_workload(PRESETS).problems
    if gpu.target.arch not in shipped_arches():
        pytest.skip(f"the package holds no table for {gpu.target.arch}")
    assert all("shipped" in next(lookup.choices(op, problem, gpu)).reason for problem in problems)

    before = Counter(autotune.stats())
    public_call(problems[0], op.make_inputs(problems[0], "cuda", 0))()
    assert Counter(autotune.stats()) - before == {next(lookup.choices(op, problems[0], gpu)).source: 1}
