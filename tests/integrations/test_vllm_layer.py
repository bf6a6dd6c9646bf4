"""The parts of the back end that need no vLLM."""

import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import autotune
from autotune import recording
from autotune.api.append import append_rotated, is_rotated
from autotune.integrations import vllm as plugin
from autotune.integrations.vllm.attention import Layer, Step
from autotune.integrations.vllm.cache_dtypes import CACHE_DTYPES
from autotune.integrations.vllm.pages import PageLayout
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.quant.rotation import hadamard

pytestmark = pytest.mark.filterwarnings("ignore:autotune runs its slow")


@pytest.fixture(autouse=True)
def reference_on_the_cpu(device, monkeypatch):
    """A step takes the interpreter seconds. `make vllm` runs it there."""
    if device == "cpu":
        monkeypatch.setattr("autotune.dispatch.preparing.gpu_of", lambda device: None)


def stored(values, name, fp8_scale):
    if is_rotated(name):
        return autotune.quantize_kv(hadamard(values), name).dequantize()
    if name == "none":
        return values.float()
    return autotune.quantize_kv(values.float() / fp8_scale, name).dequantize() * fp8_scale


def test_every_cache_dtype_fills_its_page_and_no_other():
    k, v = torch.randn(16, 3, 160, dtype=torch.bfloat16).split([96, 64], -1)
    for cache_dtype, formats in CACHE_DTYPES.items():
        layout = PageLayout(cache_dtype, 96, 64)
        assert layout.token_bytes == KV_FORMATS[formats[0]].row_bytes(96) + KV_FORMATS[formats[1]].row_bytes(64)
        layers = torch.zeros(3, 2, 3, 16, layout.token_bytes, dtype=torch.uint8)  # each page holds both
        caches = layout.views(layers[:, 1], torch.bfloat16, (torch.tensor(0.5), torch.tensor(2.0)))
        append_rotated(*caches, k, v, torch.arange(16, 32), None)
        assert layers.count_nonzero() == layers[1, 1].count_nonzero(), cache_dtype
        for cache, new, name, scale in zip(caches, (k, v), formats, (0.5, 2.0), strict=True):
            page = cache[1].float() if name == "none" else cache[1].dequantize()
            assert torch.equal(page, stored(new, name, scale)), cache_dtype


def test_pages_of_another_size_are_refused():
    with pytest.raises(autotune.InvalidInputError, match="pages of 128 bytes a token, and q8_0 needs 136"):
        PageLayout("q8_0", 64, 64).views(torch.zeros(1, 1, 16, 128, dtype=torch.uint8), torch.float16, (None, None))


@pytest.mark.parametrize(("cache_dtype", "causal"), [("q8_0", True), ("none/q8_0", False)])
def test_a_padded_step_and_a_layer_that_shares_its_cache(cache_dtype, causal, device):
    """One KV head and a group of 7, as tensor parallelism leaves a rank, and V with a size of its own."""
    torch.manual_seed(0)
    with torch.device(device):
        q, k, v = torch.randn(32, 7, 64).half(), torch.randn(32, 1, 64).half(), torch.randn(32, 1, 32).half()
        layout, sinks = PageLayout(cache_dtype, 64, 32), torch.randn(7)
        variants = {"scale": 0.2, "sliding_window": 6, "softcap": 3.0, "sinks": sinks}
        layer = Layer(heads=7, kv_heads=1, layout=layout, dtype=torch.float16, **variants)
        caches = layout.views(torch.zeros(3, 1, 16, layout.token_bytes, dtype=torch.uint8), torch.float16, (1, 1))
        starts, table = (torch.tensor(rows, dtype=torch.int32) for rows in ([0, 20, 20], [[2, 1], [0, 0]]))
        slots = torch.tensor([*range(32, 48), *range(16, 20), *[-1] * 4])
        step, (own, shared) = (
            Step(24, 24, 32, starts, starts.diff(), table, slots, causal),
            torch.zeros(2, 32, 7, 32).half(),
        )
        layer.attend(q, k, v, caches, step, own)
        layer.attend(q, None, None, caches, step, shared)

        kept = ((stored(x[:20, 0], name, 1), name) for x, name in zip((k, v), layout.formats, strict=True))
        keys, values = (hadamard(x) if is_rotated(name) else x for x, name in kept)
        scores = 3 * torch.tanh(0.2 * torch.einsum("qhd,kd->hqk", q[:20].float(), keys) / 3)
        behind = torch.arange(20)[:, None] - torch.arange(20)
        scores = scores.masked_fill((behind > 5) | (behind < (0 if causal else -5)), -torch.inf)
        weights = torch.cat([scores, sinks[:, None, None].expand(7, 20, 1)], -1).softmax(-1)[..., :-1]
    torch.testing.assert_close(own[:20].float(), (weights @ values).transpose(0, 1), atol=0.005, rtol=0)
    assert torch.equal(own[:20], shared[:20])
    assert not own[24:].any()


@pytest.mark.parametrize("version", ["0.34.2", "0.37.0rc1", "0.350.0", "dev"])
def test_an_unsupported_vllm_gets_one_message(version, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    monkeypatch.setattr(plugin, "logger", logging.getLogger(__name__))  # vLLM's does not propagate
    monkeypatch.setattr("multiprocessing.parent_process", lambda: None)
    plugin.register()
    monkeypatch.setattr("multiprocessing.parent_process", object)  # as in its engine and its workers
    plugin.register()
    (message,) = caplog.messages
    assert f"needs vLLM 0.35 or 0.36, and this is {version}" in message


def test_loading_the_plugin_imports_nothing_heavy(run_compiling):
    modules = run_compiling("-c", "import sys, autotune.integrations.vllm; print(*sys.modules)").split()
    assert not {"torch", "triton", "numpy", "sqlalchemy"} & set(modules)


def test_paused_calls_are_not_recorded(tmp_path):
    with autotune.record(tmp_path / "calls.jsonl"):
        with recording.paused():
            autotune.flash_attn_func(*torch.zeros(3, 1, 4, 1, 48).half())
        autotune.flash_attn_func(*torch.zeros(3, 1, 4, 1, 32).half())
    (line,) = (tmp_path / "calls.jsonl").read_text().splitlines()
    assert '"head_dim":32' in line.replace(" ", "")


def test_warm_up_on_a_fake_gpu(run_compiling, fake_driver):
    cases = Path(__file__).with_name("fake_gpu_cases.py")
    flags = ("-q", "--noconftest", "-p", "no:cacheprovider")
    output = run_compiling("-m", "pytest", cases, *flags, TRITON_LIBCUDA_PATH=fake_driver["TRITON_LIBCUDA_PATH"])
    assert "skipped" not in output.splitlines()[-1]
