"""Real worker processes and real files."""

import asyncio
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest
import toy_workers
from toy_backend import run_sweep
from toy_op import BEST, DEADLY, Problem
from toy_workers import CARD, process_rig

from autotune.cli import main
from autotune.devices import Gpu
from autotune.tuning import rig as rig_module
from autotune.tuning.backend import BackendLostError
from autotune.tuning.health import Watch
from autotune.tuning.local import CompilePool

PROBLEM = Problem(6400)


@pytest.fixture(autouse=True)
def stuck_pids(tmp_path, monkeypatch):
    """Of each worker that hangs, and of its child."""
    path = tmp_path / "pids"
    path.touch()
    monkeypatch.setenv("TOY_PIDS", str(path))
    return lambda: [int(pid) for pid in path.read_text().split()]


@pytest.fixture
def started_workers(tmp_path, monkeypatch):
    """The name of each one's class, by its process id."""
    path = tmp_path / "started"
    path.touch()
    monkeypatch.setenv("TOY_STARTED", str(path))
    return lambda: {int(pid): name for pid, name in map(str.split, path.read_text().splitlines())}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_deadly_candidate_fails_alone(store, stuck_pids):
    with process_rig("toy_op:DEADLY", timeout_s=2) as (rig,):
        result = run_sweep(store, [PROBLEM], op=DEADLY, lanes=rig.lanes, exhaustive=True)[PROBLEM]
        assert len(stuck_pids()) == 4
        wait_until(lambda: all(map(has_ended, stuck_pids())))
    assert result.winner.config == BEST
    faults = {m.config.get("fault"): m for m in store.measurements() if m.status not in ("ok", "does_not_fit")}
    assert {name: fault.status for name, fault in faults.items()} == {
        "aborts": "crashed",
        "illegal_access": "error",
        "runs_for_ever": "timed_out",
        "compiles_for_ever": "timed_out",
        "does_not_compile": "error",
        "aborts_compiler": "crashed",
    }
    assert "(Aborted)\nan assertion has failed" in faults["aborts"].message
    assert faults["illegal_access"].message.startswith("RuntimeError: CUDA error: an illegal memory access")
    assert 'toy_workers.py", line' in faults["does_not_compile"].message


def test_the_real_bench_works_in_a_worker(store):
    with process_rig("toy_op:SOUND", bench="toy_bench:in_worker") as (rig,):
        winner = run_sweep(store, [PROBLEM], lanes=rig.lanes)[PROBLEM].winner
        assert rig.cards[0].peak_bytes == 2**30
    assert (winner.config, winner.latency_us) == (BEST, pytest.approx(64))


def test_a_broken_installation_stops_the_sweep_early_and_spoils_no_later_one(store):
    with (
        process_rig("toy_op:SOUND", bench="toy_workers:BenchWithoutCompiler") as (rig,),
        pytest.raises(BackendLostError, match=r"(?s)Failed to find C compiler.*Traceback"),
    ):
        run_sweep(store, [PROBLEM], lanes=rig.lanes)
    assert run_sweep(store, [PROBLEM])[PROBLEM].winner.gain == pytest.approx(1.6)


def test_a_worker_that_cannot_start_says_why(store):
    with (
        process_rig("toy_op:SOUND", bench="no_such_module:Bench") as (rig,),
        pytest.raises(BackendLostError, match="cannot start: ModuleNotFoundError"),
    ):
        run_sweep(store, [PROBLEM], lanes=rig.lanes)


def test_workers_are_renewed_without_a_failed_trial(store, monkeypatch, started_workers):
    monkeypatch.setattr("autotune.tuning.local.COMPILES_PER_WORKER", 8)
    monkeypatch.setattr("autotune.tuning.local.CALLS_PER_MEASURER", 10)
    with process_rig("toy_op:SOUND") as (rig,):
        results = run_sweep(store, [PROBLEM, Problem(6400, 1)], lanes=rig.lanes)
    started = Counter(started_workers().values())
    assert (started["Compiler"] > 2, started["Bench"] > 1) == (True, True)
    assert [(result.winner.config, result.faults) for result in results.values()] == [(BEST, ())] * 2
    wait_until(lambda: all(map(has_ended, started_workers())))


def test_compile_workers_are_still_renewed_after_their_template_is_killed(store, monkeypatch, started_workers):
    monkeypatch.setattr("autotune.tuning.local.COMPILES_PER_WORKER", 2)
    with process_rig("toy_op:SOUND") as (rig,):
        wait_until(lambda: len(started_workers()) == 3)
        (template,) = (child for child in psutil.Process().children() if "autotune.tuning.template" in child.cmdline())
        template.kill()
        wait_until(lambda: has_ended(template.pid))
        result = run_sweep(store, [PROBLEM], lanes=rig.lanes)[PROBLEM]
    assert (result.winner.config, result.faults) == (BEST, ())
    assert len(started_workers()) > 3


@pytest.mark.parametrize(
    ("factory", "cause"), [("no_such_module:Compiler", "ModuleNotFoundError"), ("toy_workers:Unloadable", "Aborted")]
)
def test_a_compile_worker_that_cannot_start_says_why(factory, cause):
    with (
        contextlib.closing(CompilePool("toy_op:SOUND", CARD.target, 1, factory=factory)) as pool,
        pytest.raises(BackendLostError, match=f"cannot start: .*{cause}"),
    ):
        asyncio.run(pool.compile(PROBLEM, BEST))


