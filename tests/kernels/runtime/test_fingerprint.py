"""Attention's fingerprint, on edited copies of the package."""

import re
import shutil
from pathlib import Path

import pytest

import autotune_kernels

PRINT_FINGERPRINT = """
from autotune.tuning.compiling import PlanCompiler
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.runtime.targets import KNOWN_TARGETS
target, problem = KNOWN_TARGETS["sm86"], ATTENTION.problem_from_json({"head_dim": 32, "seqlen": 512, "q_len": 1})
print(PlanCompiler("attention", target).fingerprint(problem, ATTENTION.default_configs(problem, target)[0]))
"""


@pytest.fixture(scope="module")
def fingerprint(run_compiling, tmp_path_factory):
    def run(pattern=None, replacement=""):
        root, source = tmp_path_factory.mktemp("edited"), Path(autotune_kernels.__file__).parent
        package, edits = shutil.copytree(source, root / source.name, ignore=shutil.ignore_patterns("__pycache__")), 0
        for path in package.rglob("*.py") if pattern else ():
            text, count = re.subn(pattern, replacement, path.read_text())
            path.write_text(f"\n\n{text}")
            edits += count
        assert edits or not pattern
        return run_compiling("-c", f"import sys; sys.path.insert(0, {str(root)!r})\n{PRINT_FINGERPRINT}")

    return run


@pytest.fixture(scope="module")
def original(fingerprint):
    return fingerprint()


def test_renamed_kernels_and_parameters_on_other_lines_keep_it(fingerprint, original):
    assert fingerprint(r"\b(split_kv_attention|row_count|batch_tokens)\b", r"\1_renamed") == original


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r'"head_count": ', '"head_count": 16 + '),
        (r"numbers < rows.end, channels", "numbers <= rows.end, channels"),
        (r'"k": operands.cache\(call.k', '"k": operands.cache(call.v'),
    ],
    ids=["an argument", "the combine kernel", "another tensor"],
)
def test_an_edit_to_what_runs_changes_it(fingerprint, original, pattern, replacement):
    assert fingerprint(pattern, replacement) != original
