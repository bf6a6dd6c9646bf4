"""Where whole sequences take several waves, those of a thin last one are cut into pieces."""

import dataclasses

import pytest
import torch

from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.whole_sequences import Programs, Tradeoff, plan_workers
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from tests.kernels.decodes import (
    CASES,
    SEVERAL_WARPS,
    SLICED,
    config_of,
    divides_some,
    fields_of,
    located_workers,
    own_launches,
    partial_rows_written,
)
from tests.kernels.solving import assert_solves

HOPPER = KNOWN_TARGETS["sm90"]


@pytest.mark.parametrize(
    ("batch", "pieces"),
    [(280, 1), (200, 1), (201, 3), (333, 3), (334, 2), (350, 2), (351, 1), (150, 1), (1501, 3), (1601, 1)],
)
def test_the_pieces_fill_at_most_one_wave(batch, pieces):
    workers = plan_workers(batch, 20, Programs(100, 2, 64 * 1024, 1, HOPPER))
    assert (workers.number, workers.stay_whole, workers.last_pieces) == (100, True, pieces)


def test_the_pieces_fit_an_axis_of_the_grid():
    programs = Programs(4224, 1, 64 * 1024, 1, HOPPER)
    assert [plan_workers(batch, 20, programs).last_pieces for batch in (65_000 - 4224, 65_000)] == [2, 1]


@pytest.mark.gpu
def test_each_piece_has_a_worker_in_the_one_launch():
    sizes = {"phase": "decode", "batch": 110, "seqlen": 2047, "heads": 32, "kv_heads": 8, "head_dim": 128}
    problem = AttentionProblem.from_fields(sizes)
    config, call = ATTENTION.default_configs(problem, HOPPER)[0], ATTENTION.make_inputs(problem, "meta", 0)
    (attend,) = own_launches(problem, config, call, HOPPER)
    assert attend.grid == (8, 3 * 33 + 11 * 3)


def pieces_of_last_wave(with_lengths, small_card, lengths, spare_tiles):
    """The (batch, first tile, tiles, number) of each worker with work, after two waves of six."""
    problem, call = with_lengths(lengths)
    workers = located_workers(
        problem, call, small_card, Tradeoff(0.0, spare_tiles), launched=18, workers=6, last_pieces=3
    )
    return [(batch, first, tiles, number) for batch, first, tiles, end, number in workers[12:] if batch < end]


@pytest.mark.parametrize(
    ("last_tiles", "pieces"),
    [
        ((20, 13), [(12, 0, 7, 0), (12, 7, 7, 1), (12, 14, 7, 2), (13, 0, 5, 3), (13, 5, 5, 4), (13, 10, 5, 5)]),
        ((8, 0), [(12, 0, 4, 0), (12, 4, 4, 1), (13, 0, 4, 3)]),
    ],
    ids=["long", "too short for three"],
)
def test_a_sequence_is_cut_by_its_own_length(with_lengths, small_card, last_tiles, pieces):
    lengths = [640] * 12 + [32 * tiles for tiles in last_tiles]
    assert pieces_of_last_wave(with_lengths, small_card, lengths, spare_tiles=100.0) == pieces


def test_the_pieces_have_no_work_where_the_first_wave_divides_the_batch(with_lengths, small_card):
    assert pieces_of_last_wave(with_lengths, small_card, [640, *[32] * 13], spare_tiles=1.0) == []


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("tile", [SEVERAL_WARPS | {"block_m": 16}, SLICED], ids=["several warps", "sliced"])
@pytest.mark.parametrize("case", CASES)
def test_against_the_reference(with_lengths, small_card, case, tile):
    fields, config = {"v_head_dim": 128} | fields_of(case, tile), config_of(tile, 2)
    if "window" in fields:  # long enough to be cut
        fields["window"] = [611, fields["window"][1]]
    equal = [1000] * 26
    for lengths in (equal, [1000] * 25 + [999, 450, 1], [130] * 17, [1000, 64, 1] * 6):
        problem, call = with_lengths(lengths, **fields)
        if lengths is equal:
            (attend,) = own_launches(problem, config, call, small_card)
            assert attend.arguments["last_pieces"] == 3
            assert divides_some(attend)
        lse = torch.empty(*call.q.shape[:-3], problem.heads, call.q.shape[-3], device="cuda")
        assert_solves(problem, config, dataclasses.replace(call, lse=lse), small_card)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(("batch", "pieces"), [(26, 2 * 3), (28, 4 * 2), (29, 0)])
def test_only_the_last_wave_writes_partial_results(with_lengths, small_card, batch, pieces):
    problem, call = with_lengths([1000] * batch, head_dim=128)
    (attend,) = own_launches(problem, config_of(SEVERAL_WARPS, 2), call, small_card)
    assert partial_rows_written(attend) == pieces * problem.heads
