"""The config space, the count of work and the source hash. None of it needs Triton."""

import itertools
import math

import pytest

from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.tiling import PARTIALS_BYTES, STAGING_BYTES, Tiling, buffer_bytes, partial_bytes
from autotune_kernels.attention.work import pairs_seen
from autotune_kernels.source_hash import hash_sources
from autotune_kernels.targets import KNOWN_TARGETS

PROBLEMS = [
    ATTENTION.problem_from_json(fields)
    for fields in (
        {"phase": "decode", "head_dim": 256, "seqlen": 4096, "heads": 16, "kv_quant": "q8_0"},
        {"phase": "decode", "head_dim": 576, "v_head_dim": 512, "seqlen": 99, "heads": 128, "kv_heads": 1},
        {"head_dim": 128, "seqlen": 4096, "page_size": 16, "q_len": 512},
        {"head_dim": 256, "seqlen": 8192, "heads": 16, "q_len": 200, "kv_quant": "q4_0"},
        {"phase": "decode", "head_dim": 128, "seqlen": 9973, "batch": 23, "heads": 40, "kv_quant": "q5_0/fp8_e4m3"},
        {"head_dim": 16, "seqlen": 17, "heads": 8},
        {"head_dim": 32, "seqlen": 384, "dtype": "int8", "batch": 128, "min_seqlen": 1},
    )
]


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
@pytest.mark.parametrize("problem", PROBLEMS, ids=ATTENTION.describe)
def test_the_space_is_legal_and_its_ragged_twin_needs_no_other_binary(problem, arch):
    target, twin = KNOWN_TARGETS[arch], ATTENTION.ragged_twin(problem)
    space, defaults = ATTENTION.space(problem, target), ATTENTION.default_configs(problem, target)
    assert len(space) > 1
    assert defaults[0] in space
    assert twin.seqlen % 2
    for config in (*space, *defaults):
        assert ATTENTION.is_legal(problem, config, target)
        assert ATTENTION.is_legal(twin, config, target)
        assert ATTENTION.compile_key(twin, config) == ATTENTION.compile_key(problem, config)


@pytest.mark.parametrize(
    "damage", [{"block_n": 48}, {"warps": True}, {"stages": "3"}, {"variant": "other"}, {"extra": 1}, {"staged": True}]
)
def test_a_damaged_config_is_not_legal(damage):
    target = KNOWN_TARGETS["sm86"]
    assert not ATTENTION.is_legal(PROBLEMS[0], {**ATTENTION.default_configs(PROBLEMS[0], target)[0], **damage}, target)


@pytest.mark.parametrize(("batch", "seqlen", "splits"), [(32, 8192, 1), (23, 9973, 2)])
def test_small_tiles_are_searched_only_with_enough_programs_to_keep_up_with_memory(batch, seqlen, splits):
    problem = ATTENTION.problem_from_json({"phase": "decode", "head_dim": 128, "seqlen": seqlen, "batch": batch})
    target = KNOWN_TARGETS["sm90"]
    grids = {(each["block_n"], Tiling.of(problem, each, target).splits) for each in ATTENTION.space(problem, target)}
    assert {(64, splits), (32, 2 * splits)} <= grids
    assert (32, splits) not in grids


def decode_of(batch, **fields):
    return ATTENTION.problem_from_json({"phase": "decode", "head_dim": 128, "seqlen": 9973, "batch": batch} | fields)


@pytest.mark.parametrize("fields", [{}, {"head_dim": 64}, {"head_dim": 256}, {"page_size": 16}], ids=str)
@pytest.mark.parametrize(("batch", "splits"), [(17, 5), (23, 2), (25, 3), (32, 1), (34, 3), (48, 1), (100, 1)])
def test_a_crowded_decode_is_split_until_its_waves_are_nearly_full(batch, splits, fields):
    problem, target = decode_of(batch, **fields), KNOWN_TARGETS["sm90"]
    config = ATTENTION.default_configs(problem, target)[0]
    assert target.shared_memory / 2 < buffer_bytes(problem, config) <= target.shared_memory
    tiling = Tiling.of(problem, config, target)
    waves = tiling.programs / target.multiprocessors
    assert waves / math.ceil(waves) >= 0.85
    assert tiling.splits == splits


@pytest.mark.parametrize(
    ("batch", "fields", "arch"),
    [
        (16, {}, "sm90"),
        (32, {"seqlen": 1000}, "sm90"),
        (17, {"seqlen": 4096}, "sm90"),
        (23, {"q_len": 8}, "sm90"),
        (23, {}, "sm80"),
        (23, {}, "sm86"),
    ],
    ids=str,
)
def test_other_decodes_keep_the_small_tile(batch, fields, arch):
    assert ATTENTION.default_configs(decode_of(batch, **fields), KNOWN_TARGETS[arch])[0]["block_n"] == 64


def test_a_large_tile_is_not_lent_to_a_decode_too_short_to_fill_its_waves():
    tuned, target = decode_of(32), KNOWN_TARGETS["sm90"]
    config = ATTENTION.default_configs(tuned, target)[0]
    assert ATTENTION.carries_over(config, tuned, decode_of(34), target)
    assert not ATTENTION.carries_over(config, tuned, decode_of(34, seqlen=3000), target)


