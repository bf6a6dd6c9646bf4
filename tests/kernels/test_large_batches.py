"""How Hopper's defaults deal out a large batch of short sequences. None of it needs Triton."""

import pytest

from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.schedule.tiling import Tiling, register_limit, streaming_buffer_bytes
from autotune_kernels.runtime.targets import KNOWN_TARGETS

HOPPER = KNOWN_TARGETS["sm90"]


def with_default(**fields):
    problem = ATTENTION.problem_from_json({"phase": "decode", "head_dim": 128, "seqlen": 501} | fields)
    return problem, ATTENTION.default_configs(problem, HOPPER)[0]


@pytest.mark.parametrize(
    ("fields", "stages", "kib"),
    [
        ({"batch": 99}, 2, 16),
        ({"batch": 100}, 2, 32),
        ({"batch": 100, "seqlen": 255}, 2, 16),
        ({"batch": 66, "heads": 128}, 2, 16),
        ({"batch": 67, "heads": 128}, 2, 32),
        ({"batch": 66, "head_dim": 64}, 2, 16),
        ({"batch": 67, "head_dim": 64}, 1, 16),
        ({"batch": 132, "head_dim": 64, "page_size": 16}, 1, 16),
        ({"batch": 133, "head_dim": 64}, 1, 32),
        ({"batch": 99, "head_dim": 64, "heads": 128}, 2, 16),
        ({"batch": 100, "head_dim": 64, "heads": 128}, 2, 32),
    ],
    ids=str,
)
def test_programs_are_small_while_they_all_run_at_once(fields, stages, kib):
    problem, config = with_default(**fields)
    tiling = Tiling.of(problem, config, HOPPER)
    assert (config["stages"], streaming_buffer_bytes(problem, config)) == (stages, stages * kib * 1024)
    assert (tiling.workers, tiling.splits) == (0, 1)


@pytest.mark.parametrize(
    ("fields", "is_balanced"),
    [({"batch": 1000}, True), ({"batch": 1001}, False), ({"batch": 5000, "kv_quant": "q8_0"}, True)],
    ids=str,
)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_16_bits_are_balanced_only_if_that_pays_for_reading_the_lengths(head_dim, fields, is_balanced):
    problem, config = with_default(seqlen=2500, heads=8, kv_heads=1, head_dim=head_dim, **fields)
    assert config["variant"] != "tiled"
    assert (Tiling.of(problem, config, HOPPER).workers > 0) == is_balanced


def test_eight_programs_keep_their_registers_where_they_are_balanced():
    problem, config = with_default(batch=115, head_dim=64)
    assert (register_limit(problem, config), register_limit(problem.replace(seqlen=2000), config)) == (128, 255)


@pytest.mark.parametrize(
    ("batch", "seqlen", "stays_whole"), [(256, 4096, False), (257, 4096, True), (257, 4097, False)]
)
def test_very_many_narrow_sequences_take_waves_unless_they_are_long(batch, seqlen, stays_whole):
    problem, config = with_default(batch=batch, seqlen=seqlen, head_dim=64)
    assert Tiling.of(problem, config, HOPPER).stays_whole == stays_whole
