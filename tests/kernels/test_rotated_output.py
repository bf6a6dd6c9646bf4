"""Every variant's epilogue can undo the rotation of the values."""

import dataclasses

import pytest

from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import NotInterpretedError
from tests.kernels.solving import assert_solves

_PAGES = {"varlen": True, "page_size": 16}
PROBLEMS = {
    "decode": {"q_len": 1, "seqlen": 1100, "head_dim": 128, "kv_quant": "q8_0"},
    "chunk": {"q_len": 40, "seqlen": 260, "head_dim": 128, "kv_quant": "q4_0"},
    "padded head": {"q_len": 3, "seqlen": 70, "head_dim": 96, "k_quant": "none", "v_quant": "q5_0", "sinks": True},
    "step": {"mix": "1:300+70:90+1:5", "head_dim": 64, "kv_quant": "q8_0", **_PAGES},
    "step of wide heads": {"mix": "1:100+40:40", "head_dim": 256, "kv_quant": "q4_0", **_PAGES},
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_output_is_the_references_rotated(name, device, small_card):
    problem = AttentionProblem.from_fields({"dtype": "bf16", "heads": 4, "kv_heads": 1} | PROBLEMS[name])
    call = dataclasses.replace(ATTENTION.make_inputs(problem, device, 0), rotates_out=True)
    configs = [*ATTENTION.default_configs(problem, small_card), *ATTENTION.space(problem, small_card)]
    first_of_each = {(each["variant"], each.get("short"), each.get("long")): each for each in reversed(configs)}
    solved = 0
    for config in first_of_each.values():
        try:
            assert_solves(problem, config, call, small_card, repeats=1)
        except NotInterpretedError:
            continue
        solved += 1
    assert solved
