"""The two swap-AB variants, which the interpreter cannot run. Each case is one binary, run at several sizes."""

import dataclasses

import pytest
import torch

import autotune
from autotune.devices import local_gpu
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.runtime.launching import run_plan
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from tests.kernels.oracle import assert_attention, int32, randn
from tests.kernels.padded_pages import assert_reads_only_keys_seen
from tests.kernels.solving import assert_solves

SWAP_AB, SM90_SWAP_AB = "swap_ab", "sm90_swap_ab"
SIZES = {
    SWAP_AB: [(2, 2, 2), (3, 2, 65), (2, 5, 3), (7, 3, 1300)],
    SM90_SWAP_AB: [(2, 17, 17), (2, 129, 129), (2, 300, 70), (3, 70, 1500), (40, 131, 515)],
}
"""(batch, q_len, seqlen), among them: under a tile, just over one, rows that see nothing, and many tiles."""

RAGGED = {"varlen": True, "min_seqlen": 1}
CASES = {
    "q8_0": {"head_dim": 256, "kv_quant": "q8_0"},
    "q8_0, narrow": {"head_dim": 128, "kv_quant": "q8_0", "dtype": "fp16", "softcap": True},
    "splits": {"head_dim": 256, "kv_quant": "q4_0", "dtype": "fp16", "sinks": True},
    "packed": {"head_dim": 128, "kv_quant": "q4_1/q5_0", "causal": False, **RAGGED},
    "pages": {"head_dim": 256, "kv_quant": "q5_1/iq4_nl", "page_size": 16, "dtype": "fp16", "min_seqlen": 1},
    "odd pages": {"head_dim": 128, "kv_quant": "q8_0", "page_size": 5, "window": [70, 0], "min_seqlen": 1},
    "packed, by TMA": {"head_dim": 256, "kv_quant": "q5_1/fp8_e4m3", "window": [700, 0], **RAGGED},
    "window": {"head_dim": 128, "kv_quant": "fp8_e4m3/q8_0", "window": [300, 0], "heads": 6},
    "two-sided window, splits": {"head_dim": 128, "kv_quant": "iq4_nl/fp8_e5m2", "window": [15, 9], "causal": False},
    "pages, window, splits": {"head_dim": 128, "kv_quant": "q4_0/q8_0", "page_size": 64, "window": [700, 0]},
    "score terms": {"head_dim": 128, "kv_quant": "q5_0/q4_1", "softcap": True, "bias": "alibi"},
    "narrower values": {"head_dim": 256, "v_head_dim": 128, "kv_quant": "fp8_e5m2/q5_1", "heads": 10},
    "wider values": {"head_dim": 128, "v_head_dim": 256, "kv_quant": "q4_0/fp8_e4m3", "heads": 2},
}
NARROW_CASES = {
    "head_dim 64": {"head_dim": 64, "kv_quant": "q8_0/q4_0", "heads": 12},
    "head_dim 64, fifth bits": {"head_dim": 64, "kv_quant": "q5_1/q5_0", "page_size": 32},
}
PLAIN_CASES = {
    "16 bits": {"head_dim": 128, "dtype": "fp16"},
    "16 bits, packed": {"head_dim": 64, "causal": False, "heads": 12, **RAGGED},
    "16 bits, pages, sinks, splits": {"head_dim": 256, "page_size": 48, "sinks": True, "min_seqlen": 1},
    "16 bits, pages, window, splits": {"head_dim": 128, "page_size": 64, "window": [700, 0], "heads": 6},
    "16 bits, score terms": {"head_dim": 64, "softcap": True, "bias": "alibi", "dtype": "fp16"},
    "16 bits, two-sided window": {"head_dim": 128, "window": [15, 9], "causal": False},
    "16 bits, narrower values": {"head_dim": 256, "v_head_dim": 64, "heads": 10},
    "16 bits, wider values": {"head_dim": 64, "v_head_dim": 256, "page_size": 256, "heads": 2},
}
WARP_TILES = {
    "q8_0": (8, 32, 1, 1),
    "splits": (8, 16, 1, 2),
    "packed": (16, 32, 1, 3),
    "pages": (8, 16, 1, 3),
    "window": (8, 64, 1, 1),
    "pages, window, splits": (8, 64, 1, 2),
    "two-sided window, splits": (16, 16, 1, 2),
    "head_dim 64": (16, 64, 1, 3),
    "16 bits": (8, 64, 4, 2),
    "16 bits, packed": (16, 128, 4, 2),
    "16 bits, pages, sinks, splits": (8, 64, 4, 1),
    "16 bits, pages, window, splits": (8, 128, 4, 1),
    "16 bits, score terms": (8, 128, 2, 2),
    "16 bits, two-sided window": (16, 32, 2, 3),
    "16 bits, narrower values": (8, 64, 4, 2),
    "16 bits, wider values": (8, 32, 2, 2),
}
"""(block_m, block_n, warps, stages) of `swap_ab`, where not (8, 16, 1, 1)."""
EVERY_CASE = CASES | NARROW_CASES | PLAIN_CASES
ALL_CASES = [(SM90_SWAP_AB, case) for case in CASES] + [(SWAP_AB, case) for case in EVERY_CASE]


