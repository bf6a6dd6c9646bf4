"""Shapes, features, formats and configs drawn together. The draws are the same in every run."""

import dataclasses

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st

from autotune.dispatch.preparing import gpu_of
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import NotInterpretedError
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.runtime.launching import DoesNotFitError, load_plan, run_plan

SHARDS = 16
EXAMPLES_PER_SHARD = 4


@st.composite
def problems(draw, longest, widest):
    """Hypothesis would favour the simplest values, and so few examples must each be rich."""
    random = draw(st.randoms(use_true_random=True))
    seqlen = random.randint(1, longest)
    kv_heads = random.choice([1, 1, 2])
    fields = {
        "batch": random.choice([1, 2, 3]) if kv_heads == 1 else 1,
        "seqlen": seqlen,
        "q_len": random.choice([1, random.randint(1, 16), random.randint(17, longest), seqlen]),
        "kv_heads": kv_heads,
        "heads": kv_heads * random.choice([1, 1, 2, 3, 4]),
        "causal": random.random() < 0.6,
        "window": random.choice([None, None, [random.randint(0, seqlen), random.randint(-1, 9)], [-1, 5]]),
        "min_seqlen": random.choice([None, 1]),
        "varlen": random.random() < 0.35,
    }
    if random.random() < 0.12:
        head_dim = random.choice([16, 32, 64, 96])
        interleaved = head_dim > 16 and random.random() < 0.5
        return AttentionProblem.from_fields(
            fields | {"dtype": "int8", "head_dim": head_dim, "interleaved": interleaved, "varlen": True}
        )
    k_quant, v_quant = random.choices(list(KV_FORMATS), k=2) if random.random() < 0.55 else ("none", "none")
    sizes = [32, 64, 96, 128, 192, 256] + ([16, 24, 40, 80] if k_quant == v_quant == "none" else [])
    head_dim, other_dim = random.choices([size for size in sizes if size <= widest], k=2)
    fields |= {
        "dtype": random.choice(["fp16", "bf16"]),
        "head_dim": head_dim,
        "v_head_dim": other_dim if random.random() < 0.2 else head_dim,
        "k_quant": k_quant,
        "v_quant": v_quant,
        "page_size": random.choice([None, None, None, None, 1, 16, 24, 64]),
        "softcap": random.random() < 0.25,
        "sinks": random.random() < 0.25,
        "bias": random.choice(["none", "none", "none", "alibi", "none" if fields["varlen"] else "mask"]),
    }
    if fields["varlen"] and fields["page_size"]:  # a step, of which the sizes above are one sequence's
        others = [f"{random.choice([0, 1, 1, 3])}:{random.randint(1, longest)}" for _ in range(random.randint(0, 2))]
        fields |= {"mix": "+".join([f"{fields['q_len']}:{seqlen}", *others]), "batch": None, "q_len": None}
    return AttentionProblem.from_fields(fields)


def runs_here(problem, config, call, target):
    try:
        ATTENTION.plan(problem, config, call, target)
    except NotInterpretedError:
        return False
    return True


@pytest.mark.parametrize("shard", range(SHARDS))
def test_any_config_solves_any_problem(device, shard):
    target = gpu_of(torch.device(device, 0)).target

    @seed(shard)
    @settings(
        max_examples=EXAMPLES_PER_SHARD,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # each step of shrinking would compile
        suppress_health_check=list(HealthCheck),
    )
    @given(problems(*((700, 256) if device == "cuda" else (70, 128))), st.data(), st.integers(0, 2**32))
    def solve(problem, data, draw):
        space = ATTENTION.space(problem, target)
        if device == "cpu" and problem.is_step:  # which the interpreter runs in plain Triton
            space = ATTENTION.default_configs(problem, target)[1:]
        call, one_of_each = ATTENTION.make_inputs(problem, device, draw), {each["variant"]: each for each in space}
        variants = sorted(name for name, config in one_of_each.items() if runs_here(problem, config, call, target))
        random = data.draw(st.randoms(use_true_random=True))
        variant = random.choice(variants)
        config = random.choice([config for config in space if config["variant"] == variant])
        call = dataclasses.replace(call, num_splits=random.choice([0, 0, 1, 3]))
        if problem.dtype != "int8" and random.random() < 0.4:
            lse = call.q.new_empty((*call.q.shape[:-3], problem.heads, call.q.shape[-3]), dtype=torch.float32)
            call = dataclasses.replace(call, lse=lse)
        launches = ATTENTION.plan(problem, config, call, target)
        if device == "cuda":
            try:
                load_plan(launches, target)
            except DoesNotFitError:
                assume(False)
        check = ATTENTION.checker(problem, call)
        for output in ATTENTION.outputs(call):
            output.fill_(torch.nan if output.is_floating_point() else -128)
        run_plan(launches)
        assert check().passed, f"{problem.describe()}, {config}, {call.num_splits} splits: {check()}"

    solve()
