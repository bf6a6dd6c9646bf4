"""The config space, the count of work and the source hash. None of it needs Triton."""

import dataclasses
import itertools
import math

import pytest

from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.schedule.tiling import (
    PARTIALS_BYTES,
    STAGING_BYTES,
    Tiling,
    buffer_bytes,
    fills_the_card,
    partial_bytes,
    register_limit,
    streaming_buffer_bytes,
)
from autotune_kernels.attention.work import pairs_seen
from autotune_kernels.runtime.source_hash import hash_sources
from autotune_kernels.runtime.targets import KNOWN_TARGETS

PROBLEMS = [
    ATTENTION.problem_from_json(fields)
    for fields in (
        {"phase": "decode", "head_dim": 256, "seqlen": 4096, "heads": 16, "kv_quant": "q8_0"},
        {"phase": "decode", "head_dim": 576, "v_head_dim": 512, "seqlen": 99, "heads": 128, "kv_heads": 1},
        {"head_dim": 128, "seqlen": 4096, "page_size": 16, "q_len": 512},
        {"head_dim": 256, "seqlen": 8192, "heads": 16, "q_len": 200, "kv_quant": "q4_0"},
        {"phase": "decode", "head_dim": 128, "seqlen": 9973, "batch": 23, "heads": 40, "kv_quant": "q5_0/fp8_e4m3"},
        {"phase": "decode", "head_dim": 128, "seqlen": 2047, "batch": 19},
        {"phase": "decode", "head_dim": 64, "seqlen": 501, "batch": 115},
        {"phase": "decode", "head_dim": 64, "seqlen": 1500, "batch": 3},
        {"phase": "decode", "head_dim": 128, "seqlen": 2560, "batch": 1024},
        {"head_dim": 16, "seqlen": 17, "heads": 8},
        {"head_dim": 32, "seqlen": 384, "dtype": "int8", "batch": 128, "min_seqlen": 1},
    )
]
TWO_LARGE_PROGRAMS = {
    "variant": "transposed",
    "block_m": 8,
    "block_n": 128,
    "warps": 4,
    "stages": 1,
    "staged": False,
    "splits_per_sm": 2,
}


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


def decode_of(batch, **fields):
    return ATTENTION.problem_from_json({"phase": "decode", "head_dim": 128, "seqlen": 9973, "batch": batch} | fields)


@pytest.mark.parametrize("batch", [23, 32])
def test_small_tiles_are_searched_only_with_enough_programs_to_keep_up_with_memory(batch):
    space = ATTENTION.space(decode_of(batch), KNOWN_TARGETS["sm90"])
    grids = {(config["block_n"], config["splits_per_sm"]) for config in space if config["variant"] == "tiled"}
    assert {(64, 2), (32, 4)} <= grids
    assert (32, 2) not in grids


@pytest.mark.parametrize("fields", [{}, {"head_dim": 64}, {"head_dim": 256}, {"page_size": 16}], ids=str)
@pytest.mark.parametrize("batch", [2, 16, 17, 25, 32, 1000])
def test_a_long_decode_keeps_ample_loads_under_way(batch, fields):
    problem, target = decode_of(batch, **fields), KNOWN_TARGETS["sm90"]
    streaming, tiled, *_ = ATTENTION.default_configs(problem, target)
    under_way = Tiling.of(problem, streaming, target).programs * streaming_buffer_bytes(problem, streaming)
    has_small_tiles = problem.head_dim <= 128 and batch != 16
    kib = (96 if batch == 17 else 64) if has_small_tiles else 128
    assert streaming["splits_per_sm"] * streaming_buffer_bytes(problem, streaming) == kib * 1024
    assert 48 * 1024 <= under_way / target.multiprocessors < target.shared_memory
    assert 64 * 1024 <= buffer_bytes(problem, tiled) < target.shared_memory / 2
    assert Tiling.of(problem, tiled, target).programs == 2 * target.multiprocessors


