import asyncio
import dataclasses
import gc
import random
import time

import pytest
from toy_backend import Simulated, SimulatedClock, lane_of, run_sweep
from toy_op import BEST, DEFAULT, SOUND, Problem, ToyOp, latency_us
from toy_workers import CARD

from autotune.devices import Gpu
from autotune.lookup import choices_in
from autotune.tuning.backend import BackendLostError, Outcome, Status
from autotune.tuning.budget import MEASURED, Budget, parse_duration
from autotune.tuning.lane import Binaries, Lane
from autotune.tuning.local import Estimator
from autotune.tuning.sweep import Sweep
from autotune_db import Measurement
from autotune_kernels.errors import InvalidInputError

PROBLEM = Problem(6400)
SIZES = [Problem(size) for size in (3200, 6400, 12800)]


def test_the_best_config_wins_and_is_served_with_its_evidence(store):
    winner = run_sweep(store, [PROBLEM])[PROBLEM].winner
    assert winner.config == BEST
    assert winner.latency_us == pytest.approx(64)
    assert winner.gain == pytest.approx(1.6)
    assert (winner.shared_memory, winner.registers, winner.error) == (38_400, 64, 0)
    choice = next(choices_in(store, SOUND, PROBLEM, CARD))
    assert (choice.config, choice.source, choice.stale) == (BEST, "measured", False)


def test_each_binary_is_compiled_once_for_all_sizes_and_within_the_quota(store):
    backend = Simulated()
    results = run_sweep(store, SIZES, backend)
    assert [result.winner.config for result in results.values()] == [BEST] * 3
    assert len(backend.compiled) == len(set(backend.compiled))
    assert len(backend.compiled) <= MEASURED.shared_binaries + 2 * MEASURED.own_binaries


@pytest.mark.parametrize("trials", [2, 7, 30])
def test_trials_counts_distinct_configs(store, trials):
    assert run_sweep(store, [PROBLEM], trials=trials)[PROBLEM].trials == trials
    assert len(store.measurements()) == trials


def test_what_does_not_fit_or_spills_is_recorded_and_never_run(store):
    backend = Simulated()
    run_sweep(store, [PROBLEM], backend, trials=1000)
    dropped = {(m.status, m.config["tile"], m.config["warps"]) for m in store.measurements() if not m.ok}
    assert dropped == {("spills", 128, 1)} | {("does_not_fit", 256, warps) for warps in (1, 2, 4, 8)}
    assert not {(tile, warps) for _, tile, warps in dropped} & {key[1:3] for key in backend.screened}


def test_exhaustive_tries_all(store):
    run_sweep(store, [PROBLEM], trials=1000)
    run_sweep(store, [PROBLEM], exhaustive=True)
    assert len(store.measurements()) == 80
    assert sum(measurement.ok for measurement in store.measurements()) == 64


@pytest.mark.parametrize("budget", [{}, {"trials": 9}, {"trials": 1000}, {"exhaustive": True}])
def test_a_finished_sweep_is_not_done_again(store, budget):
    run_sweep(store, SIZES, **budget)
    backend = Simulated()
    assert {result.state for result in run_sweep(store, SIZES, backend, **budget).values()} == {"kept"}
    assert not backend.compiled
    assert not backend.screened


def test_retune_measures_again(store):
    run_sweep(store, [PROBLEM])
    twice_as_fast = Simulated(lambda problem, config: latency_us(problem, config) / 2)
    assert run_sweep(store, [PROBLEM], twice_as_fast, retune=True)[PROBLEM].winner.latency_us == pytest.approx(32)


def test_earlier_measurements_count_after_the_space_grows(store):
    run_sweep(store, [PROBLEM], op=ToyOp(tiles=(16, 32, 128, 256)), exhaustive=True)
    backend = Simulated()
    assert run_sweep(store, [PROBLEM], backend, exhaustive=True)[PROBLEM].winner.config == BEST
    pacer = (PROBLEM, *DEFAULT.values())
    assert {key[1] for key in backend.screened if key != pacer} == {64}


def test_a_neighbours_winner_seeds_the_search(store):
    run_sweep(store, [PROBLEM])
    assert run_sweep(store, [Problem(9600)], trials=3)[Problem(9600)].winner.config == BEST


@pytest.mark.parametrize("change", ["kernel", "triton"])
def test_a_stale_winner_is_served_and_seeds_the_next_search(store, monkeypatch, change):
    run_sweep(store, [PROBLEM])
    op = ToyOp(source="second") if change == "kernel" else SOUND
    if change == "triton":
        monkeypatch.setattr("autotune.lookup.toolchain.triton_version", lambda: "99.0")
    choice = next(choices_in(store, op, PROBLEM, CARD))
    assert (choice.config, choice.stale) == (BEST, True)
    result = run_sweep(store, [PROBLEM], op=op, trials=3)[PROBLEM]
    assert (result.state, result.winner.config, result.trials) == ("tuned", BEST, 3)
    assert not next(choices_in(store, op, PROBLEM, CARD)).stale


