import csv
import dataclasses
import io
import json

import pytest

import autotune
from autotune import devices
from autotune.cli import main
from autotune.lookup import toolchain_of
from autotune.lookup.answers import target_of
from autotune.ops import load_op
from autotune_db import Measurement, Store, Toolchain
from autotune_db.files import write_export
from tests.store.factories import DECODE, DECODE_FLAGS, H100, RTX_3060, SM86, attention_winner, day, winner
from tests.store.test_mishaps import ROOT, python


@pytest.fixture
def winners(monkeypatch):
    monkeypatch.setattr(devices, "_driver_cards", tuple)
    winners = [
        attention_winner(SM86, problem={"seqlen": 512}),
        attention_winner(SM86, problem={"kv_quant": "q8_0/q4_0", "window": (1023, 0)}),
        attention_winner(SM86, nth=1),
        attention_winner(H100, default_latency_us=15.0, registers=96),
    ]
    superseded = attention_winner(SM86, nth=2, toolchain=Toolchain("3.0.0", "old"), date=day(9))
    runner_up = attention_winner(H100, nth=3, record_type=Measurement, latency_us=11.0)
    Store(writable=True).add([*winners, superseded, runner_up])
    return winners


def test_a_whole_problem_resolves_as_best_config_does(cli, winners):
    (row,) = json.loads(cli("query", "--gpu", "sm86", *DECODE_FLAGS, "--json"))
    assert row.pop("problem").items() >= {"seqlen": 4096, "q_len": 1, "k_quant": "q8_0", "window": None}.items()
    assert row == {
        "config": winners[2].config,
        "source": "compiled",
        "stale": False,
        "latency_us": None,
        "device": "compile-only (sm86)",
    }
    assert autotune.best_config(gpu="sm86", **DECODE).config == row["config"]


def test_each_problem_of_a_workload_is_resolved(cli, winners):
    rows = json.loads(cli("query", "gemma3-12b", "--gpu", "sm86", "--json"))
    assert len(rows) == 36
    assert {row["source"] for row in rows} == {"compiled", "default"}
    sharded = json.loads(cli("query", "gemma3-12b", "--gpu", "sm86", "--tp", "2", "--kv-quant", "q4_0", "--json"))
    assert [row["problem"]["heads"] for row in sharded] == [8] * 12


def test_lists_resolve_each_problem(cli, winners):
    rows = json.loads(cli("query", "--gpu", "sm90", *DECODE_FLAGS, "--dtype", "bf16,fp16", "--json"))
    assert [(row["problem"]["dtype"], row["source"]) for row in rows] == [("bf16", "borrowed"), ("fp16", "default")]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), [0, 2, 1, 3]),
        (("--gpu", "sm86", "--head-dim", "256", "--kv-quant", "q8_0"), [0, 2]),
        (("--window", "1023/0"), [1]),
        (("--window", "none", "--seqlen", "512,1k"), [0]),
        (("--gpu", "sm90", "--heads", "16/8", "--batch", "1"), [3]),
        (("--head-dim", "64"), []),
    ],
)
def test_less_lists_the_winners_that_match(cli, winners, flags, expected):
    rows = json.loads(cli("query", *flags, "--json"))
    listed = [(row["device"], row["problem"]["seqlen"], row["config"]) for row in rows]
    assert listed == [(winners[n].device.label, winners[n].problem["seqlen"], winners[n].config) for n in expected]


def test_a_mistyped_database_does_not_pass_for_an_empty_one(capsys, tmp_path):
    assert main(["query", "--gpu", "sm86", *DECODE_FLAGS, "--json", "--db", str(tmp_path / "typo.db")]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)[0]["source"] == "default"
    assert "typo.db: check --db" in printed.err


def test_explain(cli, winners):
    output = cli("query", "--gpu", "sm90", *DECODE_FLAGS, "--explain")
    for expected in ("1.50x", "32,768", "took 10.0 µs on NVIDIA H100", "96 registers", "(11.0 µs)", "(default)"):
        assert expected in output
    (row,) = json.loads(cli("query", "--gpu", "sm90", "--explain", "--json"))
    assert (row["evidence"]["gain"], row["evidence"]["registers"]) == (1.5, 96)