@pytest.mark.parametrize(
    ("batch", "fields", "workers", "stays_whole"),
    [
        (16, {}, 16, True),
        (32, {}, 32, True),
        (64, {"seqlen": 2000}, 64, True),
        (4, {"kv_heads": 32}, 4, True),
        (24, {"seqlen": 2000}, 24, True),
        (24, {}, 33, False),
        (34, {}, 34, True),
        (70, {"head_dim": 64}, 33, False),
        (4, {}, 33, False),
        (32, {"kv_quant": "q8_0"}, 132, False),
        (16, {"seqlen": 1000}, 0, True),
        (8, {"seqlen": 1000}, 0, False),
    ],
    ids=str,
)
def test_sequences_that_keep_the_memory_busy_get_no_more_workers_than_they_fill(batch, fields, workers, stays_whole):
    problem, target = decode_of(batch, **fields), KNOWN_TARGETS["sm90"]
    tiling = Tiling.of(problem, ATTENTION.default_configs(problem, target)[0], target)
    assert (tiling.workers, tiling.stays_whole) == (workers, stays_whole)


@pytest.mark.parametrize(
    ("batch", "fields", "whole_on_an_h100", "whole_on_an_h200"),
    [
        (20, {"seqlen": 30_000}, True, True),
        (23, {}, True, False),
        (27, {"head_dim": 64}, True, True),
        (10, {}, True, False),
        (10, {"page_size": 16}, True, False),
        (8, {}, False, False),
        (8, {"head_dim": 64, "seqlen": 2047}, False, False),
        (20, {"head_dim": 64, "seqlen": 3001, "kv_heads": 32}, False, False),
    ],
    ids=str,
)
def test_slower_memory_is_kept_busy_by_fewer_whole_sequences(batch, fields, whole_on_an_h100, whole_on_an_h200):
    problem = decode_of(batch, **fields)
    for bandwidth, stays_whole in [(3352 * 10**9, whole_on_an_h100), (4814 * 10**9, whole_on_an_h200)]:
        target = dataclasses.replace(KNOWN_TARGETS["sm90"], memory_bandwidth=bandwidth)
        assert Tiling.of(problem, ATTENTION.default_configs(problem, target)[0], target).stays_whole == stays_whole


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    ("batch", "kib_on_an_h100", "kib_on_an_h200"),
    [(18, 32, 48), (22, 32, 48), (28, 32, 32), (36, 32, 32), (44, 16, 32), (55, 16, 16), (66, 16, 16)],
)
def test_the_more_whole_sequences_the_less_each_loads(batch, kib_on_an_h100, kib_on_an_h200, head_dim):
    problem = decode_of(batch, head_dim=head_dim, seqlen=5501)
    for bandwidth, kib in [(3352 * 10**9, kib_on_an_h100), (4814 * 10**9, kib_on_an_h200)]:
        target = dataclasses.replace(KNOWN_TARGETS["sm90"], memory_bandwidth=bandwidth)
        config = ATTENTION.default_configs(problem, target)[0]
        assert streaming_buffer_bytes(problem, config) == kib * 1024
        assert Tiling.of(problem, config, target).launched_workers == batch


@pytest.mark.parametrize(
    ("batch", "fields", "variant"),
    [
        (4, {"q_len": 2}, "transposed"),
        (16, {"heads": 64}, "transposed"),
        (17, {}, "sliced"),
        (17, {"page_size": 16}, "sliced"),
        (40, {}, "transposed"),
        (40, {"heads": 72}, "sliced"),
        (170, {"seqlen": 2000}, "transposed"),
        (170, {}, "sliced"),
        (4, {"q_len": 3}, "sliced"),
        (4, {"heads": 128, "page_size": 16}, "sliced"),
        (17, {"heads": 128, "seqlen": 700}, "sliced"),
        (17, {"heads": 128, "head_dim": 256}, "tiled"),
        (17, {"heads": 128, "head_dim": 96}, "tiled"),
    ],
    ids=str,
)
def test_keys_are_sliced_for_over_8_rows_or_few_small_programs(batch, fields, variant):
    assert ATTENTION.default_configs(decode_of(batch, **fields), KNOWN_TARGETS["sm90"])[0]["variant"] == variant