def test_cards_are_tuned_apart(store):
    run_sweep(store, [PROBLEM])
    other = Gpu.card("Toy card, laptop", CARD.target, index=0)
    assert run_sweep(store, [PROBLEM], gpu=other)[PROBLEM].state == "tuned"
    assert len(store.winners()) == 2


def noisy_clock(seed, slow_for_us):
    noise = random.Random(seed)
    return SimulatedClock(lambda now_us: (1.3 if now_us < slow_for_us else 1.0) * noise.gauss(1, 0.05))


@pytest.mark.parametrize("seed", range(6))
def test_the_true_best_wins_though_it_was_timed_on_a_slow_and_noisy_clock(store, seed):
    early = {"tile": 16, "warps": 2, "splits": 1}  # the fifth of the space, and so timed while the clock is slow
    backend = Simulated(lambda _, config: 90 if config == early else 100, noisy_clock(seed, 100_000))
    assert run_sweep(store, [PROBLEM], backend, exhaustive=True)[PROBLEM].winner.config == early


@pytest.mark.parametrize("seed", range(6))
def test_a_gain_inside_the_noise_keeps_the_default(store, seed):
    backend = Simulated(lambda _, config: 100 if config == DEFAULT else 99.5, noisy_clock(seed, 100_000))
    assert run_sweep(store, [PROBLEM], backend, trials=20)[PROBLEM].winner.config == DEFAULT


def test_a_gain_inside_the_noise_keeps_the_earlier_winner(store):
    run_sweep(store, [PROBLEM])
    backend = Simulated(lambda _, config: 100 if config == BEST else 99.5, noisy_clock(0, 0))
    assert run_sweep(store, [PROBLEM], backend, retune=True)[PROBLEM].winner.config == BEST


def test_the_compile_only_sweep_invents_no_time(store):
    gpu = Gpu.compile_only(CARD.target)
    lane = Lane(Binaries(Simulated()), Estimator("toy_op:SOUND", gpu.target))
    winner = run_sweep(store, [PROBLEM], gpu=gpu, lanes=[lane])[PROBLEM].winner
    assert latency_us(PROBLEM, winner.config) < latency_us(PROBLEM, DEFAULT)
    assert {(record.latency_us, record.error) for record in (winner, *store.measurements())} == {(None, None)}
    assert next(choices_in(store, SOUND, PROBLEM, gpu)).source == "compiled"


class Slow(Simulated):
    """Each screening takes a second of a clock that stands in for the real one."""

    now = 0.0

    async def screen(self, *arguments):
        self.now += 1
        return await super().screen(*arguments)


@pytest.fixture
def slow(monkeypatch):
    backend, start = Slow(), time.monotonic()
    fake = type("time", (), {"monotonic": staticmethod(lambda: start + backend.now)})
    for module in ("sweep", "task"):
        monkeypatch.setattr(f"autotune.tuning.{module}.time", fake)
    return backend


def test_a_time_budget_covers_all_and_then_refines_where_most_time_is_at_stake(store, slow):
    weights = {Problem(6400, family): 1.0 for family in range(6)} | {Problem(6400, 6): 100.0}
    results = run_sweep(store, weights, slow, seconds=110)
    assert {result.state for result in results.values()} == {"tuned"}
    assert max(results, key=lambda problem: results[problem].trials) == Problem(6400, 6)
    assert min(result.trials for result in results.values()) == 4
    assert 100 < slow.now <= 110


def test_a_time_budget_too_short_says_what_it_did_not_reach(store, slow):
    results = run_sweep(store, [Problem(6400, family) for family in range(9)], slow, seconds=12)
    assert {result.state for result in results.values()} == {"tuned", "unreached"}
    assert len(store.winners()) == sum(result.state == "tuned" for result in results.values())


def test_a_time_budget_ends_early_when_nothing_is_left(store):
    assert run_sweep(store, [PROBLEM], seconds=3600)[PROBLEM].winner.config == BEST


class Failing(Simulated):
    async def race(self, *arguments):
        await asyncio.sleep(0)
        raise BackendLostError("the card fell off the bus")


def test_lanes_divide_the_problems_and_take_over_from_one_that_is_lost(store):
    backends = [Simulated(), Simulated(), Failing()]
    problems = [Problem(6400, family) for family in range(6)]
    results = run_sweep(store, problems, lanes=[lane_of(backend) for backend in backends], trials=6)
    assert {result.state for result in results.values()} == {"tuned"}
    assert all(backend.screened for backend in backends)


def test_losing_the_last_lane_is_an_error_that_keeps_the_trials(store):
    with pytest.raises(BackendLostError, match="fell off"):
        run_sweep(store, [PROBLEM], Failing(), trials=6)
    assert len(store.measurements()) == 6
    backend = Simulated()
    assert run_sweep(store, [PROBLEM], backend, trials=6)[PROBLEM].state == "tuned"
    assert not backend.screened


