"""The MLA variants, which the interpreter cannot run. Each case is one binary for each schedule, at several sizes."""

import dataclasses

import pytest
import torch

from autotune.devices import local_gpu
from autotune_kernels.attention import work
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from tests.kernels.solving import assert_solves

MLA = {"head_dim": 576, "v_head_dim": 512, "latent": True, "kv_heads": 1}
SIZES = [(2, 1), (3, 65), (9, 2300), (1, 700)]
"""(batch, seqlen)"""
CASES = {
    "16 heads": {"heads": 16, "page_size": 64},
    "8 heads in q8_0": {"heads": 8, "kv_quant": "q8_0", "page_size": 16, "dtype": "fp16"},
    "drafts in fp8": {"heads": 5, "q_len": 3, "kv_quant": "fp8_e4m3", "page_size": 48},
    "q4_0, with sinks": {"heads": 16, "kv_quant": "q4_0", "sinks": True},
    "128 heads": {"heads": 128, "page_size": 64},
    "40 heads' drafts in q8_0": {"heads": 40, "q_len": 4, "kv_quant": "q8_0", "page_size": 64},
    "64 heads in fp8, on pages of 1": {"heads": 64, "kv_quant": "fp8_e4m3", "page_size": 1, "dtype": "fp16"},
    "a window and a softcap": {"heads": 32, "window": [200, 0], "softcap": True, "page_size": 16},
    "narrower, with two KV heads": {"heads": 48, "kv_heads": 2, "head_dim": 320, "v_head_dim": 256},
    "narrower in q8_0": {"heads": 32, "head_dim": 320, "v_head_dim": 256, "kv_quant": "q8_0", "page_size": 7},
    "a narrow tail": {"heads": 12, "head_dim": 288, "v_head_dim": 256},
    "sparse": {"heads": 128, "top_k": 200, "q_len": 2, "page_size": 64},
    "sparse in q4_0": {"heads": 64, "top_k": 700, "kv_quant": "q4_0", "page_size": 16},
    "sparse in q8_0": {"heads": 16, "top_k": 2100, "kv_quant": "q8_0"},
}
WITH_A_LOADER = ("128 heads", "a window and a softcap", "narrower, with two KV heads", "sparse")


def problem_of(case, batch, seqlen):
    return AttentionProblem.from_fields(
        MLA | {"q_len": 1, "batch": batch, "seqlen": seqlen, "min_seqlen": 1} | CASES[case]
    )


@pytest.mark.parametrize("arch", ["sm86", "sm90", "sm120"])
@pytest.mark.parametrize("case", CASES)
def test_a_latent_decode_gets_its_own_variant_by_default(case, arch):
    problem = problem_of(case, 8, 4096)
    rows = problem.group_size * problem.gathered.q_len
    expected = "sm90_mla" if arch == "sm90" and rows > 16 else "mla"
    assert ATTENTION.default_configs(problem, KNOWN_TARGETS[arch])[0]["variant"] == expected
    apart = problem.replace(latent=False)
    assert all("mla" not in config["variant"] for config in ATTENTION.space(apart, KNOWN_TARGETS[arch]))


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
def test_the_fallback_is_searched_only_where_no_variant_reads_the_latent_once(arch):
    def has_only_defaults(problem):
        shapes = [
            {
                (config["block_m"], config["block_n"], config["stages"])
                for config in configs
                if config["variant"] == "portable"
            }
            for configs in (ATTENTION.space(problem, target), ATTENTION.default_configs(problem, target))
        ]
        return shapes[0] == shapes[1]

    problem, target = problem_of("128 heads", 8, 4096), KNOWN_TARGETS[arch]
    assert has_only_defaults(problem)
    assert not has_only_defaults(problem.replace(v_head_dim=384))
    assert not has_only_defaults(problem.replace(head_dim=192, v_head_dim=128, phase="prefill", q_len=4096))


def test_a_latent_cache_counts_once():
    problem = problem_of("16 heads", 1, 1000)
    assert work.bytes_moved(problem.replace(latent=False)) - work.bytes_moved(problem) == 1000 * 512 * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v_head_dim": 512, "head_dim": 512}, "below head_dim"),
        ({"kv_quant": "q8_0/q4_0"}, "one KV format"),
        ({"kv_quant": "q5_0"}, "cannot be cut"),
    ],
)
def test_what_cannot_be_latent_is_refused(change, message):
    with pytest.raises(InvalidInputError, match=message):
        AttentionProblem.from_fields(MLA | {"seqlen": 9} | change)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(
    ("case", "loader"), [*((case, False) for case in CASES), *((case, True) for case in WITH_A_LOADER)]
)
def test_against_the_reference(case, loader):
    target = local_gpu(0).target
    config = ATTENTION.default_configs(problem_of(case, 9, 4096), target)[0] | {"stream_k": True}
    if loader:
        if config["variant"] != "sm90_mla":
            pytest.skip("needs an sm90 GPU")
        config["loader"] = True
    for batch, seqlen in SIZES:
        problem = problem_of(case, batch, seqlen)
        lse = torch.empty(batch, problem.q_len, problem.heads, device="cuda").mT
        assert_solves(problem, config, dataclasses.replace(ATTENTION.make_inputs(problem, "cuda", 0), lse=lse), target)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(
    ("heads", "kv_quant", "mix"),
    [(16, "none", "5*1:~900+70:300+0:4"), (128, "q8_0", "4*1:~500+2:130+33:33"), (32, "q8_0", "7*2:~800+1:3")],
)
def test_a_step(heads, kv_quant, mix):
    problem = AttentionProblem.from_fields(MLA | {"heads": heads, "kv_quant": kv_quant, "mix": mix, "page_size": 64})
    call = dataclasses.replace(ATTENTION.make_inputs(problem, "cuda", 0), rotates_out=kv_quant == "q8_0")
    config = ATTENTION.default_configs(problem, target := local_gpu(0).target)[0]
    assert "mla" in config["short"]
    assert_solves(problem, config, call, target)
    if config.get("long") == "sm90_mla" and kv_quant == "none":
        assert_solves(problem, config | {"long_loader": True}, call, target)
