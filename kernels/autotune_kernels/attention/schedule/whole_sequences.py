"""What it costs a stream-K decode that is bound by memory to leave its sequences whole, and so need no merging.

The host picks the workers by the cache's size. The device then decides by the real lengths, with the same figures.
Those are fitted on an H200 and an H100.
"""

from typing import NamedTuple

from autotune_kernels.runtime.targets import Target

START_TILES = 2
"""A gap between sequences, for the time that a program takes to start on the next."""
MOST_WORKERS = 65_534
"""They are an axis of the grid, with room for one that only publishes."""
_DIVIDING_BYTES = 96 * 1024
"""What an SM could read in the time that it takes to start within sequences, and to merge their pieces."""
FEWEST_BUSY = 0.6
"""Of the SMs, however slow the memory."""
_FEWEST_BUSY_IN_ONE_STAGE = 0.75
"""Such a program loads less while it multiplies."""
_LOADING_IN_ONE_STAGE = 2 / 3
"""Of its tile, on average."""
_LOAD_SECONDS = 1.35e-6
"""To keep the memory busy, loads must be under way for all that it can deliver in this time."""
_ASSUMED_BANDWIDTH = 36.4e9
"""For each SM, with no card to ask. An H200's, which is the fastest that has been timed."""
_SM_BYTES = 64 * 1024
"""An SM reads no faster with more loads than this under way."""
_UNEVEN_ROUND = 0.04
"""Programs that want more loads than their SM can serve fall behind those on emptier ones."""
_QUEUEING = 1.35
"""Times the loads that keep the memory busy. With fewer, none wait long enough for that."""
_EMPTY_WORKERS = 0.2
"""Programs with nothing to do are placed like the others, which then crowd some SMs."""
_LEAST_SECOND_WAVE = 1 / 3
"""Of the first. A smaller one loses to dividing, even if it has enough loads under way."""
_MOST_LAPS = 2
"""Of a single wave. Over more, its programs drift far apart; with fewer, a short second wave would idle the memory."""
_FEW_PROGRAMS = 2
"""For each SM."""
_MOST_WHOLE_WAVES = 16
"""With fewer, workers are long, and so is a last wave of just a few. But even an idle program reads all the lengths."""
_FEWEST_WAVES_BEFORE_A_CUT = 2
"""A second wave needs no cut: it is launched only if it keeps the memory busy as it is."""
_MOST_LAST_PIECES = 3
"""More lose as much by starting and merging as they gain."""


class Tradeoff(NamedTuple):
    idle_share: float
    """Of a worker's time, for which whole sequences would leave the memory idle."""
    spare_tiles: float
    """What a sequence may lose by staying whole, since dividing would cost it as much."""


ALWAYS_DIVIDE = Tradeoff(1.0, 0.0)


class Workers(NamedTuple):
    number: int
    """Among which sequences are divided."""
    launched: int
    """More, where whole sequences take several waves."""
    tradeoff: Tradeoff
    stay_whole: bool
    """Whether sequences that fill the cache do, but for those of a thin last wave."""
    last_pieces: int = 1
    """The most that each of those is cut into. 1 leaves them whole."""


class Programs(NamedTuple):
    """Those that a config asks for."""

    workers: int
    in_a_worker: int
    tile_bytes: int
    stages: int
    target: Target


def plan_workers(batch: int, tiles: int, programs: Programs) -> Workers:
    """No more than whole sequences of `tiles` tiles need, if that is faster than dividing them among all."""
    step_bytes = programs.workers * programs.in_a_worker * programs.tile_bytes / programs.target.multiprocessors
    dividing_tiles, span = _DIVIDING_BYTES / step_bytes, tiles + START_TILES
    left_over = batch - programs.workers
    fills_second_wave = (
        left_over >= _LEAST_SECOND_WAVE * programs.workers and _idle_share(left_over, programs) * span <= dividing_tiles
    )
    takes_waves = fills_second_wave or batch > _MOST_LAPS * programs.workers
    if takes_waves and _are_few_and_small(programs):
        return Workers(programs.workers, programs.workers, ALWAYS_DIVIDE, False)
    most_workers = min(programs.workers * _MOST_WHOLE_WAVES, MOST_WORKERS) if takes_waves else programs.workers
    laps = -(-batch // most_workers)
    busy_workers = -(-batch // laps)
    spare_tiles = dividing_tiles / laps
    if takes_waves:
        last_pieces = _last_pieces(batch, programs.workers) if laps == 1 else 1
        return Workers(programs.workers, busy_workers, Tradeoff(0.0, spare_tiles), True, last_pieces)
    idle_share = _idle_share(busy_workers, programs)
    if idle_share * span <= spare_tiles:
        return Workers(busy_workers, busy_workers, Tradeoff(idle_share, spare_tiles), True)
    idle_share += _EMPTY_WORKERS * (1 - busy_workers / programs.workers)
    return Workers(programs.workers, programs.workers, Tradeoff(idle_share, spare_tiles), False)


def _last_pieces(batch: int, workers: int) -> int:
    """A thin last wave starts unevenly, and its stragglers leave the memory idle. Cut finer, it ends together."""
    full_waves, left_over = divmod(batch, workers)
    may_cut = full_waves >= _FEWEST_WAVES_BEFORE_A_CUT and left_over > 0 and batch + workers <= MOST_WORKERS
    return min(workers // left_over, _MOST_LAST_PIECES) if may_cut else 1


def _are_few_and_small(programs: Programs) -> bool:
    """Such programs keep the memory busy only while all of them run, which in a last wave they do not."""
    bytes_under_way = programs.stages * programs.tile_bytes
    are_few = programs.workers * programs.in_a_worker <= _FEW_PROGRAMS * programs.target.multiprocessors
    return are_few and _FEW_PROGRAMS * bytes_under_way <= _SM_BYTES


def _idle_share(busy_workers: int, programs: Programs) -> float:
    busy, card = busy_workers * programs.in_a_worker, programs.target.multiprocessors
    bandwidth = programs.target.memory_bandwidth or card * _ASSUMED_BANDWIDTH
    bytes_under_way = programs.stages * programs.tile_bytes
    fewest = card * (_FEWEST_BUSY_IN_ONE_STAGE if programs.stages == 1 else FEWEST_BUSY)
    enough = max(fewest, bandwidth * _LOAD_SECONDS / min(bytes_under_way, _SM_BYTES))
    missing = max(enough - busy, 0) / (programs.workers * programs.in_a_worker)
    mean_under_way = bytes_under_way * (_LOADING_IN_ONE_STAGE if programs.stages == 1 else 1)
    served_in_full = card * max(_SM_BYTES // int(mean_under_way), 1)
    fall_behind = busy > max(served_in_full, _QUEUEING * enough)
    vacant = -busy % card / card if fall_behind else 0
    return missing + _UNEVEN_ROUND * vacant
