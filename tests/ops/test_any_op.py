"""What the front end does for an op that it knows nothing of."""

import json
import re
from pathlib import Path

import pytest
import torch

import autotune
import autotune_sweeps
from autotune.ops import load_op
from tests.store.test_mishaps import python
from tests.tuning.toy_kernels import axpy

AXPY = "tests.tuning.toy_kernels:axpy"
ROOT = Path(__file__).parents[2]


@pytest.fixture
def listed(cli, tmp_path):
    def run(text, *flags, status=0):
        (file := tmp_path / "workload").write_text(text)
        printed = cli("sweep", file, "--op", AXPY, "--dry-run", "--json", *flags, status=status)
        return printed if status else [tuple(problem.values()) for problem in json.loads(printed)]

    return run


def test_a_sweep_file_names_its_problems_and_settings_override_them(listed):
    text = 'x = "half"\n[[grid]]\nn = [64, "4k"]\n[[grid]]\nx = "float32"\nn = 8\n'
    assert listed(text) == [("float16", 64), ("float16", 4096), ("float32", 8)]
    assert listed(text, "--set", "n=16") == [("float16", 16), ("float32", 16)]


def test_what_a_dry_run_prints_is_a_workload(listed, cli):
    printed = cli("sweep", "--op", AXPY, "--set", "x=half", "--set", "n=1,2", "--dry-run", "--json")
    assert listed(printed) == [("float16", 1), ("float16", 2)]


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("[[grid]]\nseqlen = 4", (), "grid 1: op .* has no field 'seqlen'"),
        ("[[grid]]\nn = 4", (), "grid 1: axpy_kernel needs a value for x"),
        ("[[grid]]\nn = []", (), "n has no values"),
        ('[[grid]]\nx = "half"\nn = 1.5', (), "must be a whole number"),
        ('[[grid]]\nx = "half"\nn = 1', ("--tp", "2"), "go with a model"),
        ('{"model_type": "llama"}', (), "takes a sweep file"),
        ("[{]", (), "not valid JSON"),
        ('{"problem": {"head_dim": 64, "seqlen": 8}, "calls": 2}', (), "only the calls of attention"),
    ],
)
def test_a_bad_workload_says_what_is_wrong(listed, text, flags, cause):
    assert re.search(cause, listed(text, *flags, status=2))


def test_one_recording_holds_each_ops_calls(listed, tmp_path, device, cli):
    q = torch.randn(1, 8, 2, 16, dtype=torch.float16, device=device)
    with autotune.record(path := tmp_path / "calls.jsonl"):
        for n in (70, 3, 3):
            axpy(x := torch.ones(n, device=device), x, n, 1.0)
        autotune.flash_attn_func(q, q, q)
    assert listed(path.read_text()) == [("float32", 3), ("float32", 70)]

    workload = autotune_sweeps.load_workload([path])
    assert [problem.seqlen for problem in workload.problems] == [8]
    assert f"left out the calls of {load_op(AXPY).name}" in workload.notes[0]


def test_a_recording_that_a_tool_has_rewritten_is_still_read(listed):
    lines = ({"calls": n, "op": load_op(AXPY).name, "problem": {"n": n, "x": "half"}} for n in (1, 2))
    assert listed("\n \n".join(map(json.dumps, lines))) == [("float16", 2), ("float16", 1)]


def test_crowded_sizes_of_a_recording_are_merged(listed):
    lines = ({"problem": {"x": "float32", "n": n}, "op": load_op(AXPY).name, "calls": 1} for n in range(65, 257))
    assert listed("\n".join(map(json.dumps, lines))) == [("float32", 256), ("float32", 128)]


DOUBLING = """
from autotune.ops.front import Flag, Front
from autotune_sweeps.schema import Schema
from tests.tuning.toy_op import ToyOp

class Doubling(Front):
    flags = {"size": Flag("LIST", "Numbers to double.")}

FRONT = Doubling(Schema(ToyOp(name="doubling")))
"""


def test_one_line_of_the_registry_gives_an_op_a_name_and_flags(tmp_path):
    (tmp_path / "doubling.py").write_text(DOUBLING)
    program = """
from autotune.cli import main
from autotune.ops import BUILT_IN
BUILT_IN["doubling"] = "doubling:FRONT"
for command in (["sweep", "--dry-run"], ["query", "--gpu", "sm86", "--csv"], ["sweep", "--help"]):
    assert main([*command, "--op", "doubling", "--size", "1k", "--set", "family=7"]) == 0
"""
    result = python("-c", f"import sys; sys.path.append({str(tmp_path)!r})" + program)
    assert result.stdout.startswith("size 1024 family 7\n1 problem\nsize,family,config,"), result.stderr
    assert "Fields of doubling" in result.stdout


def test_only_its_own_folder_and_api_functions_know_attention():
    own = ("ops/attention/", "ops/registry.py", "api/", "transformers/", "tables/", "cli/profile.py", "integrations/")
    files = {path.relative_to(ROOT / "autotune").as_posix(): path for path in (ROOT / "autotune").rglob("*.py")}
    pattern = re.compile(r'ATTENTION|AttentionProblem|"attention"|kernels\.attention')
    assert [name for name, path in files.items() if not name.startswith(own) and pattern.search(path.read_text())] == []
