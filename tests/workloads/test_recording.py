import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import autotune
from autotune import recording
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_sweeps import load_workload


def note(problem):
    recording.note(ATTENTION, problem)


def decode(seqlen):
    return AttentionProblem.from_fields({"phase": "decode", "head_dim": 64, "seqlen": seqlen, "window": [99, 0]})


def test_calls_of_every_thread_become_weights(tmp_path):
    with autotune.record(path := tmp_path / "calls"), ThreadPoolExecutor(8) as threads:
        list(threads.map(note, [decode(128)] + [decode(256)] * 999))
    assert not recording.active
    assert list(load_workload([path]).weights.items()) == [(decode(256), 999), (decode(128), 1)]


def test_runs_add_up_even_when_one_raises_and_recordings_nest(tmp_path):
    def failing_run():
        with autotune.record(tmp_path / "outer"), autotune.record(tmp_path / "inner"):
            note(decode(128))
            raise KeyError

    with pytest.raises(KeyError):
        failing_run()
    with autotune.record(tmp_path / "outer"):
        note(decode(128))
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
            note(decode(seqlen))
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
    from autotune.ops import load_op
    recording.note(op := load_op('attention'), op.problem_from_json({decode(128).to_json()}))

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


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def counts(path):
    return [json.loads(line)["calls"] for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def calling(program):
    """A program in which `call(seqlen)` stands for a call of attention."""
    prelude = f"""
import os, resource, time
from autotune import record, recording
from autotune.ops import load_op
def call(seqlen):
    recording.note(op := load_op('attention'), op.problem_from_json({decode(128).to_json()} | {{"seqlen": seqlen}}))
"""
    return [sys.executable, "-c", prelude + program]


@pytest.mark.parametrize("killer", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("is_forked", [False, True])
def test_a_killed_process_has_saved_its_calls(tmp_path, killer, is_forked):
    path = tmp_path / "calls"
    program = f"""
call(128)
if {is_forked} and os.fork():
    os.wait()
else:
    call(256), call(256)
    time.sleep(3.5)
    os.kill(os.getpid(), {int(killer)})
"""
    result = subprocess.run(calling(program), env=os.environ | {"AUTOTUNE_RECORD": str(path)}, check=False)
    assert result.returncode == (0 if is_forked else -killer)
    assert load_workload([path]).weights == {decode(256): 2, decode(128): 1}


def test_processes_that_save_often_keep_one_line_for_each_problem(tmp_path):
    program = f"""
recording._SAVE_EVERY_S = 0.001
with record({str(path := tmp_path / "calls")!r}):
    for step in range(1000):
        call(128 + step % 10)
        time.sleep(0.0005)
"""
    assert [process.wait() for process in [subprocess.Popen(calling(program)) for _ in range(3)]] == [0] * 3
    assert counts(path) == [100] * 30


def test_a_file_that_is_moved_away_is_begun_again(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_SAVE_EVERY_S", 0.01)
    with autotune.record(path := tmp_path / "calls"):
        note(decode(128))
        wait_until(lambda: counts(path) == [1])
        path.rename(tmp_path / "earlier")
        path.write_text(other := '{"problem": {"head_dim": 64, "seqlen": 128}, "calls": 7}\n')
        note(decode(128))
    assert path.read_text().startswith(other)
    assert (counts(tmp_path / "earlier"), counts(path)) == ([1], [7, 1])


FILLING_THE_DISK = """
recording._SAVE_EVERY_S = 0.05
resource.setrlimit(resource.RLIMIT_FSIZE, (300, resource.RLIM_INFINITY))
with record(os.environ["CALLS"]):
    for seqlen in (128, 128, 128, 256, 256, 512):
        call(seqlen)
"""


def on_a_full_disk(path, then=""):
    environment = os.environ | {"CALLS": str(path), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(calling(FILLING_THE_DISK + then), env=environment, capture_output=True, text=True)


def test_a_full_disk_is_an_error_and_whole_lines_stay_usable(tmp_path):
    result = on_a_full_disk(path := tmp_path / "calls")
    assert result.stderr.endswith(f"InvalidInputError: cannot record to {path}: File too large\n")
    with autotune.record(path):
        note(decode(1024))
    workload = load_workload([path])
    assert workload.weights == {decode(128): 3, decode(256): 2, decode(1024): 1}
    assert workload.notes[0].endswith("cut short, as by a full disk: line 3")


def test_nothing_is_lost_if_the_disk_has_room_again_by_the_end(tmp_path):
    freeing = "    time.sleep(1)\n    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)"
    result = on_a_full_disk(path := tmp_path / "calls", freeing)
    assert (result.returncode, result.stderr.count("RuntimeWarning: cannot record")) == (0, 1)
    assert load_workload([path]).weights == {decode(128): 3, decode(256): 2, decode(512): 1}


@pytest.mark.parametrize("after", ["", "\n", "{line}\n", "\n{line}\n"])
def test_a_line_cut_anywhere_is_left_out(save, after):
    line = json.dumps({"problem": decode(128).to_json(), "calls": 25})
    for length in range(1, len(line)):
        workload = load_workload([save(f"{line}\n{line[:length]}{after.format(line=line)}")])
        assert workload.weights == {decode(128): 50 if "line" in after else 25}
        assert workload.notes[0].endswith("line 2")


def test_a_mistyped_line_is_not_taken_for_a_cut_one(save):
    good = '{"problem": {"head_dim": 64, "seqlen": 128}, "calls": 2}\n'
    with pytest.raises(autotune.InvalidInputError, match="line 2: not valid JSON"):
        load_workload([save(good + good.replace("64,", "64"))])


def test_a_recording_of_the_first_release_opens_whole():
    workload = load_workload([Path(__file__).parents[1] / "data" / "calls-0.1.0.jsonl"])
    paged = decode(4096).replace(k_quant="q8_0", v_quant="q4_0", page_size=16)
    assert (workload.weights, workload.notes) == ({decode(128): 6, paged: 2}, ())
