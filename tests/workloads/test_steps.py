"""An engine's steps, from flags, files and recordings."""

import itertools
import json
from collections import Counter

import pytest

from autotune import InvalidInputError
from autotune.recording_file import RecordingFile
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_sweeps import load_workload, parse_axes

MIX = "60*1:~1500+1988:6144"
GRID = f'head_dim = 128\n[[grid]]\nmix = "{MIX}"'


def sizes(*sources, context=None, engine=None, **axes):
    problems = load_workload(sources, parse_axes(axes), context=context, engine=engine).problems
    return [(each.phase, each.batch, each.q_len, each.seqlen, each.mix) for each in problems]


@pytest.mark.parametrize("text", [MIX, " 60 * 1 : ~1500 + 1988:6144", "60*1:~1500+1988:6K", "60*1:~1500 1988:6k"])
def test_a_mix_gives_the_sequences_and_their_buckets(text):
    (problem,) = load_workload((), parse_axes({"head_dim": 128, "mix": text})).problems
    assert (problem.phase, problem.batch, problem.q_len, problem.page_size, problem.mix) == ("step", 64, 4096, 16, MIX)
    assert Counter(queries for queries, _ in problem.sequences) == {1: 60, 1988: 1}
    decodes = sorted(keys for _, keys in problem.sequences[:60])
    assert decodes[29] < 1500 < decodes[30]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"mix": "60*1"}, r"'60\*1' is none"),
        ({"mix": "1:100+"}, "'' is none"),
        ({"mix": "0*1:100"}, r"'0\*1:100' is none"),
        ({"mix": "1:1.5k"}, "is none"),
        ({"mix": "0:100"}, "has no queries"),
        ({"mix": "70000*1:9"}, "at most 65,536 sequences"),
        ({"mix": MIX, "batch": 4}, "batch is 4, but in the mix"),
        ({"mix": MIX, "phase": "decode"}, "only a step has a mix"),
    ],
)
def test_a_wrong_mix_is_named(axes, message):
    with pytest.raises(InvalidInputError, match=message):
        sizes(head_dim=128, **axes)


def test_sizes_of_one_bucket_are_one_problem():
    found = sizes(phase="step", head_dim=128, batch="17,64,65", q_len="3,300,1k", seqlen="3k,8k")
    assert found == [("step", batch, q_len, 8192, None) for batch in (64, 256) for q_len in (3, 1024)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"mix": "none"}, ("step", 64, 4096, 32768, None)),
        ({"mix": "2*1:9"}, ("step", 4, 1, 2048, "2*1:9")),
        ({"batch": 4}, ("step", 4, 4096, 32768, None)),
        ({"q_len": 4}, ("step", 64, 4, 32768, None)),
        ({"seqlen": "8k"}, ("step", 64, 4096, 8192, None)),
        ({"seqlen": "128k"}, ("step", 64, 4096, 131072, MIX)),
        ({"context": 1024}, ("step", 64, 1024, 2048, None)),
        ({"context": 16384}, ("step", 64, 4096, 32768, MIX)),
        ({"phase": "decode", "seqlen": 512}, ("decode", 61, 1, 512, None)),
    ],
)
def test_a_mix_gives_way_to_a_flag_that_contradicts_it(save, options, expected):
    assert sizes(save(GRID), **options) == [expected]


def test_no_mix_leaves_other_problems_as_they_are():
    assert sizes("llama3-8b", mix="none") == sizes("llama3-8b")


def test_a_csv_holds_steps_beside_other_problems(save):
    rows = f"phase,batch,head_dim,seqlen,mix,calls\nstep,50,128,4k,,9\n,,128,,{MIX},2\ndecode,50,128,4k,,1"
    assert sizes(path := save(rows)) == [
        ("step", 64, 1, 8192, None),
        ("step", 64, 4096, 32768, MIX),
        ("decode", 50, 1, 4096, None),
    ]
    assert list(load_workload([path]).weights.values()) == [9, 2, 1]


def test_a_csv_may_have_whole_numbers_with_exponents(save):
    assert sizes(save("phase,batch,head_dim,seqlen\nstep,5.0E+01,1.28e2,4.096E+03")) == [("step", 64, 1, 8192, None)]
    with pytest.raises(InvalidInputError, match="seqlen must be a whole number"):
        sizes(save("head_dim,seqlen\n128,4.0965E+03"))


def test_an_engine_makes_steps_of_each_kind_of_layer():
    problems = load_workload(["gemma3-12b"], parse_axes({"kv_quant": "q8_0"}), engine="vllm").problems
    assert {(each.phase, each.seqlen, each.k_quant) for each in problems} == {("step", 32768, "q8_0")}
    assert Counter(each.window for each in problems) == {None: 7, (1023, 0): 7}
    assert sizes("fmha", engine="vllm") == sizes("fmha")
    with pytest.raises(InvalidInputError, match="unknown engine 'other': use vllm"):
        sizes(engine="other")


def test_an_engine_keeps_the_sizes_that_flags_give():
    assert {batch for _, batch, *_ in sizes("llama3-8b", engine="vllm", batch="16,256")} == {16, 256}
    assert {q_len for _, _, q_len, *_ in sizes("llama3-8b", engine="vllm", q_len=2)} == {2}


def test_an_engine_keeps_recorded_steps_and_their_calls(save):
    path = save({"problem": {"phase": "step", "head_dim": 64, "batch": 256, "seqlen": 2048}, "calls": 7})
    assert load_workload([path], engine="vllm") == load_workload([path])


def test_a_million_recorded_steps_are_a_few_dozen_weighted_problems(tmp_path):
    calls = Counter()
    for batch, q_len, seqlen in itertools.product(
        (1, 3, 9, 50, 200), (1, 2, 3, 4, 7, 12, 40, 200, 900, 2000), range(4)
    ):
        fields = {"phase": "step", "head_dim": 128, "batch": batch, "q_len": q_len, "seqlen": 2000 * 4**seqlen}
        calls[AttentionProblem.from_fields(fields)] = 41_000 if q_len == 1 else 1000
    RecordingFile(tmp_path / "calls.jsonl").add(Counter({(ATTENTION, each, ""): calls[each] for each in calls}))
    weights = load_workload([tmp_path / "calls.jsonl"]).weights
    assert len(weights) <= 36
    assert sum(weights.values()) == 1_000_000
    assert sum(count for problem, count in weights.items() if problem.q_len == 1) == 820_000
    assert weights.keys() <= calls.keys()
    assert max(min(problem.distance(kept) for kept in weights) for problem in calls) <= 5


def test_paged_varlen_calls_that_the_first_release_recorded_are_steps(save):
    paged = {"head_dim": 64, "varlen": True, "page_size": 16}
    problems = (
        {"phase": "decode", "batch": 37, "seqlen": 3001},
        {"phase": "decode", "batch": 38, "seqlen": 3002},
        {"phase": "prefill", "batch": 3, "seqlen": 700},
    )
    path = save("".join(json.dumps({"problem": each | paged, "calls": 2}) + "\n" for each in problems))
    assert sizes(path) == [("step", 64, 1, 8192, None), ("step", 4, 1024, 2048, None)]
    assert list(load_workload([path]).weights.values()) == [4, 2]
    assert {phase for phase, *_ in sizes(path, phase="decode")} == {"decode"}
