import itertools
import json

import pytest

from autotune import InvalidInputError
from autotune_sweeps import load_workload, parse_axes


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ({"seqlen": "512, 4k,4096,1M"}, [{"seqlen": 512}, {"seqlen": 4096}, {"seqlen": 2**20}]),
        ({"seqlen": "64,256,512"}, [{"seqlen": 64}, {"seqlen": 256}, {"seqlen": 512}]),
        ({"batch": "8,192"}, [{"batch": 8}, {"batch": 192}]),
        ({"heads": "16/8,32"}, [{"heads": 16, "kv_heads": 8}, {"heads": 32}]),
        ({"kv-quant": "Q8_0/q4_0"}, [{"k_quant": "q8_0", "v_quant": "q4_0"}]),
        ({"kv_quant": "f16"}, [{"k_quant": "none", "v_quant": "none"}]),
        ({"dtype": "torch.bfloat16"}, [{"dtype": "bf16"}]),
        ({"causal": "true,false"}, [{"causal": True}, {"causal": False}]),
        ({"window": "none,1023/0,[5,-1]"}, [{"window": None}, {"window": (1023, 0)}, {"window": (5, -1)}]),
        ({"window": "1023,0"}, [{"window": (1023, 0)}]),
        ({"window": [1023, 0]}, [{"window": (1023, 0)}]),
        ({"window": [[], [7, 0]]}, [{"window": None}, {"window": (7, 0)}]),
    ],
)
def test_axis_spellings(given, values):
    assert [list(axis) for axis in parse_axes(given).values()] == [values]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"seqlen": "0"}, "seqlen must be a whole number"),
        ({"seqlen": "4.096"}, "not '4.096'"),
        ({"seqlen": "32,768"}, "write 32768 for one length"),
        ({"q_len": "512,4,096"}, "write 4096 for one length"),
        ({"seqlen": "100,000"}, "write 100000 for one length"),
        ({"seqlen": True}, "not True"),
        ({"seqlen": ""}, "no values"),
        ({"head_dim": 64, "Head-Dim": 128}, "head_dim is given twice"),
        ({"head_dims": 64}, "did you mean head_dim"),
        ({"kv_quant": "q3_k"}, "unknown KV format 'q3_k'"),
        ({"window": "1024"}, "1023/0"),
        ({"causal": "maybe"}, "true or false"),
    ],
)
def test_bad_axes_name_the_cause(given, message):
    with pytest.raises(InvalidInputError, match=message):
        parse_axes(given)


@pytest.mark.parametrize(("name", "count"), [("default", 12), ("gemma3-12b", 36), ("llama3-8b", 18), ("fmha", 148)])
def test_preset_sizes(described, name, count):
    assert len(described(name)) == count


def test_gemma_preset(described):
    sizes = [("decode", "s1024"), ("decode", "s4096"), ("decode", "s32768")]
    sizes += [("prefill", "s512"), ("prefill", "s4096"), ("prefill", "s32768 q512")]
    combinations = itertools.product(sizes, ["", " q8_0", " q4_0"], ["", " window 1023,0"])
    expected = {f"{phase} bf16 b1 h16/8 d256 {size}{kv}{window}" for (phase, size), kv, window in combinations}
    assert set(described("gemma3-12b")) == expected


def test_benchmark_preset_has_every_format_on_a_long_cache():
    problems = load_workload(["benchmark"]).problems
    assert len({problem.k_quant for problem in problems if problem.phase == "decode" and problem.batch == 32}) == 9


def test_head_dim_and_seqlen_make_a_workload_and_other_axes_override_the_default(described):
    assert described(head_dim=64, seqlen="1k,2k") == [
        "prefill bf16 b1 h32/8 d64 s1024",
        "prefill bf16 b1 h32/8 d64 s2048",
    ]
    assert described(kv_quant="q8_0") == [each for each in described("default") if "q8_0" in each]


def test_phase_picks_a_workloads_own_sizes(described):
    whole = described("gemma3-12b")
    assert described("gemma3-12b", phase="decode") == [each for each in whole if each.startswith("decode")]
    assert set(described("gemma3-12b", phase="decode,prefill")) == set(whole)


