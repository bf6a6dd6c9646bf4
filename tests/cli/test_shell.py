import json
import subprocess
import sys

import pytest

from autotune.cli import app, main, output
from autotune.cli.selection import Selection, with_workload
from autotune_sweeps.axes import AXIS_NAMES


@pytest.fixture
def listing(monkeypatch):
    """Adds `autotune list`, which prints its workload as JSON after some noise."""

    @with_workload
    def command(selection: Selection, as_json: output.JsonFlag = False):
        print("noise")
        output.print_line("more noise")
        output.print_json([problem.describe() for problem in selection.workload.problems])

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
def test_every_command_has_help(capsys, command):
    assert main([command, "--help"]) == 0
    assert f"Usage: autotune {command}" in capsys.readouterr().out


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