@pytest.mark.parametrize(
    ("batch", "fields", "stages", "programs"),
    [
        (33, {}, 2, 2),
        (34, {}, 1, 3),
        (41, {}, 1, 3),
        (42, {}, 1, 3),
        (49, {}, 1, 4),
        (66, {}, 1, 4),
        (67, {}, 2, 2),
        (140, {}, 2, 2),
        (140, {"heads": 128}, 2, 2),
        (140, {"page_size": 16}, 2, 2),
        (140, {"heads": 56, "kv_heads": 56}, 2, 2),
        (36, {"seqlen": 7001}, 1, 3),
        (36, {"page_size": 16}, 1, 3),
    ],
    ids=str,
)
def test_narrow_heads_get_a_default_for_how_many_share_a_multiprocessor(batch, fields, stages, programs):
    problem, target = decode_of(batch, **{"head_dim": 64, "seqlen": 2047} | fields), KNOWN_TARGETS["sm90"]
    config = ATTENTION.default_configs(problem, target)[0]
    assert (config["stages"], config["splits_per_sm"]) == (stages, programs)
    assert config in ATTENTION.space(problem, target)


def test_a_lean_default_that_wins_serves_the_next_length():
    problem, target = decode_of(24, seqlen=3000), KNOWN_TARGETS["sm90"]
    config = ATTENTION.default_configs(problem, target)[0]
    assert ATTENTION.carries_over(config, problem, problem.replace(seqlen=3001), target)


@pytest.mark.parametrize(("heads", "variants"), [(32, {"transposed", "sliced"}), (128, {"sliced"})])
@pytest.mark.parametrize("arch", ["sm86", "sm90"])
def test_over_8_rows_of_16_bits_are_not_searched_transposed(arch, heads, variants):
    space = ATTENTION.space(decode_of(32, heads=heads), KNOWN_TARGETS[arch])
    assert {config["variant"] for config in space} == {"tiled", *variants}


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(("batch", "seqlen"), [(1, 9973), (2, 9973), (8, 2000), (8, 500)])
def test_a_few_sequences_are_divided_in_small_tiles_over_the_whole_card(batch, seqlen, head_dim):
    problem, target = decode_of(batch, seqlen=seqlen, head_dim=head_dim), KNOWN_TARGETS["sm90"]
    config = ATTENTION.default_configs(problem, target)[0]
    assert (config["variant"], streaming_buffer_bytes(problem, config)) == ("transposed", 32 * 1024)
    assert Tiling.of(problem, config, target).programs in (256, 264)


@pytest.mark.parametrize(
    ("batch", "seqlen", "launched"), [(40, 2000, 33), (48, 2000, 48), (52, 2000, 52), (52, 9973, 33)]
)
def test_a_second_wave_is_launched_only_if_it_loses_less_than_dividing(batch, seqlen, launched):
    tiling = Tiling.of(decode_of(batch, seqlen=seqlen), TWO_LARGE_PROGRAMS, KNOWN_TARGETS["sm90"])
    assert (tiling.workers, tiling.launched_workers, tiling.stays_whole) == (33, launched, launched == batch)


@pytest.mark.parametrize(("batch", "launched"), [(66, 66), (67, 67), (528, 528), (529, 265), (2000, 500)])
def test_a_large_batch_stays_whole_in_up_to_16_waves_and_is_divided_in_one(batch, launched):
    problem, target = decode_of(batch), KNOWN_TARGETS["sm90"]
    tiling = Tiling.of(problem, TWO_LARGE_PROGRAMS, target)
    assert (tiling.launched_workers, tiling.stays_whole) == (launched, True)
    assert tiling.programs == 2 * target.multiprocessors


@pytest.mark.parametrize(("programs", "launched"), [(2, 33), (4, 140)])
def test_few_small_programs_divide_a_large_batch_in_one_wave(programs, launched):
    problem, target = decode_of(140, head_dim=64), KNOWN_TARGETS["sm90"]
    tiling = Tiling.of(problem, ATTENTION.default_configs(problem, target)[0] | {"splits_per_sm": programs}, target)
    assert (tiling.launched_workers, tiling.stays_whole) == (launched, launched == problem.batch)