def test_phase_converts_a_workload_that_lacks_it(described, save):
    path = save("[[grid]]\nhead_dim = 64\nseqlen = 4096\nq_len = 512")
    assert described(path, phase="decode") == ["decode bf16 b1 h32/8 d64 s4096"]


def test_a_workloads_lengths_follow_an_override(described):
    short = described("gemma3-12b", seqlen=256, kv_quant="none", window="none")
    assert short == ["decode bf16 b1 h16/8 d256 s256", "prefill bf16 b1 h16/8 d256 s256"]
    assert described("default", q_len=4, kv_quant="none", head_dim=64, heads="8/8") == [
        "decode bf16 b1 h8/8 d64 s4096 q4"
    ]


@pytest.mark.parametrize(("causal", "notes"), [(None, 1), ("true", 1), ("false", 0)])
def test_a_pair_that_looks_like_two_windows_gets_a_note(causal, notes):
    workload = load_workload(["gemma3-12b"], parse_axes({"window": "255,1023", "causal": causal}))
    assert ["255/0,1023/0" in note for note in workload.notes] == [True] * notes


def test_one_format_overrides_half_of_a_pair(described):
    formats = {each.split()[-1] for each in described("default", v_quant="q4_0")}
    assert formats == {"none/q4_0", "q8_0/q4_0", "q4_0"}


@pytest.mark.parametrize(("tp", "heads"), [(2, "h16/4"), (16, "h2/1")])
def test_tp_divides_heads_and_copies_kv_heads(described, tp, heads):
    assert {each.split()[3] for each in described("llama3-8b", tp=tp)} == {heads}


def test_tp_that_does_not_divide(described):
    with pytest.raises(InvalidInputError, match="--tp 3 does not divide 32/8"):
        described("llama3-8b", tp=3)


def test_context_bounds_every_length():
    problems = load_workload(["gemma3-12b"], context=2048).problems
    assert {(problem.q_len, problem.seqlen) for problem in problems} == {
        (1, 1024), (1, 2048), (512, 512), (2048, 2048), (512, 2048)
    }  # fmt: skip


def test_fields_above_the_grids_hold_unless_a_grid_sets_them(described, save):
    path = save('heads = "16/8"\nhead_dim = 64\n[[grid]]\nseqlen = 128\n[[grid]]\nseqlen = 128\nkv_heads = 2')
    assert described(path) == ["prefill bf16 b1 h16/8 d64 s128", "prefill bf16 b1 h16/2 d64 s128"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[grid]]\nhead_dim = 64\nseqlen = 4k", "not valid TOML.*line 3"),
        ("[[grid]]\nhead_dim = 64\nseqlen = 64\n[[grid]]\nhead_dim = 64", "grid 2: a problem needs seqlen"),
        ('[[grid]]\nhead_dim = 80\nseqlen = 64\nkv_quant = "q8_0"', "grid 1: KV format q8_0 cannot hold head_dim 80"),
        ("[[grids]]\nhead_dim = 64", r"headed \[\[grid\]\]"),
    ],
)
def test_bad_sweep_files(described, save, text, message):
    with pytest.raises(InvalidInputError, match=message):
        described(save(text))


def test_a_huge_grid_is_refused_before_it_is_expanded_and_overrides_shrink_it(described, save):
    thousand = json.dumps(list(range(1, 1001)))
    path = save(
        "[[grid]]\nhead_dim = 64\n" + "".join(f"{name} = {thousand}\n" for name in ("seqlen", "batch", "q_len"))
    )
    with pytest.raises(InvalidInputError, match="1,000,000,000 problems are past the limit of 100,000"):
        described(path)
    assert len(described(path, seqlen=64, batch="1,2", q_len=1)) == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [("gemma3-12", "did you mean gemma3-12b"), ("runs/missing.toml", "no such file"), ("", "no such file")],
)
def test_unknown_workloads(described, source, message):
    with pytest.raises(InvalidInputError, match=message):
        described(source)
