"""The comparison runs on whatever device there is: without a GPU, the interpreter races PyTorch's CPU kernels."""

import json
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch

from autotune.bench import comparing, fa3, ours, pytorch_peers
from autotune.bench.contender import Runner
from autotune.bench.racing import Track, race
from autotune.cli import main
from autotune.cli.bench import print_report
from autotune.dispatch.preparing import gpu_of
from autotune.tuning.timing import HostClock
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.reference import attention_reference
from autotune_sweeps import load_workload

CEILINGS = comparing.Ceilings(matmul_tflops=100.0, read_gbps=1000.0)


def problem_with(**fields):
    return AttentionProblem.from_fields({"head_dim": 32, "seqlen": 40, "heads": 4, "kv_heads": 2, "batch": 2, **fields})


class FakeClock(HostClock):
    """Only the contenders that `taking` makes let time pass."""

    def __init__(self):
        self.seconds = 0.0
        super().__init__(lambda: self.seconds)

    def taking(self, milliseconds, *, factor=1.0):
        def bind(problem, call):
            out = attention_reference(problem, call)[0] * factor

            def run():
                self.seconds += milliseconds / 1000
                return out

            return Runner(run)

        return bind


@pytest.fixture
def track(device):
    device = torch.device(device, 0) if device == "cuda" else torch.device(device)
    return Track(gpu_of(device), device, FakeClock(), l2_bytes=1024, free_bytes=2**30, rounds=1)


def test_a_peer_that_fails_or_is_wrong_gets_a_reason_and_the_fastest_form_counts(track):
    def broken(problem, call):
        raise RuntimeError("no kernel for this\nand a second line")

    taking, problem = track.clock.taking, problem_with()
    contenders = {"good": [taking(3), broken, taking(2)], "wrong": [taking(1, factor=1.5)], "broken": [broken]}
    results = race({problem: contenders}, track)[problem]
    assert results["good"].latency_us == pytest.approx(2000)
    assert results["good"].reason is None
    assert results["wrong"].latency_us is None
    assert results["wrong"].reason.startswith("wrong: error")
    assert results["broken"].reason == "RuntimeError: no kernel for this"


def test_a_contender_that_writes_nothing_does_not_pass_on_the_last_ones_output(track):
    problem = problem_with()
    contenders = {"good": [track.clock.taking(1)], "idle": [lambda problem, call: Runner(lambda: call.out)]}
    assert race({problem: contenders}, track)[problem]["idle"].reason.startswith("wrong")


def test_a_peer_that_cannot_be_captured_does_not_end_the_run(track, monkeypatch):
    problem, capture = problem_with(), track.clock.capture

    def synchronizing(problem, call):
        def synchronize():
            return attention_reference(problem, call)[0]

        return Runner(synchronize)

    def strict_capture(calls):
        if calls[0].__name__ == "synchronize":
            raise RuntimeError("not permitted when stream is capturing")
        return capture(calls)

    monkeypatch.setattr(track.clock, "capture", strict_capture)
    results = race({problem: {"good": [track.clock.taking(1)], "syncs": [synchronizing]}}, track)[problem]
    assert results["good"].latency_us == pytest.approx(1000)
    assert "CUDA graph" in results["syncs"].reason


def test_formats_of_one_shape_share_one_timing_of_the_peers(track, monkeypatch, capsys):
    monkeypatch.setattr(ours, "dispatched", track.clock.taking(2))
    seen = []

    def peer(problem, call):
        seen.append(problem)
        return track.clock.taking(5)(problem, call)

    problems = [problem_with(q_len=1, **fields) for fields in ({}, {"kv_quant": "q4_0"}, {"page_size": 16})]
    peers = {"quick": [peer], "slow": [track.clock.taking(9)], "fa3": fa3.forms()}
    rows = list(comparing.compare(problems, peers, track, CEILINGS))
    assert seen == problems[:1]
    for problem, row in zip(problems, rows, strict=True):
        assert (row["fastest_peer"], row["source"]) == ("quick", "default")
        assert row["speedup"] == pytest.approx(2.5)
        assert row["gbps"] == pytest.approx(ATTENTION.bytes_moved(problem) / 2e6)
        assert row["ceiling_share"] == pytest.approx(row["gbps"] / 1000)

    print_report(json.loads(json.dumps({"device": "[red]card", **vars(CEILINGS), "rows": rows}, allow_nan=False)))
    out, err = capsys.readouterr()
    assert "[red]card" in out
    assert "geometric mean 2.50" in out
    assert "fa3 has no time for 3 of 3 problems" in err