def problem_of(case, batch, q_len, seqlen, **changes):
    sizes = {"heads": 4, "kv_heads": 2, "batch": batch, "q_len": q_len, "seqlen": seqlen, "min_seqlen": 1}
    return AttentionProblem.from_fields(sizes | EVERY_CASE[case] | changes)


def config_of(variant, case):
    tile = {"block_m": 128, "block_n": 64, "stages": 3, "fills_waves": True}
    if variant == SWAP_AB:
        tile = dict(zip(("block_m", "block_n", "warps", "stages"), WARP_TILES.get(case, (8, 16, 1, 1)), strict=True))
        tile["stream_k"] = True
    return {"variant": variant, **tile, "splits_per_sm": 4}


def target_for(variant):
    target = local_gpu(0).target
    if variant == SM90_SWAP_AB and target.capability != 90:
        pytest.skip("needs an sm90 GPU")
    return target


@pytest.mark.parametrize(("variant", "case"), ALL_CASES)
def test_each_case_is_legal_at_every_size(variant, case):
    target = KNOWN_TARGETS["sm86" if variant == SWAP_AB else "sm90"]
    config = config_of(variant, case)
    assert all(ATTENTION.is_legal(problem_of(case, *sizes), config, target) for sizes in SIZES[variant])


@pytest.mark.parametrize("change", [{"kv_quant": "none/q8_0"}, {"head_dim": 96}, {"bias": "mask"}])
@pytest.mark.parametrize("variant", SIZES)
def test_what_they_cannot_read_is_not_legal(variant, change):
    target = KNOWN_TARGETS["sm90"]
    assert not ATTENTION.is_legal(problem_of("q8_0", 1, 64, 4096, **change), config_of(variant, "q8_0"), target)


@pytest.mark.parametrize(
    ("fields", "changes"),
    [({"kv_quant": "q8_0"}, {}), ({"dtype": "int8"}, {}), ({}, {"warps": 1}), ({}, {"block_n": 32})],
    ids=str,
)
def test_several_warps_are_for_16_bit_tiles_with_16_keys_for_each(fields, changes):
    problem, config = problem_of("16 bits", 1, 1, 4096, **fields), config_of(SWAP_AB, "16 bits") | changes
    assert not ATTENTION.is_legal(problem, config, KNOWN_TARGETS["sm90"])


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(("variant", "case"), ALL_CASES)
def test_against_the_reference(variant, case):
    target = target_for(variant)
    config = config_of(variant, case)
    for sizes in SIZES[variant]:
        problem = problem_of(case, *sizes)
        call = ATTENTION.make_inputs(problem, "cuda", 0)
        lse = torch.empty(*call.q.shape[:-3], problem.heads, call.q.shape[-3], device="cuda")
        call = dataclasses.replace(call, lse=lse, num_splits=3 if case.endswith("splits") else 1)
        assert_solves(problem, config, call, target)


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("window", [None, [333, 0]], ids=["no window", "window"])
@pytest.mark.parametrize(("variant", "q_len"), [(SWAP_AB, 2), (SM90_SWAP_AB, 64)])
def test_a_tile_may_start_before_the_first_key_seen_in_a_page(variant, q_len, window):
    problem = problem_of("pages, window, splits", 1, q_len, 1024, window=window)
    assert_reads_only_keys_seen(problem, config_of(variant, "pages, window, splits"), target_for(variant))