@pytest.mark.parametrize(
    ("seqlen", "kv_heads", "num_splits", "splits"),
    [(9973, 4, 0, 64), (9973, 2, 0, 128), (9973, 3, 0, 88), (66 * 32 * 5, 4, 0, 66), (9973, 4, 66, 66)],
)
def test_a_few_spare_splits_are_dropped(seqlen, kv_heads, num_splits, splits):
    problem, target = decode_of(1, seqlen=seqlen, heads=4 * kv_heads, kv_heads=kv_heads), KNOWN_TARGETS["sm90"]
    assert Tiling.of(problem, ATTENTION.default_configs(problem, target)[0], target, num_splits).splits == splits


def test_only_programs_with_all_their_registers_are_known_to_fill_the_card():
    config = ATTENTION.default_configs(decode_of(32, kv_quant="q4_1"), KNOWN_TARGETS["sm90"])[0]
    filling = [count for count in (4, 6, 8, 12, 16, 32) if fills_the_card(config | {"splits_per_sm": count})]
    assert filling == [8, 16, 32]


def test_waves_of_workers_fit_an_axis_of_the_grid():
    problem, target = decode_of(65_536, heads=1, kv_heads=1, seqlen=200_000), KNOWN_TARGETS["sm90"]
    config = ATTENTION.default_configs(problem, target)[0] | {"splits_per_sm": 32}
    assert Tiling.of(problem, config, target).launched_workers == 32_768


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_16_bit_decode_is_searched_with_several_warps_that_all_run_at_once(arch, head_dim):
    problem, target = decode_of(32, head_dim=head_dim), KNOWN_TARGETS[arch]
    configs = [config for config in ATTENTION.space(problem, target) if config["variant"] != "tiled"]
    assert {config["warps"] for config in configs} == {2, 4}
    for config in configs:
        assert config["splits_per_sm"] * streaming_buffer_bytes(problem, config) < target.shared_memory
        assert config["splits_per_sm"] * config["warps"] * 32 * register_limit(problem, config) <= 65536


@pytest.mark.parametrize("multiprocessors", [28, 132])
@pytest.mark.parametrize("kv_heads", [1, 8, 32, 40, 96, 300])
def test_a_balanced_decode_fills_its_waves(kv_heads, multiprocessors):
    problem = decode_of(23, heads=kv_heads, kv_heads=kv_heads)
    target = dataclasses.replace(KNOWN_TARGETS["sm86"], multiprocessors=multiprocessors)
    config = ATTENTION.default_configs(problem, target)[0]
    waves = Tiling.of(problem, config, target).programs / (config["splits_per_sm"] * multiprocessors)
    assert waves / math.ceil(waves) >= 0.9


def test_a_large_batch_of_many_rows_has_a_worker_for_each_sequence():
    problem, target = decode_of(200, q_len=16), KNOWN_TARGETS["sm90"]
    assert Tiling.of(problem, ATTENTION.default_configs(problem, target)[0], target).workers >= 200


def test_the_workers_fit_on_a_grid_axis():
    problem = decode_of(70_000, q_len=11, heads=3, kv_heads=1, head_dim=8, seqlen=1500)
    target = KNOWN_TARGETS["sm90"]
    assert 0 < Tiling.of(problem, ATTENTION.default_configs(problem, target)[0], target).workers < 2**16


def test_a_tile_of_many_rows_keeps_its_registers():
    problem = decode_of(32, q_len=8, kv_quant="q4_0")
    assert register_limit(problem, ATTENTION.default_configs(problem, KNOWN_TARGETS["sm90"])[0]) == 255


@pytest.mark.parametrize(("kv_quant", "few", "twelve"), [("q8_0", 8, 12), ("none", 2, 3)])
def test_twelve_warps_get_a_binary_with_fewer_registers(kv_quant, few, twelve):
    problem = decode_of(32, kv_quant=kv_quant)
    default = ATTENTION.default_configs(problem, KNOWN_TARGETS["sm86"])[0]
    roomy, tight = (default | {"splits_per_sm": count} for count in (few, twelve))
    assert 12 * 32 * register_limit(problem, tight) <= 65536
    assert register_limit(problem, roomy) == 255
    assert ATTENTION.compile_key(problem, roomy) != ATTENTION.compile_key(problem, tight)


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
