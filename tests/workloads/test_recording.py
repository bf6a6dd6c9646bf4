import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import autotune
from autotune import recording
from autotune_kernels.attention.problem import AttentionProblem
from autotune_sweeps import load_workload


def decode(seqlen):
    return AttentionProblem.from_fields({"phase": "decode", "head_dim": 64, "seqlen": seqlen, "window": [99, 0]})


def test_calls_of_every_thread_become_weights(tmp_path):
    with autotune.record(path := tmp_path / "calls"), ThreadPoolExecutor(8) as threads:
        list(threads.map(recording.note, [decode(128)] + [decode(256)] * 999))
    assert not recording.active
    assert list(load_workload([path]).weights.items()) == [(decode(256), 999), (decode(128), 1)]


def test_runs_add_up_even_when_one_raises_and_recordings_nest(tmp_path):
    def failing_run():
        with autotune.record(tmp_path / "outer"), autotune.record(tmp_path / "inner"):
            recording.note(decode(128))
            raise KeyError

    with pytest.raises(KeyError):
        failing_run()
    with autotune.record(tmp_path / "outer"):
        recording.note(decode(128))
    assert load_workload([tmp_path / "outer"]).weights == {decode(128): 2}
    assert load_workload([tmp_path / "inner"]).weights == {decode(128): 1}


@pytest.mark.parametrize(("name", "message"), [("notes.txt", "holds something else"), ("no/folder", "No such file")])
def test_a_bad_path_fails_first_and_changes_nothing(tmp_path, name, message):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(autotune.InvalidInputError, match=message), autotune.record(tmp_path / name):
        pytest.fail("the program ran")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_every_length_of_a_generation_is_merged_by_doubling(tmp_path):
    with autotune.record(path := tmp_path / "calls"):
        for seqlen in range(129, 1025):
            recording.note(decode(seqlen))
    workload = load_workload([path])
    assert workload.weights == {decode(1024): 512, decode(512): 256, decode(256): 128}
    assert "merged into 3" in workload.notes[0]


def test_the_variable_records_real_calls_until_exit(tmp_path):
    program = """
import torch, autotune
q = torch.randn(1, 32, 2, 16, dtype=torch.float16)
for _ in range(3):
    autotune.flash_attn_func(q, q, q, causal=True)
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run(
        [sys.executable, "-c", program], env=environment | {"AUTOTUNE_RECORD": str(tmp_path / "calls")}, check=True
    )
    weights = load_workload([tmp_path / "calls"]).weights
    assert {problem.describe(): calls for problem, calls in weights.items()} == {"prefill fp16 b1 h2/2 d16 s32": 3}


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.parametrize("parent_calls", [0, 1])
def test_the_variable_counts_each_call_of_each_worker_process_once(tmp_path, method, parent_calls):
    (program := tmp_path / "program.py").write_text(f"""
import multiprocessing

def call():
    from autotune import recording
    recording.note(recording.AttentionProblem.from_fields({decode(128).to_json()}))

if __name__ == "__main__":
    for _ in range({parent_calls}):
        call()
    for _ in range(2):
        multiprocessing.get_context("{method}").Process(target=call).start()
""")
    subprocess.run([sys.executable, program], env=os.environ | {"AUTOTUNE_RECORD": str(tmp_path / "calls")}, check=True)
    assert load_workload([tmp_path / "calls"]).weights == {decode(128): 2 + parent_calls}


def test_what_a_dry_run_prints_is_a_workload(save):
    problems = load_workload(["benchmark"]).problems
    assert load_workload([save([problem.all_fields() for problem in problems])]).problems == problems


def test_a_damaged_line_is_named(save):
    good = '{"problem": {"head_dim": 64, "seqlen": 128}, "calls": 2}\n'
    with pytest.raises(autotune.InvalidInputError, match="line 2: calls must be a positive number"):
        load_workload([save(good + good.replace(": 2}", ": -2}"))])
