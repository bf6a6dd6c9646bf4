import json
from pathlib import Path

import pytest

from autotune.workloads import load_workload
from autotune_sweeps import parse_axes
from autotune_sweeps.caches import DEFAULT_KV_QUANT


@pytest.fixture
def save(tmp_path):
    """Writes text, bytes or JSON under a name that says nothing about its kind."""

    def write(content, name="workload"):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


@pytest.fixture
def described():
    def load(*sources, tp=1, context=None, **axes):
        return [
            problem.describe() for problem in load_workload(sources, parse_axes(axes), tp=tp, context=context).problems
        ]

    return load


def in_16_bits(problem):
    return problem.replace(k_quant=None, v_quant=None)


@pytest.fixture
def layers():
    """What a workload's problems say of their layers: the description less the phase, dtype, batch and lengths."""

    def load(source, phase="decode", **options):
        problems = [problem for problem in load_workload([source], **options).problems if problem.phase == phase]
        problems = [
            each for each in problems if not (each.v_quant == DEFAULT_KV_QUANT and in_16_bits(each) in problems)
        ]
        sized_alike = (problem.replace(seqlen=64, q_len=64, batch=1) for problem in problems)
        return {problem.describe().split(maxsplit=3)[3].replace(" s64", "") for problem in sized_alike}

    return load


@pytest.fixture
def samples():
    folder = Path(__file__).resolve().parents[3] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("needs other people's files, in ../shared/samples")
    return folder
