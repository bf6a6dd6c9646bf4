"""Other people's real files, where they lie beside the project."""

import re
from collections import Counter

import pytest

from autotune.workloads import load_workload
from autotune_sweeps.profiles.categories import category_of
from autotune_sweeps.profiles.reading import read_profile


def test_fmha_commands_equal_the_preset(samples):
    problems = load_workload([samples / "fmha-commands.txt"]).problems
    layouts = Counter((problem.dtype, problem.interleaved) for problem in problems)
    assert layouts == {("fp16", False): 86, ("int8", False): 46, ("int8", True): 16}
    assert sum(problem.min_seqlen is not None for problem in problems) == 72
    assert set(problems) == set(load_workload(["fmha"]).problems)


def test_llama_cpp_log(samples, layers):
    workload = load_workload([path := samples / "llama-cpp-gemma3-q8_0.log"])
    assert layers(path) == {"h16/8 d256 q8_0", "h16/8 d256 q8_0 window 1023,0"}
    sizes = {(problem.batch, problem.q_len, problem.seqlen) for problem in workload.problems}
    assert sizes == {(1, 1, 1024), (1, 1, 4096), (1, 512, 512), (1, 512, 4096)}
    assert "graph splits = 98: in llama.cpp, attention fell to the CPU" in workload.notes[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama-3.1-8b", {"h32/8 d128"}),
        ("gemma-2-9b", {"h16/8 d256 softcap", "h16/8 d256 window 4095,0 softcap"}),
        ("gemma-3-27b", {"h32/16 d128", "h32/16 d128 window 1023,0"}),
        ("gpt-oss-20b", {"h64/8 d64 sinks", "h64/8 d64 window 127,0 sinks"}),
        ("deepseek-v3.1", {"h128/128 d192/128", "h128/1 d576/512 latent"}),
        ("gpt2", {"h12/12 d64"}),
    ],
)
def test_configs(samples, layers, name, expected):
    pytest.importorskip("transformers")
    path = samples / "models" / f"{name}.json"
    assert layers(path) == expected
    assert layers(path, "prefill") == expected - {"h128/1 d576/512 latent"}
    assert {problem.dtype for problem in load_workload([path]).problems} == {"bf16"}


@pytest.mark.parametrize(
    ("name", "attention", "total"),
    [("profile-fa3.txt", [(3, 239.678)], 245.085), ("profile-sdpa-splitkv.txt", [(1, 12.191), (1, 5.44)], 17.631)],
)
def test_profiler_tables(samples, name, attention, total):
    profile = read_profile(str(samples / name))
    assert [(kernel.calls, kernel.time_us) for kernel in profile.kernels if kernel.category == "attention"] == attention
    assert (profile.total_us, profile.has_shapes) == (pytest.approx(total), False)


def test_categories_of_a_serving_engines_kernels(samples):
    names = re.findall(r"n/step=\s*\S+\s+(.*)", (samples / "decode-step-summary.txt").read_text())
    expected = """
        MoE matmul communication matmul other attention matmul quantization other MoE MoE
        communication quantization other norm MoE MoE matmul copies MoE other other
    """
    assert [category_of(name) for name in names] == expected.split()
