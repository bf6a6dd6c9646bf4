import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import autotune_kernels
from autotune_kernels.runtime.source_hash import hash_sources

PRINT_HASH = """
import sys
from autotune_kernels.attention.op import ATTENTION
print(ATTENTION.source_hash({"variant": "portable"}))
assert not {"torch", "triton"} & sys.modules.keys()
"""


@pytest.fixture
def package(tmp_path):
    source = Path(autotune_kernels.__file__).parent
    return shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("__pycache__"))


def hash_of(package):
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    return subprocess.check_output([sys.executable, "-c", PRINT_HASH], env=environment, text=True)


@pytest.mark.parametrize("name", ["plan.py", "combine_splits.py", "combine_partials.py", "tiling.py", "new/kernel.py"])
def test_code_in_any_module_changes_attentions_hash_and_a_comment_does_not(package, name):
    path = next(package.rglob(name), package / "attention" / name)
    path.parent.mkdir(exist_ok=True)
    path.touch()
    before, text = hash_of(package), path.read_text()
    path.write_text(f"# why\n{text}")
    assert hash_of(package) == before
    path.write_text(f"{text}\nLIMIT = 1\n")
    assert hash_of(package) != before


@pytest.mark.parametrize(
    "template",
    [
        'asm(\n    """\n    mov.b32 $0, {};\n    """\n)',
        'asm(")",\n    "{}"\n)',
        'text = \\\n    "{}"',
        'text = "it\'s \\" # {}"',
        "text = '''\n# {}\n'''",
        '"{}".join(parts)',
        '"""Doc."""; x = {}',
    ],
)
def test_text_that_only_looks_like_a_comment_or_a_docstring_counts(template):
    assert hash_sources([template.format(1)]) != hash_sources([template.format(2)])
