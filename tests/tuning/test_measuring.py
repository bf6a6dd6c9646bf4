"""The measuring worker's own code, in this process."""

import pytest
from toy_backend import Simulated, lane_of, run_sweep
from toy_bench import CpuBench
from toy_op import BEST, CHEATING, DEFAULT, SOUND, TOO_LARGE, Problem
from toy_workers import CARD

from autotune.tuning.backend import ProblemSkippedError
from autotune.tuning.measuring import KEPT_PROBLEMS

PROBLEM = Problem(6400)


@pytest.fixture(autouse=True)
def launch_on_the_cpu(monkeypatch):
    monkeypatch.setattr("autotune_kernels.runtime.triton_internals.is_interpreting", lambda: True)


class InProcess(Simulated):
    def __init__(self, op_reference):
        super().__init__()
        self.bench = CpuBench(op_reference, CARD.target)

    def _prepared(self, problem):
        if obstacle := self.bench.prepare(problem):
            raise ProblemSkippedError(obstacle)
        return self.bench

    async def screen(self, problem, candidate, best_us):
        return self._prepared(problem).screen(problem, candidate.config, best_us)

    async def vet(self, problem, candidate):
        return self._prepared(problem).vet(problem, candidate.config)

    async def race(self, problem, candidates):
        return self._prepared(problem).race(problem, [candidate.config for candidate in candidates])


def test_a_fast_and_wrong_candidate_never_wins(store):
    result = run_sweep(store, [PROBLEM], InProcess("toy_op:CHEATING"), op=CHEATING, exhaustive=True)[PROBLEM]
    assert result.winner.config == BEST
    wrong = {m.config.get("fault"): m.message for m in store.measurements() if m.status == "wrong"}
    assert wrong.keys() == set(CHEATING.faults)
    assert wrong["needs_whole_tiles"].startswith("on size 6403")
    assert "in launch" in wrong["flaky"]
    assert result.fault_counts == {"wrong": 4}


def test_a_problem_too_large_is_skipped_with_its_size_and_no_config_is_blamed(store):
    large = Problem(TOO_LARGE)
    results = run_sweep(store, [large, PROBLEM], lanes=[lane_of(InProcess("toy_op:SOUND"))], trials=4)
    assert (results[large].state, results[PROBLEM].state) == ("skipped", "tuned")
    assert "128.0 GiB" in results[large].reason
    assert "10.0 GiB free" in results[large].reason
    assert {m.status for m in store.measurements(problem=large._asdict())} <= {"does_not_fit"}


def test_timing_rotates_over_three_times_the_l2_cache(monkeypatch):
    bench, problem, seen = CpuBench("toy_op:SOUND", CARD.target), Problem(4096), set()
    launch = SOUND.kernel.launch
    monkeypatch.setattr(SOUND.kernel, "launch", lambda x, **rest: (seen.add(x.data_ptr()), launch(x, **rest)))
    bench.prepare(problem)
    assert bench.screen(problem, DEFAULT, best_us=1e9).timing.latency_us == pytest.approx(40.96 * 1.6)
    assert len(seen) * SOUND.bytes_moved(problem) == 3 * 2**16


def test_only_the_latest_inputs_are_kept():
    bench = CpuBench("toy_op:SOUND", CARD.target)
    for size in range(1, 100):
        bench.prepare(Problem(size))
    assert len(bench._kept) == KEPT_PROBLEMS