def with_keys_along_the_queries(call, kv_quant, heights):
    """Every query then scores about heights[j] with key j."""
    call.q[..., 0] = 16
    keys = torch.randn(call.k.shape, device="cuda")
    keys[..., 0] = heights[:, None] / (16 * call.softmax_scale)
    return dataclasses.replace(call, k=autotune.quantize_kv(keys, kv_quant))


HEIGHTS = {
    "rising slowly": lambda keys: keys / 50,
    "rising in steps": lambda keys: keys // 200 * 30,
    "far below zero": lambda keys: keys * 0 - 300,
    "from far below to zero": lambda keys: (keys < 400) * -10_000.0,
    "from the lowest offset to zero": lambda keys: (keys < 400) * -700.0,
    "beyond fp16": lambda keys: (keys == 333) * 30_000.0,
}
HEIGHTS_WITH_NO_MASK = {
    "rising at every tile": lambda keys: keys // 64 * 10,
    "rising at the last tile": lambda keys: (keys >= 960) * 30.0,
}


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "causal"), [("bf16", True), ("fp16", True), ("bf16", False)])
def test_maxima_that_move(dtype, causal):
    target, config = target_for(SM90_SWAP_AB), config_of(SM90_SWAP_AB, "q8_0")
    seqlen = 1000 if causal else 1024
    problem = problem_of("q8_0", 2, 70, seqlen, dtype=dtype, min_seqlen=seqlen, causal=causal)
    for heights in (HEIGHTS if causal else HEIGHTS_WITH_NO_MASK).values():
        call = ATTENTION.make_inputs(problem, "cuda", 0)
        call = with_keys_along_the_queries(call, "q8_0", heights(torch.arange(float(seqlen), device="cuda")))
        call = dataclasses.replace(call, lse=torch.empty(2, problem.heads, 70, device="cuda"), num_splits=1)
        assert_solves(problem, config, call, target)
        # Plain PyTorch is so far off here that its tolerance would let zeros pass.
        call = dataclasses.replace(call, v=autotune.quantize_kv(torch.ones(call.v.shape, device="cuda"), "q8_0"))
        run_plan(ATTENTION.plan(problem, config, call, target))
        torch.testing.assert_close(
            call.out, torch.ones_like(call.out), atol=2 * torch.finfo(call.out.dtype).eps, rtol=0
        )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_q8_0_keys_of_any_size_against_queries_of_one_sign(dtype):
    """Such queries add a block's rounding errors up, where others would cancel them."""
    target, config = target_for(SM90_SWAP_AB), config_of(SM90_SWAP_AB, "q8_0")
    problem = problem_of("q8_0", 2, 70, 1000, dtype=dtype, min_seqlen=1000)
    for size in (1e-3, 1, 6e4):
        call = ATTENTION.make_inputs(problem, "cuda", 0)
        keys = autotune.quantize_kv(size * (2 * torch.rand(call.k.shape, device="cuda") - 1), "q8_0")
        call = dataclasses.replace(call, q=(call.q.float().abs() / size).to(call.q.dtype), k=keys, num_splits=1)
        assert_solves(problem, config, call, target)


