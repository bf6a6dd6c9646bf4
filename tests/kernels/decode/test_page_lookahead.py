"""A streaming kernel reads the block table for 8 to 32 tiles at once, so these sequences need several such reads."""

import dataclasses

import pytest

from autotune.devices import local_gpu
from autotune_kernels.attention.op import ATTENTION
from tests.kernels.decodes import SWAP_AB, WARP_SPLIT, config_of
from tests.kernels.solving import assert_solves

LENGTHS = [1, 511, 512, 513, 1024, 1025, 2047, 2049, 4500]


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(
    ("tile", "fields"),
    [
        (SWAP_AB | {"block_n": 16, "stages": 3}, {"page_size": 16, "kv_quant": "q8_0"}),
        (SWAP_AB | {"block_n": 64, "stages": 1}, {"page_size": 32, "kv_quant": "q4_0", "window": [3333, 0]}),
        (SWAP_AB | {"block_n": 64, "warps": 4}, {"page_size": 256}),
        (WARP_SPLIT | {"block_n": 128, "warps": 4}, {"page_size": 16, "window": [3333, 0]}),
        (WARP_SPLIT | {"block_n": 128, "stages": 1}, {"page_size": 64}),
    ],
    ids=["one run a tile", "four runs", "a run for each warp", "two for each", "four for each"],
)
def test_every_tile_gets_its_own_pages(with_lengths, tile, fields):
    problem, call = with_lengths(LENGTHS, **fields)
    for num_splits in (1, 2):
        call = dataclasses.replace(call, num_splits=num_splits)
        assert ATTENTION.is_legal(problem, config_of(tile, 2), local_gpu(0).target)
        assert_solves(problem, config_of(tile, 2), call, local_gpu(0).target)