@pytest.mark.parametrize(
    ("splits_per_sm", "change", "serves"),
    [(12, {}, True), (12, {"heads": 40}, False), (12, {"page_size": 32}, False), (16, {"heads": 40}, True)],
    ids=str,
)
def test_twelve_warps_are_lent_only_to_a_decode_with_the_same_group_and_pages(splits_per_sm, change, serves):
    tuned, target = decode_of(32, heads=32, kv_heads=8, kv_quant="q8_0", page_size=16), KNOWN_TARGETS["sm90"]
    config = ATTENTION.default_configs(tuned, target)[0] | {"block_n": 16, "splits_per_sm": splits_per_sm}
    assert ATTENTION.carries_over(config, tuned, tuned.replace(batch=23, **change), target) == serves


def test_a_default_with_thin_waves_does_not_shut_out_its_like():
    problem, target = decode_of(34, seqlen=2048, head_dim=512), KNOWN_TARGETS["sm90"]
    assert ATTENTION.carries_over(ATTENTION.default_configs(problem, target)[0], problem, problem, target)


def tiling_of_chunk(q_len, seqlen, changes=None, num_splits=0, **fields):
    problem = ATTENTION.problem_from_json({"heads": 16, "head_dim": 256, "q_len": q_len, "seqlen": seqlen} | fields)
    target = KNOWN_TARGETS["sm90"]
    return Tiling.of(problem, ATTENTION.default_configs(problem, target)[0] | (changes or {}), target, num_splits)


@pytest.mark.parametrize("kv_quant", ["none", "q8_0"])
@pytest.mark.parametrize("q_len", [301, 512, 601, 700, 1400])
def test_a_chunk_against_a_long_cache_fills_its_last_wave(q_len, kv_quant):
    waves = tiling_of_chunk(q_len, 27001, kv_quant=kv_quant).programs / KNOWN_TARGETS["sm90"].multiprocessors
    assert waves <= 4
    assert waves / math.ceil(waves) > 0.85


def test_waves_are_filled_only_where_that_pays_and_is_allowed():
    assert tiling_of_chunk(601, 27001).splits == 3
    assert tiling_of_chunk(601, 3001).splits == 1
    assert tiling_of_chunk(1101, 27001).splits == 3
    assert tiling_of_chunk(1001, 27001).splits == 1
    assert tiling_of_chunk(9001, 27001, heads=1, kv_heads=1).splits == 1
    assert tiling_of_chunk(601, 27001, window=[1023, 0]).splits == 1
    assert tiling_of_chunk(601, 27001, {"splits_per_sm": 0}).splits == 1
    assert tiling_of_chunk(601, 27001, num_splits=1).splits == 1
    assert tiling_of_chunk(128, 2**21, heads=1, kv_heads=1).splits == KNOWN_TARGETS["sm90"].multiprocessors


def test_staging_takes_more_launches_and_no_more_memory():
    problem = ATTENTION.problem_from_json({"head_dim": 256, "seqlen": 131072, "q_len": 512, "kv_quant": "q8_0"})
    target = KNOWN_TARGETS["sm86"]
    tiling = Tiling.of(problem, ATTENTION.default_configs(problem, target)[0], target)
    assert tiling.kv_heads_per_launch == 2
    assert tiling.kv_heads_per_launch * 131072 * 2 * 256 * 2 <= STAGING_BYTES


@pytest.mark.parametrize(("q_len", "seqlen"), [(601, 32768), (128, 131072)])
def test_the_partial_results_of_many_staged_launches_are_bounded(q_len, seqlen):
    fields = {"batch": 32, "heads": 16, "head_dim": 256, "q_len": q_len, "seqlen": seqlen, "page_size": 16}
    problem, target = ATTENTION.problem_from_json(fields), KNOWN_TARGETS["sm90"]
    for config in ATTENTION.space(problem, target):
        splits = Tiling.of(problem, config, target).splits
        assert splits == 1 or splits * partial_bytes(problem) <= PARTIALS_BYTES


@pytest.mark.parametrize(("q_len", "seqlen"), [(20, 20), (18, 40), (40, 18), (1, 9)])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 0), (5, 2), (50, 50), (4, -1)])
def test_pairs_seen_counts_the_mask(q_len, seqlen, window):
    fields = {"head_dim": 64, "q_len": q_len, "seqlen": seqlen, "window": window, "causal": False}
    left, right = (side if side >= 0 else 10**6 for side in window)
    pairs = itertools.product(range(seqlen - q_len, seqlen), range(seqlen))
    expected = sum(position - left <= key <= position + right for position, key in pairs)
    assert pairs_seen(ATTENTION.problem_from_json(fields)) == expected


def test_the_source_hash_follows_the_code_alone():
    plain = hash_sources(["def f(x):\n    return f'{x} # kept'\n"])
    assert hash_sources(['"""Title."""\n\ndef f(x):  # why\n    """Doc."""\n    return f\'{x} # kept\'\n']) == plain
    assert hash_sources(["def f(x):\n    return f'{x} # other'\n"]) != plain