def test_a_problem_with_no_config_that_fits_fails_and_says_why(store):
    small = Gpu.card("Small card", dataclasses.replace(CARD.target, shared_memory=1000), index=0)
    result = run_sweep(store, [PROBLEM], gpu=small)[PROBLEM]
    assert result.state == "failed"
    assert "bytes of shared memory, of 1,000" in result.reason
    assert not store.winners()


def test_a_retune_on_a_machine_that_cannot_compile_keeps_the_winner(store):
    class WithoutCompiler(Simulated):
        async def compile(self, problem, config):
            return Outcome(Status.ERROR, "while compiling: no space left on device")

    run_sweep(store, [PROBLEM])
    before = store.winners()
    assert run_sweep(store, [PROBLEM], WithoutCompiler(), retune=True)[PROBLEM].state == "failed"
    assert store.winners() == before != []


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("90s", 90), ("10m", 600), ("1h 30m", 5400), ("1.5min", 90)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-5m", "10ms", "soon", "nan"])
def test_bad_durations(text):
    with pytest.raises(InvalidInputError, match="such as 90s"):
        parse_duration(text)


def test_the_default_budget_tries_half_of_a_small_space(store):
    assert run_sweep(store, [PROBLEM], op=ToyOp(tiles=(32, 64, 256)))[PROBLEM].trials == 24


def test_an_op_with_no_config_for_a_problem_fails_it(store, monkeypatch):
    monkeypatch.setattr(ToyOp, "default_configs", lambda *_: [])
    result = run_sweep(store, [PROBLEM], op=ToyOp(tiles=()))[PROBLEM]
    assert (result.state, result.reason) == ("failed", "the op has no config for it")


def test_the_trials_of_finished_problems_are_let_go(store):
    problems = [Problem(6400, family) for family in range(25)]

    def live_trials():
        gc.collect()
        return sum(type(each) is Measurement for each in gc.get_objects())

    before, held = live_trials(), []

    def count_at_the_last(result):
        held.append(live_trials() - before if len(held) == len(problems) - 1 else None)

    sweep = Sweep(SOUND, CARD, store, [lane_of(Simulated())], dict.fromkeys(problems, 1.0), Budget(exhaustive=True))
    sweep.on_result = count_at_the_last
    asyncio.run(sweep.run())
    assert len(store.measurements()) == 25 * 80
    assert held[-1] < 500


class Wide(Simulated):
    """Notes how many binaries had been compiled at each screening."""

    def __init__(self, width):
        super().__init__()
        self.width, self.compiled_by_then = width, []

    async def screen(self, *arguments):
        self.compiled_by_then.append(len(self.compiled))
        return await super().screen(*arguments)


@pytest.mark.parametrize(("width", "options", "is_whole"), [(5, {}, True), (4, {}, False), (5, {"trials": 9}, False)])
def test_a_space_that_is_small_beside_the_cores_is_compiled_before_anything_is_timed(store, width, options, is_whole):
    backend = Wide(width)
    assert run_sweep(store, [PROBLEM], backend, **options)[PROBLEM].winner
    assert (backend.compiled_by_then[0] == 20) == is_whole


def test_a_compile_only_sweep_compiles_no_more_on_more_cores(store):
    gpu, backend = Gpu.compile_only(CARD.target), Wide(5)
    run_sweep(store, [PROBLEM], gpu=gpu, lanes=[Lane(Binaries(backend), Estimator("toy_op:SOUND", gpu.target))])
    assert len(backend.compiled) < 20


def test_only_the_first_of_several_small_spaces_is_compiled_whole(store):
    backend = Wide(5)
    run_sweep(store, [Problem(6400, family) for family in range(3)], backend)
    assert 20 < backend.compiled_by_then[0] < 40


def test_a_time_budget_covers_a_small_space_without_compiling_all_of_it(store):
    class Short(ToyOp):
        def space(self, problem, target):
            return [config for config in super().space(problem, target) if config["splits"] == 1]

        def default_configs(self, problem, target):
            return [DEFAULT]

    backend = Wide(5)
    run_sweep(store, [PROBLEM], backend, op=Short(tiles=(32, 64)), seconds=60)
    assert backend.compiled_by_then[0] <= 4


@pytest.mark.parametrize("hides_lengths", [False, True])
def test_a_winner_is_fast_on_ragged_lengths_too_where_calls_may_have_them(store, monkeypatch, hides_lengths):
    problem, steady = PROBLEM, DEFAULT | {"tile": 64}

    def on_either(timed, config):
        if config == steady:
            return 103.0
        return 300.0 if config["tile"] != 32 else 100.0 if timed == problem else 200.0

    monkeypatch.setattr(SOUND, "hides_lengths", lambda _: hides_lengths)
    winner = run_sweep(store, [problem], Simulated(on_either), exhaustive=True)[problem].winner
    assert (winner.config == steady, winner.latency_us) == (hides_lengths, pytest.approx(103 if hides_lengths else 100))
