"""The comparison runs on whatever device there is: without a GPU, the interpreter races PyTorch's CPU kernels."""

import dataclasses
import json

import pytest

from autotune.bench import comparing
from autotune.bench.contenders import contenders_of
from autotune.bench.racing import race
from autotune.bench.runner import Runner
from autotune.cli.bench import print_report
from autotune.lookup import toolchain_of
from autotune.ops import load_op
from autotune.ops.attention import fa3
from autotune.ops.attention.contenders import AttentionContenders
from autotune.tuning.timing import HostClock
from autotune_db import Store
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.reference import attention_reference
from tests.bench.conftest import problem_with
from tests.store.factories import winner

CEILINGS = comparing.Ceilings(matmul_tflops=100.0, read_gbps=1000.0)


def test_a_peer_that_fails_or_is_wrong_gets_a_reason_and_the_fastest_form_counts(track):
    def broken(problem, call):
        raise RuntimeError("no kernel for this\nand a second line")

    taking, problem = track.clock.taking, problem_with()
    contenders = {"good": [taking(3), broken, taking(2)], "wrong": [taking(1, factor=1.5)], "broken": [broken]}
    results = race(ATTENTION, {problem: contenders}, track)[problem]
    assert results["good"].latency_us == pytest.approx(2000)
    assert results["good"].reason is None
    assert results["wrong"].latency_us is None
    assert results["wrong"].reason.startswith("wrong: error")
    assert results["broken"].reason == "RuntimeError: no kernel for this"


def test_a_contender_that_writes_nothing_does_not_pass_on_the_last_ones_output(track):
    problem = problem_with()
    contenders = {"good": [track.clock.taking(1)], "idle": [lambda problem, call: Runner(lambda: call.out)]}
    assert race(ATTENTION, {problem: contenders}, track)[problem]["idle"].reason.startswith("wrong")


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
    results = race(ATTENTION, {problem: {"good": [track.clock.taking(1)], "syncs": [synchronizing]}}, track)[problem]
    assert results["good"].latency_us == pytest.approx(1000)
    assert "CUDA graph" in results["syncs"].reason


def test_formats_of_one_shape_share_one_timing_of_the_peers(track, monkeypatch, capsys):
    monkeypatch.setattr(AttentionContenders, "dispatched", staticmethod(track.clock.taking(2)))
    seen = []

    def peer(problem, call):
        seen.append(problem)
        return track.clock.taking(5)(problem, call)

    problems = [problem_with(q_len=1, **fields) for fields in ({}, {"kv_quant": "q4_0"}, {"page_size": 16})]
    peers = {"quick": [peer], "slow": [track.clock.taking(9)], "fa3": fa3.forms()}
    rows = list(comparing.compare(contenders_of(ATTENTION, track.gpu), problems, peers, track, CEILINGS))
    assert seen == problems[:1]
    for problem, row in zip(problems, rows, strict=True):
        assert (row["fastest_peer"], row["source"]) == ("quick", "default")
        assert row["speedup"] == pytest.approx(2.5)
        assert row["gbps"] == pytest.approx(ATTENTION.bytes_moved(problem) / 2e6)
        assert row["ceiling_share"] == pytest.approx(row["gbps"] / 1000)

    print_report(
        ATTENTION, json.loads(json.dumps({"device": "[red]card", **vars(CEILINGS), "rows": rows}, allow_nan=False))
    )
    out, err = capsys.readouterr()
    assert "[red]card" in out
    assert "geometric mean 2.50" in out
    assert "fa3 has no time for 3 of 3 problems" in err


@pytest.mark.parametrize(("stored", "reason"), [(1, None), (2, "wrong: error")])
def test_a_users_in_place_kernel_is_checked_and_timed_beside_its_default(track, stored, reason, capsys):
    op, fields = load_op("tests.tuning.toy_kernels:axpy"), {"x": "float32", "n": 144}
    problem, config = op.problem_from_json(fields), op.configs[stored]  # the last config leaves the tail
    identity = {"op": op.name, "kind": op.kind(problem), "problem": fields, "device": track.gpu.device}
    Store(writable=True).add([winner(**identity, config=config, toolchain=toolchain_of(op, config))])
    track = dataclasses.replace(track, clock=HostClock())

    (row,) = comparing.compare(contenders_of(op, track.gpu), [problem], {}, track, CEILINGS)
    assert (row["problem"], row["config"], row["reason"] and row["reason"][:12]) == (fields, config, reason)
    assert (bool(row["latency_us"]), row["default_us"] > 0) == (reason is None, True)
    print_report(op, {"device": "card", **vars(CEILINGS), "rows": [row]})
    assert "axpy_kernel x=float32 n=144" in capsys.readouterr().out