def assert_right(bind, problem, device):
    call = ATTENTION.make_inputs(problem, device, 0)
    check = ATTENTION.checker(problem, call)
    runner = bind(problem, call)
    call.out.copy_(runner.unpack(runner.run()))
    assert check().passed


PEER_CASES = [
    {},
    {"causal": False},
    {"q_len": 1},
    {"q_len": 1, "window": [7, 0]},
    {"q_len": 1, "min_seqlen": 3},
    {"q_len": 20, "window": [7, 0]},
    {"q_len": 20},
    {"q_len": 20, "varlen": True},
    {"min_seqlen": 3, "varlen": True},
    {"min_seqlen": 3, "varlen": True, "causal": False},
]


@pytest.mark.parametrize("fields", [*PEER_CASES, {"bias": "mask"}, {"min_seqlen": 3}], ids=str)
@pytest.mark.parametrize("takes_groups", [True, False])
def test_sdpa_is_given_the_same_problem(fields, takes_groups, device):
    def bind(problem, call):
        batch = pytorch_peers.PaddedBatch.of(problem, call)
        return pytorch_peers._sdpa(pytorch_peers.SDPBackend.MATH, batch, call, takes_groups=takes_groups)

    assert_right(bind, problem_with(**fields), device)


@pytest.mark.gpu
@pytest.mark.parametrize("fields", PEER_CASES, ids=str)
@pytest.mark.parametrize("peer", [pytorch_peers.flash, pytorch_peers.efficient])
def test_the_fused_back_ends_are_given_the_same_problem(peer, fields):
    assert_right(peer, problem_with(**fields), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("fields", [{}, {"q_len": 20, "min_seqlen": 20, "softcap": True, "bias": "alibi"}], ids=str)
def test_flex_attention_is_given_the_same_problem(fields):
    assert_right(pytorch_peers.flex, problem_with(**fields), "cuda")


def test_the_fa3_package_is_used_where_it_is_installed(monkeypatch, device):
    def flash_attn_func(q, k, v, softmax_scale, causal, window_size, softcap, num_splits):
        assert num_splits == 0
        heads_first = (part.transpose(1, 2).float() for part in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, is_causal=causal, scale=softmax_scale, enable_gqa=True
        )
        return out.transpose(1, 2), None

    monkeypatch.setitem(sys.modules, "flash_attn_interface", types.SimpleNamespace(flash_attn_func=flash_attn_func))
    assert_right(fa3.forms()[0], problem_with(), device)


def test_fa3_is_given_a_ragged_cache_with_no_nan_in_its_unused_slots(monkeypatch, device):
    def flash_attn_with_kvcache(q, k, v, cache_seqlens, softmax_scale, **_):
        seen = torch.arange(k.shape[1], device=device) < cache_seqlens[:, None, None, None]
        heads_first = (part.transpose(1, 2).float() for part in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(
            *heads_first, seen, scale=softmax_scale, enable_gqa=True
        ).transpose(1, 2)

    package = types.SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", package)
    assert_right(fa3.forms()[0], problem_with(q_len=1, min_seqlen=3), device)


def test_a_file_that_is_no_fa3_library_is_refused(tmp_path):
    with pytest.raises(ValueError, match="there is no file"):
        fa3.load_library(tmp_path / "missing.so")
    (tmp_path / "text.so").write_text("not a library")
    with pytest.raises(ValueError, match="cannot load"):
        fa3.load_library(tmp_path / "text.so")


def test_a_given_config_runs_as_a_contender(track):
    problem = problem_with()
    assert_right(ours.with_config(ours.default_config(problem, track.gpu), track.gpu), problem, track.device.type)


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


@pytest.fixture
def script():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "targets.py"))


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


def test_the_ragged_decode_script_checks_and_times_each_contender(track, monkeypatch):
    script, seen = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "ragged_decode.py")), []

    def dispatched(problem, call):
        seen.append(call.seqused_k.tolist())
        return track.clock.taking(2)(problem, call)

    monkeypatch.setattr(ours, "dispatched", dispatched)
    monkeypatch.setattr(ours, "with_config", lambda config, gpu: track.clock.taking(3))
    shape = {"phase": "decode", "batch": 2, "seqlen": 40, "heads": 2, "kv_heads": 1, "head_dim": 32}
    _fa3, *own = script["times"](shape, [40, 7], track)
    assert [result.latency_us for result in own] == pytest.approx([2000, 3000] * 3)
    assert {tuple(lengths) for lengths in seen} == {(40, 7)}