def test_stored_text_stays_text(cli):
    name = '=HYPERLINK("x"), [bold red]card[/]'
    Store(writable=True).add([attention_winner(dataclasses.replace(RTX_3060, name=name))])
    (row,) = csv.DictReader(io.StringIO(cli("query", "--csv")))
    assert (row["device"], row["seqlen"], row["latency_us"]) == (f"'{name} (sm86)", "4096", "10.0")
    assert json.loads(row["config"]) == attention_winner().config
    assert name in cli("query")


def test_an_own_op_is_listed_and_resolved_by_its_fields(cli):
    reference = f"{ROOT / 'examples' / 'matmul.py'}:matmul"
    op, fields = load_op(reference), {"M": 16, "N": 4096, "K": 4096}
    problem = op.problem_from_json(fields)
    config = op.space(problem, target_of(H100))[-1]
    stored = winner(
        op=op.name, kind=op.kind(problem), problem=fields, config=config, toolchain=toolchain_of(op, config)
    )
    Store(writable=True).add([stored, attention_winner(H100)])

    def rows(*settings):
        flags = (f"--set={setting}" for setting in settings)
        found = json.loads(cli("query", "--op", reference, "--gpu", "sm90", *flags, "--json"))
        return [(row["problem"]["M"], row["config"]) for row in found]

    assert rows() == rows("N=4k") == [(16, config)]
    assert rows("M=8") == []
    assert rows("M=8", "N=4k", "K=4k") == [(8, config)]
    assert "its fields are M, N, K" in cli("query", "--op", reference, "--set", "m=8", status=2)


def test_an_own_ops_listing_takes_any_name_of_a_dtype_and_refuses_other_words(cli):
    reference = "tests.tuning.toy_kernels:axpy"
    op, fields = load_op(reference), {"x": "float16", "n": 64}
    identity = {"op": op.name, "kind": op.kind(op.problem_from_json(fields)), "problem": fields}
    Store(writable=True).add([winner(**identity, config=op.configs[0], toolchain=toolchain_of(op, op.configs[0]))])
    assert [row["problem"] for row in json.loads(cli("query", "--op", reference, "--set=x=half", "--json"))] == [fields]
    assert "such as bfloat16, not 'bf16'" in cli("query", "--op", reference, "--set=x=bf16", status=2)


def test_the_shipped_tables_are_shown_where_the_database_has_nothing(cli, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOTUNE_TABLES", str(tmp_path))
    write_export(tmp_path / "sm86.jsonl", [attention_winner(SM86)])
    assert json.loads(cli("query", "--json")) == []
    assert main(["query", "--gpu", "sm86", "--kv-quant", "q8_0"]) == 0
    printed = capsys.readouterr()
    assert "decode bf16 b1 h16/8 d256 s4096 q8_0" in printed.out
    assert "these are from the shipped tables" in printed.err
    assert [row["source"] for row in json.loads(cli("query", "--shipped", "--json"))] == ["compiled"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (DECODE_FLAGS, "--gpu"),
        (("--gpu", "smx"), "sm86"),
        (("--csv", "--json"), "give one"),
        (("--set", "m=1"), "unknown field 'm'"),
        (("--op", "tests.tuning.toy_kernels:axpy", "--seqlen", "1k"), "no field 'seqlen': its fields are x, n"),
    ],
)
def test_bad_flags(cli, winners, flags, cause):
    assert cause in cli("query", *flags, status=2)


@pytest.mark.parametrize("command", [("query", "--gpu", "sm86", *DECODE_FLAGS, "--explain"), ("db", "prune")])
def test_nothing_heavy_is_imported(winners, command):
    script = """
import sys
from autotune.cli import main
assert main(sys.argv[1:]) == 0
assert not sys.modules.keys() & {"torch", "triton", "numpy", "optuna", "matplotlib", "sqlalchemy.orm"}
"""
    result = python("-c", script, *command)
    assert result.returncode == 0, result.stderr
