"""Each contender is given the same problem as the reference."""

import sys
import types

import pytest
import torch

from autotune.bench.contenders import contenders_of
from autotune.ops.attention import fa3, flashmla, pytorch_peers
from autotune.ops.attention.libraries import LIBRARIES, Library
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.errors import UnsupportedError
from tests.bench.conftest import problem_with


def assert_right(bind, problem, device):
    call = ATTENTION.make_inputs(problem, device, 0)
    check = ATTENTION.checker(problem, call)
    runner = bind(problem, call)
    call.out.copy_(runner.unpack(runner.run()))
    assert check().passed


PEER_CASES = [
    {},
    {"causal": False},
    {"q_len": 1},
    {"q_len": 1, "window": [7, 0]},
    {"q_len": 1, "min_seqlen": 3},
    {"q_len": 20, "window": [7, 0]},
    {"q_len": 20},
    {"q_len": 20, "varlen": True},
    {"min_seqlen": 3, "varlen": True},
    {"min_seqlen": 3, "varlen": True, "causal": False},
]


@pytest.mark.parametrize("fields", [*PEER_CASES, {"bias": "mask"}, {"min_seqlen": 3}], ids=str)
@pytest.mark.parametrize("takes_groups", [True, False])
def test_sdpa_is_given_the_same_problem(fields, takes_groups, device):
    def bind(problem, call):
        batch = pytorch_peers.PaddedBatch.of(problem, call)
        return pytorch_peers._sdpa(pytorch_peers.SDPBackend.MATH, batch, call, takes_groups=takes_groups)

    assert_right(bind, problem_with(**fields), device)


@pytest.mark.gpu
@pytest.mark.parametrize("fields", PEER_CASES, ids=str)
@pytest.mark.parametrize("peer", [pytorch_peers.flash, pytorch_peers.efficient])
def test_the_fused_back_ends_are_given_the_same_problem(peer, fields):
    assert_right(peer, problem_with(**fields), "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("fields", [{}, {"q_len": 20, "min_seqlen": 20, "softcap": True, "bias": "alibi"}], ids=str)
def test_flex_attention_is_given_the_same_problem(fields):
    assert_right(pytorch_peers.flex, problem_with(**fields), "cuda")


def test_the_fa3_package_is_used_where_it_is_installed(monkeypatch, device):
    def flash_attn_func(q, k, v, softmax_scale, causal, window_size, softcap, num_splits):
        assert num_splits == 0
        heads_first = (part.transpose(1, 2).float() for part in (q, k, v))
        out = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, is_causal=causal, scale=softmax_scale, enable_gqa=True
        )
        return out.transpose(1, 2), None

    monkeypatch.setitem(sys.modules, "flash_attn_interface", types.SimpleNamespace(flash_attn_func=flash_attn_func))
    assert_right(fa3.forms()[0], problem_with(), device)


def test_fa3_is_given_a_ragged_cache_with_no_nan_in_its_unused_slots(monkeypatch, device):
    def flash_attn_with_kvcache(q, k, v, cache_seqlens, softmax_scale, **_):
        seen = torch.arange(k.shape[1], device=device) < cache_seqlens[:, None, None, None]
        heads_first = (part.transpose(1, 2).float() for part in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(
            *heads_first, seen, scale=softmax_scale, enable_gqa=True
        ).transpose(1, 2)

    package = types.SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", package)
    assert_right(fa3.forms()[0], problem_with(q_len=1, min_seqlen=3), device)


LATENT = {"head_dim": 576, "v_head_dim": 512, "latent": True, "kv_heads": 1, "heads": 64, "q_len": 1, "seqlen": 150}
MLA_CASES = [
    {"min_seqlen": 3},
    {"q_len": None, "batch": None, "mix": "2:70+2:131", "kv_quant": "q8_0"},
    {"top_k": 128, "q_len": 2, "min_seqlen": 20, "page_size": 64},
    {"top_k": 128, "kv_quant": "q8_0"},
]


def flashmla_in_pytorch(self, name, q, kcache=None, kv=None, indices=None, **given):
    """What vLLM's flash_mla_interface.py says of each op."""
    if name == "dense_decode_fwd":
        rows, slots = kcache[given["block_table"]].flatten(1, 3)[:, None], torch.arange(q.shape[1]).to(q.device)
        ends = given["seqlens_k"][:, None] - slots.flip(0) * given["is_causal"]
        seen = torch.arange(rows.shape[2], device=q.device) < ends[..., None]
    else:
        if name == "sparse_decode_fwd":
            codes, scales, rotary = kv.split([512, 16, 128], -1)
            latents = codes.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, -1)
            kv = torch.cat([latents, rotary.view(torch.bfloat16)], -1)
        indices = indices.view(*q.shape[:-2], -1)
        rows, seen = kv.view(-1, 576)[indices], indices >= 0
    scores = q.float() @ rows.float().mT * given.get("sm_scale", given.get("softmax_scale"))
    out = scores.masked_fill(~seen[..., None, :], -torch.inf).softmax(-1) @ rows[..., :512].float()
    return lambda: (out, None, None, None)


