import random

import pytest
from toy_backend import SimulatedClock

from autotune.tuning.timing import Timing, are_precise, rotation_size, time_briefly, time_together

MIB = 2**20


def test_a_short_kernel_is_timed_many_launches_to_a_graph():
    class LaunchCost(SimulatedClock):
        def capture(self, calls):
            replay = super().capture(calls)
            return lambda: replay() + 3

    (timing,) = time_together([[lambda: 8.0] * 64], LaunchCost())
    assert timing.latency_us == pytest.approx(8, rel=0.01)


def test_a_drifting_clock_flatters_no_contender():
    clock = SimulatedClock(lambda now_us: 1 + min(now_us / 1e6, 0.1))
    first, second = time_together([[lambda: 100.0], [lambda: 100.0]], clock)
    assert first.latency_us == pytest.approx(second.latency_us, rel=0.005)


def test_noise_buys_more_rounds_only_while_it_hides_the_fastest():
    noise = random.Random(0)

    def bursts(deviation, slower_us):
        clock = SimulatedClock(lambda now_us: noise.gauss(1, deviation))
        return time_together([[lambda: 100.0], [lambda: slower_us]], clock)[0].bursts

    assert (bursts(0.001, 101), bursts(0.05, 200), bursts(0.05, 101)) == (3, 3, 30)


def test_a_benchmark_goes_on_until_the_times_themselves_are_known():
    noise = random.Random(0)

    def bursts(deviation):
        clock = SimulatedClock(lambda now_us: noise.gauss(1, deviation))
        return time_together([[lambda: 100.0], [lambda: 200.0]], clock, max_rounds=14, until=are_precise)[0].bursts

    assert (bursts(0.001), bursts(0.05)) == (3, 14)


def test_a_clear_loser_is_timed_for_less():
    close, clear = SimulatedClock(), SimulatedClock()
    assert time_briefly([lambda: 200.0], close, best_us=190).latency_us == 200
    assert time_briefly([lambda: 200.0], clear, best_us=100).latency_us == 200
    assert clear.now_us < close.now_us / 2


def test_beating_takes_more_than_the_noise_and_the_margin():
    assert Timing(95, 0.01, 9).clearly_beats(Timing(100, 0.01, 9), 0.01)
    assert not Timing(95, 0.05, 9).clearly_beats(Timing(100, 0.05, 9), 0.01)
    assert not Timing(99.5).clearly_beats(Timing(100), 0.01)


@pytest.mark.parametrize(
    ("touched", "held", "spare", "size"),
    [(10, 10, 3000, 15), (2, 100, 3000, 30), (500, 500, 100, 1), (0, 0, 3000, 128)],
)
def test_rotation_stays_within_memory(touched, held, spare, size):
    assert rotation_size(touched * MIB, held * MIB, 50 * MIB, spare * MIB) == size


@pytest.mark.gpu
def test_graphs_time_a_copy_in_proportion_to_its_size():
    import torch

    small, large = (torch.ones(size * 2**24, device="cuda") for size in (2, 8))
    timings = time_together([[small.clone], [large.clone]])
    assert timings[0].latency_us < timings[1].latency_us
