"""CI's comparison of two Tritons, and the samples that it compiles."""

import runpy
from pathlib import Path

import pytest

from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.samples import SAMPLE_PROBLEMS, sample_defaults
from autotune_kernels.runtime.targets import KNOWN_TARGETS

WIDE = "vector or asynchronous loads"
SOUND = {"fits": True, "spilled bytes": 16, "asynchronous loads": 24, WIDE: 28, "scalar loads": 20}


def faults(older, newer):
    compare = runpy.run_path(str(Path(__file__).parents[2] / ".ci" / "tritons.py"))["faults"]
    return list(compare([{"triton": name, "cases": {"mla": case}} for name, case in (("old", older), ("new", newer))]))


def kernels(changes):
    return {"kernels": {"attend": SOUND | changes}}


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ({"error": "no such name"}, "does not compile: no such name"),
        (kernels({"fits": False}), "attend needs too much shared memory"),
        (kernels({"spilled bytes": 400}), "attend has 400 spilled bytes, against 16"),
        (kernels({"asynchronous loads": 0}), "attend has 0 asynchronous loads, against 24"),
        (kernels({WIDE: 4}), f"attend has 4 {WIDE}, against 28"),
        (kernels({"scalar loads": 200}), "attend has 200 scalar loads, against 20"),
    ],
)
def test_a_loss_under_either_triton_is_a_fault(case, fault):
    assert faults(kernels({}), case) == [f"Triton new, mla: {fault}"]
    assert faults(case, kernels({})) == [f"Triton old, mla: {fault}"]


def test_small_differences_are_none():
    assert faults(kernels({}), kernels({"spilled bytes": 64, "asynchronous loads": 20, "scalar loads": 30})) == []


def test_the_samples_reach_every_variant_that_a_search_may_choose():
    target = KNOWN_TARGETS["sm90"]
    spaces = (ATTENTION.space(AttentionProblem.from_fields(fields), target) for fields in SAMPLE_PROBLEMS)
    searched = {config["variant"] for space in spaces for config in space}
    assert {config["variant"] for _, config in sample_defaults(target)} >= searched > {"portable"}