def long_cache(q_len):
    """Inputs for which the default is swap-AB."""
    q = randn(3, q_len, 16, 256, device="cuda", dtype=torch.bfloat16)
    k, v = (autotune.quantize_kv(torch.randn(3, 9000, 8, 256, device="cuda"), "q4_0") for _ in "kv")
    sizes = {"batch": 3, "heads": 16, "head_dim": 256, "seqlen": 9000, "q_len": q_len, "kv_quant": "q4_0"}
    variant = SWAP_AB if q_len == 1 else SM90_SWAP_AB
    assert ATTENTION.default_configs(AttentionProblem.from_fields(sizes), target_for(variant))[0]["variant"] == variant
    return q, k, v


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:autotune skips")
@pytest.mark.parametrize("q_len", [1, 50])
def test_a_captured_call_follows_its_lengths_and_keeps_its_rows_apart(q_len):
    q, k, v = long_cache(q_len)
    lengths = int32([0] * 3, "cuda")
    assert (autotune.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, causal=True) == 0).all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = autotune.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, causal=True)
    q[:, 0, 0] *= 1e7  # beyond fp16
    q[:, 0, 14] = torch.nan
    for length in (8999, 77):
        lengths.fill_(length)
        graph.replay()
        assert out[:, 0, 14].isnan().all()
        sound = q.nan_to_num()
        for head in (0, 1, 15):
            own, shared = slice(head, head + 1), slice(head // 2, head // 2 + 1)
            assert_attention(
                out[:, :, own], sound[:, :, own], k[:, :length, shared], v[:, :length, shared], causal=True
            )


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:autotune skips")
@pytest.mark.parametrize("q_len", [1, 50])
def test_sequences_may_start_anywhere_in_any_row_of_the_cache(q_len):
    q, k, v = long_cache(q_len)
    rows, starts, ends = [2, 0, 2], [0, 77, 8001], [8999, 4000, 8100]
    where = {"cache_batch_idx": rows, "cache_leftpad": starts, "cache_seqlens": ends}
    where = {name: int32(values, q.device) for name, values in where.items()}
    out = autotune.flash_attn_with_kvcache(q, k, v, **where, causal=True)
    for index, (row, start, end) in enumerate(zip(rows, starts, ends, strict=True)):
        own, keys = slice(index, index + 1), (slice(row, row + 1), slice(start, end))
        assert_attention(out[own], q[own], k[keys], v[keys], causal=True)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:autotune skips")
@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_view_may_start_at_any_token(head_dim):
    q = randn(3, 1, 32, head_dim, device="cuda")
    k, v = (autotune.quantize_kv(torch.randn(3, 9000, 8, head_dim, device="cuda"), "q8_0")[:, 1:] for _ in "kv")
    assert_attention(autotune.flash_attn_func(q, k, v), q, k, v)


@pytest.mark.gpu
def test_the_dispatcher_steps_aside_for_rows_that_are_not_aligned():
    q, pool = randn(3, 1, 32, 128, device="cuda"), torch.randn(3, 9000, 8, 130, device="cuda")
    k = v = autotune.QuantizedKV.from_fp8(pool.to(torch.float8_e4m3fn)[..., 2:])
    with pytest.warns(RuntimeWarning, match="rows of k that are 4n bytes apart"):
        assert_attention(autotune.flash_attn_func(q, k, v), q, k, v)


PLAIN_VIEWS = {
    "heads first": lambda pool: pool[..., :128].transpose(1, 2).contiguous().transpose(1, 2),
    "rows 4n bytes apart": lambda pool: pool[..., 2:],
    "one sequence for all": lambda pool: pool[:1, :, :, :128].contiguous().expand(3, -1, -1, -1),
}


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.filterwarnings("error:autotune skips")
@pytest.mark.parametrize("view", PLAIN_VIEWS)
@pytest.mark.parametrize("heads", [32, 128], ids=["swap_ab", "warp_split"])
def test_a_16_bit_cache_may_be_a_view(view, heads):
    problem = AttentionProblem.from_fields({"phase": "decode", "batch": 3, "seqlen": 2001, "head_dim": 128})
    if ATTENTION.default_configs(problem, local_gpu(0).target)[0]["variant"] != SWAP_AB:
        pytest.skip("the default is swap-AB or warp_split on sm90 alone")
    q = randn(3, 1, heads, 128, device="cuda")
    k, v = (PLAIN_VIEWS[view](randn(3, 2001, 8, 130, device="cuda")) for _ in "kv")
    assert_attention(autotune.flash_attn_func(q, k, v), q, k, v)


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [slice(1, 129), slice(None, None, 2)], ids=["odd start", "every other"])
def test_16_bit_rows_that_cannot_be_copied_are_refused(channels):
    problem, config = problem_of("16 bits", 2, 1, 100), config_of(SWAP_AB, "16 bits")
    call = ATTENTION.make_inputs(problem, "cuda", 0)
    call = dataclasses.replace(call, v=randn(2, 100, 2, 256, device="cuda")[..., channels])
    with pytest.raises(autotune.UnsupportedError, match="contiguous rows of v"):
        ATTENTION.plan(problem, config, call, target_for(SWAP_AB))


@pytest.mark.filterwarnings("error:autotune skips")
def test_a_long_decode_gives_no_warning_in_the_interpreter_either(device):
    q, cache = randn(8, 1, 1, 64, device=device), autotune.quantize_kv(randn(8, 1024, 1, 64, device=device), "q4_0")
    out = autotune.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=9)
    assert_attention(out, q, cache[:, :9], cache[:, :9])
