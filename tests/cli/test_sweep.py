"""`autotune sweep` as users run it, with the real compiler."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.cli import main
from autotune.devices import local_gpus
from autotune.lookup import toolchain_of
from autotune.tuning.rig import Rig
from autotune_db import Store
from tests.store.factories import winner

MATMUL = f"{Path(__file__).parents[2] / 'examples' / 'matmul.py'}:matmul"
ABSENT = "sm80" if all(gpu.target.arch != "sm80" for gpu in local_gpus()) else "sm86"
DECODE = ["--phase", "decode", "--head-dim", "64", "--seqlen", "1k,4k", "--heads", "4/2", "--kv-quant", "q8_0"]


def printed_json(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_compile_only_sweep_stores_what_fits_and_says_first_and_last_that_nothing_was_timed(capsys):
    assert main(["sweep", "--gpu", ABSENT, "--trials", "2", *DECODE]) == 0
    out, progress = capsys.readouterr()
    first, *table, last = out.splitlines()
    assert "tuned" not in out + progress
    assert progress.count("chosen: decode") == 2
    assert "nothing is timed" in first
    assert "nothing was timed" in last
    assert sum(row.startswith(" decode") and "=" in row and "False" not in row for row in table) == 2
    assert "µs" not in "".join(table)
    rows = printed_json(capsys, "query", "--gpu", ABSENT, "--explain", *DECODE)
    assert [(row["source"], row["latency_us"]) for row in rows] == [("compiled", None)] * 2
    assert all(0 < row["evidence"]["shared_memory"] <= 101_376 and row["evidence"]["registers"] for row in rows)


def test_a_users_kernel_is_swept_and_queried(capsys):
    flags = ["--op", MATMUL, "--gpu", ABSENT, "--set", "M=8", "--set", "N=4k", "--set", "K=4k"]
    (swept,) = printed_json(capsys, "sweep", "--trials", "2", *flags)
    (stored,) = printed_json(capsys, "query", *flags)
    assert swept["problem"] == stored["problem"] == {"M": 8, "N": 4096, "K": 4096}
    assert (stored["config"], stored["source"]) == (swept["config"], "compiled")


def test_a_dry_run_needs_no_torch_and_makes_no_database(isolated_database):
    program = "import sys; from autotune.cli import main; main(); assert not {'torch', 'optuna'} & sys.modules.keys()"
    command = [sys.executable, "-c", program, "sweep", "gemma3-12b", "--dry-run", "--json"]
    problems = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert len(problems) == 36
    assert problems[0]["page_size"] is None
    assert not isolated_database.exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpu", ABSENT, "--require-gpu"], f"there is no {ABSENT} card"),
        (["--gpu", "sm61"], "sm86"),
        (["--trials", "0"], "--trials"),
        (["--time", "soon"], "such as 90s"),
        (["--exhaustive", "--trials", "3"], "neither --trials nor --time"),
        (["--set", "M=1"], "unknown field 'M'"),
        (["--op", "tests.tuning.toy_op:SOUND", "llama3-8b", "--dry-run"], "op toy takes a sweep file"),
        (["--op", "tests.tuning.toy_op:SOUND", "--set", "size", "--dry-run"], "such as m=1,8,64"),
        (["--op", "matmul", "--dry-run"], "module:name"),
        (["--op", "no_such_module:op", "--gpu", ABSENT], "cannot import no_such_module"),
        (["--op", "no/such/file.py:op", "--dry-run"], "no file"),
        (["--op", "tests.tuning.toy_op:nothing", "--dry-run"], "nothing named"),
        (["--op", "tests.tuning.toy_op:BEST", "--dry-run"], "not an op"),
        pytest.param([], "--gpu", marks=pytest.mark.skipif(bool(local_gpus()), reason="needs a machine without a GPU")),
    ],
)
def test_bad_input_exits_2_with_one_line_and_changes_nothing(isolated_database, capsys, flags, cause):
    assert main(["sweep", *flags]) == 2
    out, errors = capsys.readouterr()
    assert cause in errors
    assert (out, errors.count("\n")) == ("", 1)
    assert not isolated_database.exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("legal=lambda args: args['alpha']", "legal of axpy_kernel gets x, n, BLOCK"),
        ("flops=lambda key: key['m']", "flops of axpy_kernel gets x, n, and raised KeyError: 'm'"),
        ("inputs=lambda device: {}", "cannot be made on the meta device"),
        ("name=sys.exit(0)", "SystemExit"),
    ],
)
def test_a_mistake_in_a_users_file_exits_2_and_changes_nothing(isolated_database, tmp_path, capsys, change, cause):
    file = tmp_path / f"mistaken_{change.partition('=')[0]}.py"
    imports = "import sys, autotune\nfrom tests.tuning.toy_kernels import SETTINGS, axpy_kernel\n"
    file.write_text(f"{imports}op = autotune.tunable(**dict(SETTINGS, {change}))(axpy_kernel)")
    assert main(["sweep", "--gpu", ABSENT, "--op", f"{file}:op", "--set", "x=half", "--set", "n=64"]) == 2
    errors = capsys.readouterr().err
    assert cause in errors
    assert (f"{file}, line 3: " in errors) == ("inputs" not in change)  # a wrong signature has no line of its own
    assert not isolated_database.exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x = 1\ndef f(:\n", "line 2: SyntaxError"),
        ("def f():\n    return json.loads('{')\nimport json\nf()\n", "line 2: JSONDecodeError"),
        ("\n\nimport no_such_module\n", "line 3: ModuleNotFoundError"),
        ("import autotune\nautotune.best_config(op='nothing')\n", "line 2: 'nothing' does not name an op"),
    ],
)
def test_an_error_in_an_op_file_gives_its_line(cli, tmp_path, text, cause):
    (file := tmp_path / "broken.py").write_text(text)
    assert f"{file}, {cause}" in cli("sweep", "--op", f"{file}:op", "--dry-run", status=2)


def test_a_presets_context_grows(cli):
    def lengths(*flags):
        return {each["seqlen"] for each in json.loads(cli("sweep", "gemma3-12b", "--dry-run", "--json", *flags))}

    assert lengths("--context", "128k") == lengths() | {2**17}
    assert lengths("--context", "128k", "--engine", "vllm") == {2**17}
    assert lengths("--context", "128k", "--seqlen", "2k") == {2048}
    assert max(lengths("--context", "8k")) == 8192


def test_a_dry_run_shows_the_cache_beside_the_cards_memory(cli, monkeypatch):
    monkeypatch.setattr("autotune.devices._driver_cards", tuple)

    def rows(*flags):
        table = cli("sweep", "--dry-run", "--gpu", "RTX 3060", *flags).partition("of 12 GiB on RTX 3060")[2]
        return {row[0]: row[1:] for row in map(str.split, table.splitlines()) if row}

    # 8 layers of 128k tokens and 40 of 1k, at 8 KiB a token in 16 bits.
    found = rows("gemma3-12b", "--context", "128k", "--kv-quant", "q8_0/q4_0")
    assert (found["none"], found["q4_0"], found["q8_0/q4_0"]) == (["8.31", "69%"], ["2.34", "19%"], ["3.38", "28%"])
    assert rows("llama3-8b", "--tp", "2")["none"] == ["0.50", "4%"]
    assert rows("fmha") == {}


def test_a_timed_sweep_ends_with_its_gain_over_what_was_served(cli, monkeypatch):
    """On the toy card, the neighbour's config takes 1.15 times as long as the best, and the default 1.6 times."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "tuning")
    from toy_backend import CARD, Simulated, lane_of
    from toy_op import BEST, SOUND

    config = BEST | {"tile": 128}
    identity = {"kind": {"family": 0}, "problem": {"size": 3200, "family": 0}, "device": CARD.device}
    Store(writable=True).add([winner(**identity, config=config, toolchain=toolchain_of(SOUND, config))])
    monkeypatch.setattr(
        "autotune.cli.sweep.open_rigs", lambda *_: contextlib.nullcontext([Rig(CARD, [lane_of(Simulated())])])
    )
    command = ("sweep", "--op", "toy_op:SOUND", "--set", "family=0,1", "--exhaustive")
    last = cli(*command).splitlines()[-1]
    assert last.startswith("Over what was served before: 1.36x, the geometric mean of 2 problems. The most is 1.60x")
    assert "served before" not in cli(*command)
    assert [row["gain_over_served"] for row in json.loads(cli(*command, "--retune", "--json"))] == [1, 1]


def test_a_foreign_file_is_refused_and_left_as_it_is(isolated_database, capsys):
    isolated_database.write_text("a shopping list, and no database" * 9)
    assert main(["sweep", "--gpu", ABSENT]) == 2
    assert str(isolated_database) in capsys.readouterr().err
    assert isolated_database.read_text() == "a shopping list, and no database" * 9


@pytest.mark.gpu
def test_a_users_kernel_is_tuned_on_the_gpu_and_its_winner_launched(capsys):
    import torch

    import autotune

    sizes = ["--set", "M=8", "--set", "N=1k", "--set", "K=1k"]
    (swept,) = printed_json(capsys, "sweep", "--op", MATMUL, "--trials", "3", *sizes)
    assert 1 < swept["latency_us"] < 1000
    autotune.reload()
    before = autotune.stats()["measured"]
    for _ in range(2):
        x, weight = (torch.randn(rows, 1024, device="cuda", dtype=torch.bfloat16) for rows in (8, 1024))
        expected = x.float() @ weight.float().T
        torch.testing.assert_close(sys.modules["matmul"].linear(x, weight).float(), expected, atol=0.01, rtol=0.01)
    assert autotune.stats()["measured"] == before + 2
