"""The defaults compile, and fit, on cards that are not here."""

import json
from pathlib import Path

import pytest

from autotune_kernels.quant.formats import KV_FORMATS

SHARED_MEMORY = {"sm80": 166_912, "sm86": 101_376, "sm89": 101_376, "sm90": 232_448, "sm120": 101_376}
HOPELESS_SPILL_BYTES = 512
DECODE = {"phase": "decode", "seqlen": 512}
LONG_DECODE = {"phase": "decode", "seqlen": 32768, "batch": 4}
PREFILL = {"seqlen": 4096}
FORMATS = [name for name in KV_FORMATS if name != "none"]
HEAD_DIMS = (16, 32, 40, 64, 72, 80, 96, 128, 192, 256, 512)
MLA = {**DECODE, "heads": 128, "kv_heads": 1, "head_dim": 576, "v_head_dim": 512}


@pytest.fixture
def compile_defaults(run_compiling):
    def run(arch, problems):
        script = Path(__file__).with_name("compile_defaults.py")
        results = json.loads(run_compiling(script, arch, json.dumps(problems)))
        assert len(results) == len(problems)
        assert [row for row in results if not 0 < row["shared_memory"] <= SHARED_MEMORY[arch]] == []
        assert [row for row in results if row["spill_bytes"] > HOPELESS_SPILL_BYTES] == []
        return results

    return run


@pytest.mark.parametrize("phase", [DECODE, PREFILL], ids=["decode", "prefill"])
def test_every_head_size_fits_sm86(compile_defaults, phase):
    own_value_size = [{**phase, "head_dim": 192, "v_head_dim": 128}, *([MLA] if phase is DECODE else [])]
    compile_defaults("sm86", [{**phase, "head_dim": head_dim} for head_dim in HEAD_DIMS] + own_value_size)


@pytest.mark.parametrize("head_dim", [32, 64, 128, 256, 512])
def test_every_format_fits_sm86(compile_defaults, head_dim):
    # A long prefill stages its keys and shares the 16-bit kernel, so each format adds one small binary.
    phases = (DECODE, PREFILL)
    compile_defaults(
        "sm86", [{**phase, "head_dim": head_dim, "kv_quant": name} for phase in phases for name in FORMATS]
    )


def test_features_fit_sm86(compile_defaults):
    compile_defaults(
        "sm86",
        [
            {**PREFILL, "head_dim": 256, "q_len": 40, "kv_quant": "q8_0", "window": [1023, 0]},
            {**PREFILL, "head_dim": 512, "kv_quant": "q4_0/q5_1", "page_size": 16},
            {**PREFILL, "head_dim": 128, "bias": "mask", "dtype": "fp16"},
            {**PREFILL, "head_dim": 16, "dtype": "int8", "causal": False},
            {**PREFILL, "head_dim": 64, "dtype": "int8", "causal": False, "interleaved": True},
            {**DECODE, "head_dim": 96, "q_len": 4, "kv_quant": "q8_0/q4_0", "page_size": 16, "bias": "alibi"},
            {**DECODE, "head_dim": 64, "heads": 64, "sinks": True, "softcap": True},
        ],
    )


def test_swap_ab_fits_sm86(compile_defaults):
    results = compile_defaults("sm86", [{**LONG_DECODE, "head_dim": 128, "kv_quant": name} for name in FORMATS])
    results += compile_defaults(
        "sm86",
        [
            {**LONG_DECODE, "head_dim": 64, "kv_quant": "q5_1/q4_0", "page_size": 16, "q_len": 4, "bias": "alibi"},
            {**LONG_DECODE, "head_dim": 256, "kv_quant": "q8_0", "dtype": "fp16", "softcap": True, "sinks": True},
        ],
    )
    assert {row["variant"] for row in results} == {"swap_ab"}


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
def test_a_crowded_16_bit_decode_fits(compile_defaults, arch):
    compile_defaults(arch, [{**LONG_DECODE, "batch": 32, "head_dim": head_dim} for head_dim in (64, 128, 256)])


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
def test_the_warp_split_variant_fits(compile_defaults, arch):
    decode = {**LONG_DECODE, "heads": 128, "defaults_of": "sm90"}
    results = compile_defaults(
        arch,
        [
            {**decode, "head_dim": 64, "batch": 16, "softcap": True, "bias": "alibi"},
            {**decode, "head_dim": 128, "batch": 36, "page_size": 16, "dtype": "fp16"},
            {**decode, "head_dim": 128, "v_head_dim": 64, "seqlen": 700, "sinks": True},
        ],
    )
    assert {(row["variant"], row["spill_bytes"]) for row in results} == {("warp_split", 0)}


def test_a_view_from_any_token_on_compiles(compile_defaults):
    view = {"first_token": 1, "kv_quant": "q8_0"}
    results = compile_defaults("sm86", [{**LONG_DECODE, **view, "head_dim": head_dim} for head_dim in (64, 128)])
    results += compile_defaults("sm90", [{"seqlen": 8192, "q_len": 64, **view, "head_dim": 128}])
    assert [row["variant"] for row in results] == ["swap_ab", "swap_ab", "sm90_swap_ab"]


def test_sm90_swap_ab_fits(compile_defaults):
    chunk = {"seqlen": 8192, "q_len": 64}
    results = compile_defaults(
        "sm90",
        [
            {**chunk, "head_dim": 256, "kv_quant": "q8_0"},
            {**chunk, "head_dim": 256, "kv_quant": "q5_1/q4_0", "page_size": 16, "dtype": "fp16"},
            {**chunk, "head_dim": 128, "kv_quant": "fp8_e4m3/iq4_nl", "sinks": True},
        ],
    )
    assert {row["variant"] for row in results} == {"sm90_swap_ab"}


@pytest.mark.parametrize("arch", ["sm80", "sm89", "sm90", "sm120"])
def test_a_spread_fits_the_other_architectures(compile_defaults, arch):
    results = compile_defaults(
        arch,
        [
            {**PREFILL, "head_dim": 256, "kv_quant": "q8_0"},
            {**PREFILL, "head_dim": 64, "varlen": True, "dtype": "fp16"},
            {**PREFILL, "head_dim": 512},
            {**DECODE, "head_dim": 256, "kv_quant": "q4_0"},
            {**DECODE, "head_dim": 128, "kv_quant": "fp8_e4m3/iq4_nl", "page_size": 16},
            {**LONG_DECODE, "head_dim": 256, "kv_quant": "q8_0/q4_0"},
        ],
    )
    assert results[0]["variant"] == ("sm90" if arch == "sm90" else "portable")
    assert results[-1]["variant"] == "swap_ab"
