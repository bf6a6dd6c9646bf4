"""`autotune run` and `autotune.install`, in processes of their own."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.cli import main
from autotune_db import Store

HERE = Path(__file__).parent
RUN = [sys.executable, "-m", "autotune", "run"]


@pytest.fixture(autouse=True)
def _own_claims(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def run(*arguments, **options):
    return subprocess.run([*RUN, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def test_children_share_one_search_and_one_summary_and_the_next_run_finds_the_winner(tmp_path, device):
    first = run("--db", "tuned.db", "--", sys.executable, HERE / "program.py", device, 2, cwd=tmp_path)
    assert (first.returncode, first.stdout.split()) == (0, ["autotune.capture.autotuner"] * 2), first.stderr
    (line,) = first.stderr.splitlines()
    assert line.startswith("autotune: tuned 1 problem, from 3 configs. One launch of each took")
    assert [winner.op for winner in Store(tmp_path / "tuned.db").winners()] == ["capture.plain_kernels.gather"]
    second = run("--frozen", "--db", tmp_path / "tuned.db", sys.executable, HERE / "program.py", device)
    assert second.stderr == "autotune: found a winner in the database for 1 problem\n"


def test_a_claim_is_one_processs_until_it_ends(installed):
    from autotune.capture.sharing import shared

    holder = "from autotune.capture.sharing import shared; print(shared().claim('a'), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"True\n"
        assert (shared().claim("a"), shared().claim("b")) == (False, True)
        process.kill()
    assert shared().claim("a")


def test_the_exit_status_the_arguments_and_the_streams_are_the_programs():
    program = "import sys; print(sys.argv[1:], input(), 'torch' in sys.modules); sys.exit(7)"
    result = run(sys.executable, "-c", program, "--json", "--frozen", "-h", input="typed")
    assert (result.returncode, result.stdout, result.stderr) == (7, "['--json', '--frozen', '-h'] typed False\n", "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_reaches_the_program(number):
    with subprocess.Popen([*RUN, "sh", "-c", "echo up; exec sleep 60"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == -number


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWN = 1\n")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    result = run(sys.executable, "-c", "import sitecustomize as s; print(s.OWN)", env=os.environ | {"PYTHONPATH": path})
    assert (result.stdout, result.stderr) == ("1\n", "")


@pytest.mark.parametrize("name", ["autotune", "triton"])
def test_a_program_may_have_a_module_of_its_own_by_such_a_name(name, tmp_path):
    (tmp_path / f"{name}.py").write_text("OWN = 1\n")
    (tmp_path / "train.py").write_text(f"from {name} import OWN; print(OWN)\n")
    result = run(sys.executable, tmp_path / "train.py")
    assert (result.stdout, "Triton tunes" in result.stderr) == ("1\n", name == "autotune"), result.stderr


def test_a_script_may_be_called_autotune(tmp_path):
    (script := tmp_path / "autotune.py").write_text("import sys; print('autotune.capture' in sys.modules)")
    assert run(sys.executable, script).stdout == "True\n"


def test_bad_input_is_named_and_nothing_is_lost(tmp_path, capsys):
    (file := tmp_path / "notes.txt").write_text("mine")
    assert (main(["run", "--", "no-such-program"]), main(["run", "--record", str(file), "true"])) == (2, 2)
    first, second = capsys.readouterr().err.splitlines()
    assert ("no program 'no-such-program'" in first, "holds something else" in second) == (True, True)
    assert file.read_text() == "mine"


@pytest.mark.parametrize("order", ["install; define", "define; install"])
def test_install_covers_kernels_and_subclasses_whenever_they_were_made(order):
    parts = {
        "install": "import autotune, importlib.util\nautotune.install()\nimportlib.util.find_spec('triton')",
        "define": "import triton, plain_kernels\nclass Own(triton.runtime.autotuner.Autotuner): pass",
    }
    check = "print(json.dumps([c.__module__ for c in (type(plain_kernels.gather), Own.__base__)]))"
    program = "\n".join(["import json", *(parts[part] for part in order.split("; ")), check])
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=HERE)
    assert json.loads(printed) == ["autotune.capture.autotuner"] * 2
