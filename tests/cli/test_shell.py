import io
import json
import os
import subprocess
import sys
from collections import Counter

import pytest
from rich.console import Console

from autotune.cli import app, main, output
from autotune.cli.selection import Selection, with_workload
from autotune_sweeps.axes import AXIS_NAMES


@pytest.fixture
def listing(monkeypatch):
    """Adds `autotune list`, which prints its workload as JSON after some noise."""

    @with_workload
    def command(selection: Selection, as_json: output.JsonFlag = False):
        problems = selection.workload.problems
        print("noise")
        output.print_line("more noise")
        output.print_json([problem.describe() for problem in problems])

    monkeypatch.setattr(app, "command_under_test", command, raising=False)
    monkeypatch.setitem(app.COMMANDS, "list", ("autotune.cli.app:command_under_test", ""))


@pytest.mark.usefixtures("listing")
class TestShell:
    def test_json_has_standard_output_to_itself(self, capsys):
        flags = "--head-dim 64 --seqlen 1k --seqlen 8k --heads 16/8 --tp 2 --context 4k --phase decode --json"
        assert main(["list", *flags.split()]) == 0
        captured = capsys.readouterr()
        assert json.loads(captured.out) == ["decode bf16 b1 h8/4 d64 s1024", "decode bf16 b1 h8/4 d64 s4096"]
        assert captured.err == "noise\nmore noise\n"

    def test_every_field_has_a_flag(self, capsys):
        assert main(["list", "--help"]) == 0
        assert {f"--{name.replace('_', '-')}" for name in AXIS_NAMES} <= set(capsys.readouterr().out.split())

    @pytest.mark.parametrize(
        ("arguments", "cause"),
        [
            (["swep"], "swep"),
            (["list", "--seqln", "1"], "--seqln"),
            (["list", "--tp", "0"], "--tp"),
            (["list", "--seqlen", "[/red]\n"], "'[/red]"),
            (["list", "--json", "no\x1b[2Jsuch"], "no such file"),
            (["profile", "missing.json"], "missing.json"),
            (["query", "--db", __file__], "not an autotune database"),
        ],
    )
    def test_bad_input_exits_2_with_one_line(self, capsys, arguments, cause):
        assert main(arguments) == 2
        captured = capsys.readouterr()
        [line] = captured.err.splitlines()
        assert line.startswith("error: ")
        assert line.isprintable()
        assert cause in line
        assert not captured.out


@pytest.mark.parametrize("command", app.COMMANDS)
@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_every_command_has_help(cli, command, flag):
    assert f"Usage: autotune {command}" in cli(command, flag)


def test_the_flags_of_sweep_come_in_groups(cli):
    text = cli("sweep", "-h")
    order = ("Where to tune", "--gpu", "Budget", "--trials", "Workload", "--context", "Fields of attention", "--seqlen")
    assert sorted(order, key=text.index) == list(order)


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("s", ["sweep", "serve"]),
        ("sweep gem", ["gemma3-12b"]),
        ("query --kv-q", ["--kv-quant"]),
        ("sweep --gpu sm8", ["sm80", "sm86", "sm89"]),
        ("db ex", ["export"]),
    ],
)
def test_the_shell_completes(line, offered):
    asked = {
        "_AUTOTUNE_COMPLETE": "complete_bash",
        "COMP_WORDS": f"autotune {line}",
        "COMP_CWORD": str(len(line.split())),
    }
    printed = subprocess.check_output([sys.executable, "-m", "autotune"], env=os.environ | asked, text=True)
    assert printed.split() == offered


@pytest.mark.parametrize("figures", [1, 4, 12])
@pytest.mark.parametrize("texts", [1, 2])
def test_a_table_breaks_no_word_at_80_columns(monkeypatch, texts, figures):
    screen = io.StringIO()
    monkeypatch.setattr(output, "console", Console(file=screen, force_terminal=True, color_system=None, width=80))
    long = ["decode bf16 b1 h16/8 d256 s32768 q8_0 window 1023,0", "name " + "long_setting=128 " * 6][:texts]
    row = [*long, *(f"{number},345.6" for number in range(figures))]
    output.print_table([f"column{number}" for number in range(len(row))], [row, row])
    assert max(map(len, screen.getvalue().splitlines())) <= 80
    assert Counter(" ".join(row * 2).split()) <= Counter(screen.getvalue().split())
    assert "decode bf16 b1 h16/8 d256 s32768 q8_0" in screen.getvalue()


def test_a_stacked_row_is_headed_by_its_name_and_not_by_a_figure(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(output, "console", Console(file=screen, force_terminal=True, color_system=None, width=80))
    header, name = ["time", *(f"column{number}" for number in range(4)), "kernel"], "long_name" * 6
    output.print_table(header, [["9.5", "1", "2", "3", "4", name]], numeric=header[:-1])
    assert [line.split() for line in screen.getvalue().splitlines()[-2:]] == [[name], ["9.5", "1", "2", "3", "4"]]


def test_csv_cells_are_never_formulas(capsys):
    output.print_csv(["name", "number"], [["=1+1", -1]])
    assert capsys.readouterr().out == "name,number\n'=1+1,-1\n"


@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "sweep --help",
        "sweep gemma3-12b --dry-run --json",
        "query --gpu sm86",
        "query --gpu sm86 --phase decode --head-dim 256 --seqlen 4k --kv-quant q8_0 --explain",
        "db info",
    ],
)
def test_light_commands_import_neither_torch_nor_triton(command):
    program = """
import sys
from autotune.cli import main
status = main()
sys.exit(status or " ".join({"torch", "triton", "optuna"} & sys.modules.keys()) or 0)
"""
    result = subprocess.run(
        [sys.executable, "-c", program, *command.split()], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
