"""`autotune sweep` as users run it, with the real compiler."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.cli import main
from autotune.devices import local_gpus

MATMUL = f"{Path(__file__).parents[2] / 'examples' / 'matmul.py'}:matmul"
ABSENT = "sm80" if all(gpu.target.arch != "sm80" for gpu in local_gpus()) else "sm86"
DECODE = ["--phase", "decode", "--head-dim", "64", "--seqlen", "1k,4k", "--heads", "4/2", "--kv-quant", "q8_0"]


def printed_json(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_compile_only_sweep_stores_what_fits_and_says_first_and_last_that_nothing_was_timed(capsys):
    assert main(["sweep", "--gpu", ABSENT, "--trials", "2", *DECODE]) == 0
    first, *table, last = capsys.readouterr().out.splitlines()
    assert "nothing is timed" in first
    assert "nothing was timed" in last
    assert sum("  tiled block_m=" in row and "False" not in row for row in table) == 2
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
    assert cause in capsys.readouterr().err
    assert not isolated_database.exists()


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