@pytest.mark.parametrize("fields", MLA_CASES, ids=str)
def test_flashmla_is_given_the_same_problem_at_the_same_width(fields, track, monkeypatch):
    monkeypatch.setattr(Library, "is_loaded", True)
    monkeypatch.setattr(Library, "bind", flashmla_in_pytorch)
    own = problem_with(**LATENT | fields)
    theirs = contenders_of(ATTENTION, track.gpu).peers_problem(own)
    assert theirs.k_quant == ("fp8_e4m3" if own.top_k and own.is_quantized else "none")
    assert_right(flashmla.flashmla, theirs, track.device.type)


@pytest.mark.parametrize("fields", [*MLA_CASES, {"top_k": 8, "q_len": 150, "heads": 2}], ids=str)
def test_our_call_makes_the_problem_that_is_timed(fields, track, monkeypatch):
    called, problem = [], problem_with(**LATENT | fields)
    monkeypatch.setattr("autotune.api.function.runs_kernels", lambda device: False)
    monkeypatch.setattr("autotune.api.function.warn_once", lambda message: None)
    monkeypatch.setattr("autotune.api.function.count_call", lambda source, problem: called.append(problem))
    assert_right(contenders_of(ATTENTION, track.gpu).dispatched, problem, "cpu")
    assert called == [problem.replace(mix=None, min_seqlen=None)]


@pytest.mark.parametrize(
    ("bind", "fields", "reason"),
    [
        *((getattr(pytorch_peers, name), {"top_k": 8}, "no indices") for name in ("cudnn", "efficient", "flex")),
        (pytorch_peers.flash, {}, "no latent cache"),
        (fa3._from_library, {"top_k": 8}, "no indices"),
        (flashmla.flashmla, {"latent": False}, "only a latent cache"),
        (flashmla.flashmla, {"window": [7, 0]}, "no window"),
        (flashmla.flashmla, {"top_k": 64}, "a top_k that is a multiple of 128"),
        (flashmla.flashmla, {"q_len": None, "mix": "1:9+2:9"}, "the same number of queries"),
    ],
)
def test_a_peer_names_what_it_cannot_take(bind, fields, reason, monkeypatch):
    monkeypatch.setattr(Library, "is_loaded", True)
    problem = problem_with(**LATENT | fields)
    with pytest.raises(UnsupportedError, match=reason):
        bind(problem, ATTENTION.make_inputs(problem, "cpu", 0))


@pytest.mark.parametrize("peer", LIBRARIES)
def test_a_file_that_is_no_library_is_refused(peer, tmp_path):
    with pytest.raises(ValueError, match="there is no file"):
        LIBRARIES[peer].load(tmp_path / "missing.so")
    (tmp_path / "text.so").write_text("not a library")
    with pytest.raises(ValueError, match="cannot load"):
        LIBRARIES[peer].load(tmp_path / "text.so")


def test_a_given_config_runs_as_a_contender(track):
    problem = problem_with()
    ours = contenders_of(ATTENTION, track.gpu)
    assert_right(ours.with_config(ours.default_config(problem)), problem, track.device.type)
