"""The config space, the count of work and the source hash. None of it needs Triton."""

import itertools
import math

import pytest

from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.registry import VARIANTS
from autotune_kernels.attention.schedule.tiling import PARTIALS_BYTES, STAGING_BYTES, Tiling, partial_bytes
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


def register_limit(problem, config):
    return VARIANTS[config["variant"]].register_limit(problem, config)


def test_small_tiles_are_searched_only_with_enough_programs_to_keep_up_with_memory():
    space = ATTENTION.space(decode_of(1), KNOWN_TARGETS["sm90"])
    grids = {(config["block_n"], config["splits_per_sm"]) for config in space if config["variant"] == "portable"}
    assert {(64, 2), (32, 4)} <= grids
    assert (32, 2) not in grids


@pytest.mark.parametrize(("batch", "searched"), [(1, {True}), (2, {True, False}), (900, {True, False})])
@pytest.mark.parametrize("seqlen", [700, 9973])
def test_a_batch_is_searched_with_and_without_stream_k(batch, seqlen, searched):
    assert {
        config["stream_k"] for config in ATTENTION.space(decode_of(batch, seqlen=seqlen), KNOWN_TARGETS["sm86"])
    } == searched


@pytest.mark.parametrize(
    ("batch", "fields", "variant"),
    [
        (1, {"q_len": 2}, "swap_ab"),
        (1, {"q_len": 3}, "warp_split"),
        (17, {}, "warp_split"),
        (17, {"seqlen": 700}, "swap_ab"),
        (17, {"head_dim": 256}, "swap_ab"),
        (17, {"kv_quant": "q4_0"}, "swap_ab"),
        (17, {"heads": 128, "seqlen": 700}, "warp_split"),
        (17, {"heads": 128, "head_dim": 256}, "portable"),
        (17, {"heads": 128, "head_dim": 96}, "portable"),
    ],
    ids=str,
)
def test_hoppers_default_for_a_decode(batch, fields, variant):
    problem, target = decode_of(batch, **fields), KNOWN_TARGETS["sm90"]
    assert ATTENTION.default_configs(problem, target)[0]["variant"] == variant
    assert ATTENTION.default_configs(problem, target)[-1]["variant"] == "portable"


@pytest.mark.parametrize(("heads", "variants"), [(32, {"swap_ab", "warp_split"}), (128, {"warp_split"})])
@pytest.mark.parametrize("arch", ["sm86", "sm90"])
def test_over_8_rows_of_16_bits_are_not_searched_with_swap_ab(arch, heads, variants):
    space = ATTENTION.space(decode_of(32, heads=heads), KNOWN_TARGETS[arch])
    assert {config["variant"] for config in space} == {"portable", *variants}


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(("batch", "seqlen"), [(1, 9973), (2, 9973), (8, 2000), (8, 500)])
def test_a_few_sequences_are_divided_over_the_whole_card(batch, seqlen, head_dim):
    problem, target = decode_of(batch, seqlen=seqlen, head_dim=head_dim), KNOWN_TARGETS["sm90"]
    assert Tiling.of(problem, ATTENTION.default_configs(problem, target)[0], target).programs in (256, 264)


@pytest.mark.parametrize(
    ("seqlen", "kv_heads", "num_splits", "splits"),
    [(9973, 4, 0, 64), (9973, 2, 0, 128), (9973, 3, 0, 88), (66 * 32 * 5, 4, 0, 66), (9973, 4, 66, 66)],
)
def test_a_few_spare_splits_are_dropped(seqlen, kv_heads, num_splits, splits):
    problem, target = decode_of(1, seqlen=seqlen, heads=4 * kv_heads, kv_heads=kv_heads), KNOWN_TARGETS["sm90"]
    assert Tiling.of(problem, ATTENTION.default_configs(problem, target)[0], target, 1, num_splits).splits == splits


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_16_bit_decode_is_searched_with_several_warps_that_all_run_at_once(arch, head_dim):
    problem, target = decode_of(32, head_dim=head_dim), KNOWN_TARGETS[arch]
    configs = [config for config in ATTENTION.space(problem, target) if config["variant"] != "portable"]
    assert {config["warps"] for config in configs} == {2, 4}
    for config in configs:
        assert config["splits_per_sm"] * config["stages"] * config["block_n"] * 4 * head_dim < target.shared_memory
        assert config["splits_per_sm"] * config["warps"] * 32 * register_limit(problem, config) <= 65536


def test_the_partial_results_of_stream_k_are_bounded():
    problem = decode_of(500, q_len=16, heads=128, kv_heads=1, head_dim=576, v_head_dim=512)
    for config in ATTENTION.space(problem, KNOWN_TARGETS["sm90"]):
        assert (
            Tiling.of(problem, config, KNOWN_TARGETS["sm90"]).workers * 2 * config["block_m"] * 512 * 4
            <= PARTIALS_BYTES
        )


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
    config = ATTENTION.default_configs(problem, target)[0] | (changes or {})
    return Tiling.of(problem, config, target, VARIANTS[config["variant"]].row_run, num_splits)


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
    assert tiling_of_chunk(601, 27001, {"fills_waves": False}).splits == 1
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
