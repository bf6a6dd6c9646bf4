"""The scripts in benchmarks/ that build on `autotune bench`."""

import json
import runpy
from pathlib import Path

import pytest

from autotune.ops.attention.contenders import AttentionContenders
from autotune_sweeps import load_workload


@pytest.fixture
def script():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "attention" / "targets.py"))


def row_with(**peers):
    return {"latency_us": 10.0, "peers": {name: {"latency_us": time} for name, time in peers.items()}}


def verdicts_of(script, rows):
    targets = [*script["decode_targets"](rows, "NVIDIA H100"), *script["prefill_targets"](rows)]
    return {target.work.partition(", against")[0]: target.cells()[2:5] for target in targets}


@pytest.fixture
def full_rows():
    return dict.fromkeys(load_workload(["benchmark", "fmha"]).problems, row_with(fa3=15.0, cudnn=20.0))


def test_the_presets_hold_every_problem_that_a_target_names(script, full_rows):
    verdicts = verdicts_of(script, full_rows)
    assert {cells[2] for cells in verdicts.values()} == {"met", "SHORT", ""}
    assert verdicts["fp16 decode, four shapes"] == ["1.500", "1.500", "met"]
    assert verdicts["q4_0 with bf16 queries, two long shapes"][2] == "SHORT"
    assert verdicts["148 fmha problems in fp16 and int8"][0] == "2.000"


@pytest.mark.parametrize(
    ("peers", "verdict"),
    [
        ({}, "INCOMPLETE: 3 of 4"),
        ({"fa3": None, "cudnn": 20.0}, "INCOMPLETE: no time for fa3"),
        ({"flash": 20.0}, "INCOMPLETE: no time for fa3 or cudnn"),
    ],
)
@pytest.mark.parametrize(("kv_quant", "work"), [("none", "fp16 decode, four shapes"), ("q5_1", "q5_1, four shapes")])
def test_a_target_needs_both_strong_peers_on_each_shape(script, full_rows, kv_quant, work, peers, verdict):
    full_rows[script["DECODE"][2].replace(k_quant=kv_quant, v_quant=kv_quant)] = row_with(**peers)
    assert verdicts_of(script, full_rows)[work][2] == verdict


def test_peers_are_needed_only_up_to_the_head_size_that_they_run(script, full_rows):
    for problem in (script["PREFILL"][-1], load_workload(["fmha"]).problems[0]):
        full_rows[problem] = row_with(efficient=20.0)
    verdicts = verdicts_of(script, full_rows)
    assert verdicts["prefill, nine shapes"][2] == "met"
    assert verdicts["148 fmha problems in fp16 and int8"][2] == "INCOMPLETE: no time for cudnn"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "second.json .*No such file"),
        ("", "second.json is not what"),
        ("[]", "second.json is not what"),
        ('{"device": "H100"}', "second.json is not what.*rows"),
        ('{"device": "H100", "rows": [{"problem": {"head_dim": 0}}]}', "second.json is not what.*head_dim"),
        ('{"device": "H200", "rows": []}', "different cards: H100, H200"),
    ],
)
def test_the_targets_script_says_what_is_wrong_with_a_report(script, tmp_path, text, cause):
    problem, first, second = script["DECODE"][0], tmp_path / "first.json", tmp_path / "second.json"
    row = {"problem": problem.to_json()}
    first.write_text(json.dumps({"device": "H100", "rows": [row]}))
    assert script["read_reports"]([first]) == ("H100", {problem: row})
    if text is not None:
        second.write_text(text)
    with pytest.raises(SystemExit, match=cause):
        script["read_reports"]([first, second])


def test_the_presets_hold_every_real_shape_that_a_target_names(monkeypatch):
    monkeypatch.syspath_prepend(folder := Path(__file__).parents[2] / "benchmarks" / "attention")
    script = runpy.run_path(str(folder / "real_shapes.py"))
    rows = dict.fromkeys(load_workload(["mla"]).problems, row_with(flashmla=12.0, fa3=9.0))
    rows |= dict.fromkeys(load_workload(["dense"]).problems, row_with(fa3=10.2, cudnn=20.0))
    figures = [(len(each.ratios), each.cells()[2], each.cells()[4]) for each in script["speed_targets"](rows)]
    assert figures[:-1] == [(2, "1.200", "met"), *2 * [(1, "1.200", "SHORT")], *3 * [(4, "1.200", "met")]]
    assert figures[-1] == (10, "1.020", "SHORT")


def test_the_ragged_decode_script_checks_and_times_each_contender(track, monkeypatch):
    script, seen = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "attention" / "ragged_decode.py")), []

    def dispatched(problem, call):
        seen.append(call.seqused_k.tolist())
        return track.clock.taking(2)(problem, call)

    monkeypatch.setattr(AttentionContenders, "dispatched", staticmethod(dispatched))
    monkeypatch.setattr(AttentionContenders, "with_config", lambda self, config: track.clock.taking(3))
    shape = {"phase": "decode", "batch": 2, "seqlen": 40, "heads": 2, "kv_heads": 1, "head_dim": 32}
    _fa3, *own = script["times"](shape, [40, 7], track)
    assert [result.latency_us for result in own] == pytest.approx([2000, 3000] * 3)
    assert {tuple(lengths) for lengths in seen} == {(40, 7)}
