import importlib.util
import json
import statistics
from pathlib import Path

import pytest
from toy_backend import run_sweep
from toy_op import BEST, DEFAULT, SOUND, Problem

from autotune.tuning.budget import Budget
from autotune.tuning.replay import Recording, replay
from autotune.tuning.search import RandomSearch, Search

ROOT = Path(__file__).parents[2]
RECORDINGS = sorted((ROOT / "tests" / "data").glob("replay-*.jsonl"))


def benchmark(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "benchmarks" / "tuning" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_a_recording_keeps_whole_spaces_and_outlives_a_change_of_the_op(store, tmp_path, monkeypatch, capsys):
    whole, partial = Problem(6400), Problem(3200)
    run_sweep(store, [whole], exhaustive=True)
    run_sweep(store, [partial], trials=5)
    benchmark("tuner_record").record(store, "toy_op:SOUND").save(tmp_path / "toy.jsonl")
    monkeypatch.setattr(SOUND, "tiles", ())

    recording = Recording.load(tmp_path / "toy.jsonl")
    assert {problem: len(space) for problem, space in recording.spaces.items()} == {whole: 80}
    assert recording.default_configs(whole, recording.gpu.target) == [DEFAULT]
    assert (recording.slowdown(whole, BEST), recording.slowdown(whole, DEFAULT)) == (1, pytest.approx(1.6))
    assert replay(recording, whole, Budget(exhaustive=True)) == 1
    benchmark("tuner_replay").print_slowdowns(recording, seeds=1)
    assert "60.0%" in capsys.readouterr().out


def test_the_recordings_hold_large_spaces_of_both_phases():
    spaces = [pair for path in RECORDINGS for pair in Recording.load(path).spaces.items()]
    large = [problem for problem, space in spaces if len(space) >= 150]
    assert len(large) >= 6
    assert {problem.phase for problem in large} == {"prefill", "decode"}


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_the_compile_only_choice_is_no_slower_than_the_default(path):
    recording = Recording.load(path)
    ratios = [
        replay(recording, problem, Budget(), is_timed=False)
        / recording.slowdown(problem, *recording.default_configs(problem, recording.gpu.target))
        for problem in recording.spaces
    ]
    assert statistics.geometric_mean(ratios) <= 1


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_a_quarter_of_the_configs_comes_within_2_percent_and_beats_random_search(path):
    recording = Recording.load(path)

    def mean_slowdown(strategy):
        return statistics.fmean(
            replay(recording, problem, Budget(trials=len(space) // 4), seed=seed, strategy=strategy)
            for problem, space in recording.spaces.items()
            for seed in range(2)
        )

    assert mean_slowdown(Search) <= min(1.02, mean_slowdown(RandomSearch))


def test_the_comparison_with_triton_pairs_the_winners_by_shape(tmp_path, capsys):
    from autotune.tuning.backend import Outcome
    from autotune.tuning.timing import Timing

    class Bench:
        def prepare(self, problem):
            return ""

        def race(self, problem, configs):
            return [Outcome(timing=Timing(config["us"])) for config in configs]

    for step, seconds, winners in (("triton", 100, {1: 10, 2: 40}), ("ours", 20, {2: 10, 1: 10})):
        rows = [{"problem": {"M": m, "N": 8, "K": 8}, "config": {"us": us}} for m, us in winners.items()]
        (tmp_path / f"{step}.json").write_text(json.dumps({"seconds": seconds, "winners": rows}))
    benchmark("tuner_vs_triton").compare(tmp_path, Bench())
    assert "5.0 times as long. Our winners take 0.500" in capsys.readouterr().out