FORK_AFTER_PRELOAD = """
import os, torch
from autotune.tuning.compiling import PlanCompiler

def a_fork_may_use_cuda():
    if os.fork() == 0:
        os._exit(torch.cuda._is_in_bad_fork())
    return os.wait()[1] == 0

PlanCompiler.preload()
print(a_fork_may_use_cuda())
torch.cuda.is_available()
print(a_fork_may_use_cuda())
"""


def test_the_template_leaves_cuda_to_its_forks(run_compiling):
    """Under TRITON_OVERRIDE_ARCH each compile worker asks for the real card's capability."""
    assert run_compiling("-c", FORK_AFTER_PRELOAD).split() == ["True", "False"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_keeps_what_finished_leaves_no_process_and_resumes(store, stuck_pids, stop):
    command = [sys.executable, toy_workers.__file__, "sweep", "--op", "toy_op:SOUND", "--trials", "12", "--json"]
    stuck = os.environ | {"TOY_STUCK_FAMILIES": "34"}
    with subprocess.Popen(command, env=stuck, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        wait_until(stuck_pids)
        descendants = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        process.send_signal(stop)
        try:
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    wait_until(lambda: all(map(has_ended, descendants)))
    if stop == signal.SIGINT:
        assert process.returncode == 130
        assert "the same command goes on" in errors
        assert "Traceback" not in errors
    finished = {winner.problem["family"] for winner in store.winners()}
    assert finished
    assert finished <= {0, 1, 2}
    assert len(store.measurements(op="toy", problem={"size": 6400, "family": 3})) == 12

    rows = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert [row["state"] for row in rows] == ["kept" if family in finished else "tuned" for family in range(5)]
    assert len(store.measurements()) == 5 * 12


@pytest.mark.parametrize(("limit", "width"), [("max", 15), (str(8 * 2**30), 6), ("1000", 1)])
def test_a_containers_memory_limit_bounds_the_compile_workers(tmp_path, monkeypatch, limit, width):
    (path := tmp_path / "memory.max").write_text(f"{limit}\n")
    monkeypatch.setattr("autotune.tuning.local._CONTAINER_MEMORY_LIMITS", (tmp_path / "absent", path))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**40))
    assert rig_module.compile_width(1, cores=16) == width


def fake_nvml(busy_percent=0, reasons=0x4, processes=(0, 1)):
    counts = iter(processes)
    return SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=lambda uuid: uuid,
        nvmlDeviceGetMemoryInfo=lambda handle: SimpleNamespace(used=2**30),
        nvmlDeviceGetUtilizationRates=lambda handle: SimpleNamespace(gpu=busy_percent),
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda handle: reasons,
        nvmlDeviceGetComputeRunningProcesses=lambda handle: [None] * next(counts),
    )


@pytest.mark.parametrize(
    ("card", "trouble"),
    [
        ({}, ""),
        ({"busy_percent": 90}, "other work kept the GPU 90% busy"),
        ({"reasons": 0x44}, "the GPU was throttled by heat"),
        ({"processes": (1, 3)}, "another process opened the GPU"),
    ],
)
def test_a_busy_or_throttled_card_is_reported_and_stored(store, monkeypatch, capsys, card, trouble):
    watch = Watch("GPU-1", fake_nvml(**card))
    monkeypatch.setattr("autotune.cli.sweep.open_rigs", lambda op, *_: process_rig(op, watch=watch))
    assert main(["sweep", "--op", "toy_op:SOUND", "--set", "family=0", "--trials", "3"]) == 0
    assert [winner.message for winner in store.winners()] == [trouble]
    assert (f"{trouble}, so timings may be off" in capsys.readouterr().err) == bool(trouble)


def test_the_table_and_the_summary(monkeypatch, capsys):
    monkeypatch.setattr("autotune.cli.sweep.open_rigs", lambda op, *_: process_rig(op, cards=2))
    assert main(["sweep", "--op", "toy_op:ABORTING", "--set", "family=0,1", "--exhaustive"]) == 0
    out, errors = capsys.readouterr()
    rows = [line.split() for line in out.splitlines() if line.split()[:1] == ["size"]]
    assert rows == [f"size 6400 family {n} splits=4 tile=64 warps=2 64.0 1 GB/s 1.60x 1.60x 81".split() for n in (0, 1)]
    assert "2 tuned" in out
    assert "3.0 GiB of GPU memory" in out
    assert "2 configs failed (crashed)" in errors
    assert "toy_op.py" in errors


def test_cards_of_one_model_share_their_binaries_and_other_models_are_tuned_apart(monkeypatch, store, capsys):
    cards = [Gpu.card(name, CARD.target, index) for index, name in enumerate(("Toy A", "Toy B", "Toy A"))]
    monkeypatch.setattr("autotune.devices.local_gpus", lambda: cards)
    monkeypatch.setattr(
        rig_module, "CardMeasurer", functools.partial(rig_module.CardMeasurer, factory="toy_workers:Bench")
    )
    monkeypatch.setattr(
        rig_module, "CompilePool", functools.partial(rig_module.CompilePool, factory="toy_workers:Compiler")
    )
    monkeypatch.setattr(rig_module, "compile_width", lambda *_: 2)
    with rig_module.local_rigs("toy_op:SOUND", cards) as rigs:
        assert [(len(each.lanes), each.compile_width) for each in rigs] == [(2, 1), (1, 1)]
    assert main(["sweep", "--gpu", "all", "--op", "toy_op:SOUND", "--trials", "4"]) == 0
    assert sorted(winner.device.name for winner in store.winners()) == ["Toy A"] * 5 + ["Toy B"] * 5
