"""Timing vLLM's expert kernel, and a real engine that runs an exported file."""

import gc
import json
import weakref

import pytest

from autotune.devices import local_gpu
from autotune.ops.vllm_moe import space
from autotune.ops.vllm_moe.op import VLLM_MOE
from autotune.tuning.measuring import CudaBench, reset_outputs
from autotune_db import Store
from autotune_kernels.runtime.binding import bind_alike
from tests.ops.vllm_moe.factories import LAYER, config_at, problem_of, winners_of
from tests.store.conftest import cli as cli

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("vllm_environment")]

MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "hidden_size": LAYER["hidden"],
    "moe_intermediate_size": LAYER["intermediate"],
    "num_experts": LAYER["experts"],
    "num_experts_per_tok": LAYER["top_k"],
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 1024,
    "max_position_embeddings": 256,
}


@pytest.mark.parametrize("dtype", ["bf16", "fp8", "fp8_block"])
@pytest.mark.parametrize(("tokens", "ep"), [(1, 1), (512, 1), (48, 4)])
def test_what_is_timed_is_right_under_each_routing(dtype, tokens, ep):
    gpu = local_gpu(0)
    problem = problem_of(experts=32, hidden=7168, top_k=4, dtype=dtype, tokens=tokens, ep=ep)
    if not space.can_run(problem, gpu.target):
        pytest.skip("this card has no fp8")
    config = VLLM_MOE.default_configs(problem, gpu.target)[0]
    sets = VLLM_MOE.rotation(VLLM_MOE.make_inputs(problem, "cuda", 0))
    calls = bind_alike([VLLM_MOE.plan(problem, config, each, gpu.target) for each in sets], gpu.target)
    for inputs, call in zip(sets[:8], calls, strict=False):
        reset_outputs(VLLM_MOE, inputs)
        call()
        assert (check := VLLM_MOE.checker(problem, inputs)()).passed, check

    bench = CudaBench(VLLM_MOE.name, gpu.target, 0)
    assert bench.prepare(problem) == ""
    assert bench.screen(problem, config, float("inf")).timing.latency_us > 0


def test_weights_are_freed_without_a_garbage_collection(request):
    gpu, problem = local_gpu(0), problem_of(dtype="fp8_block")
    if not space.can_run(problem, gpu.target):
        pytest.skip("this card has no fp8")
    bench = CudaBench(VLLM_MOE.name, gpu.target, 0)
    bench.prepare(problem)
    bench.screen(problem, space.SMALLEST, float("inf"))  # compiling leaves garbage of its own
    gc.disable()
    request.addfinalizer(gc.enable)
    inputs = VLLM_MOE.make_inputs(problem, "cuda", 0)
    weights, calls = (
        weakref.ref(inputs.up.weights),
        bench.calls_for([VLLM_MOE.plan(problem, space.SMALLEST, inputs, gpu.target)]),
    )
    calls[0]()
    del inputs
    assert weights() is None


def test_an_engine_launches_the_exported_configs(cli, isolated_database, tmp_path, monkeypatch):
    from vllm import LLM, SamplingParams
    from vllm.model_executor.layers.fused_moe import fused_moe

    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    (layer,) = json.loads(cli("sweep", tmp_path, "--op=vllm-moe", "--tokens=1", "--dry-run", "--json"))
    del layer["tokens"]
    Store(isolated_database, writable=True).add(winners_of(layer, local_gpu(0).device))
    cli("db", "export", tmp_path / "configs", "--format", "vllm")
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path / "configs"))
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    fused_moe.get_moe_configs.cache_clear()

    options = {"enforce_eager": True, "kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.05}
    llm = LLM(str(tmp_path), load_format="dummy", skip_tokenizer_init=True, moe_backend="triton", **options)
    launched = []
    monkeypatch.setattr(fused_moe.fused_moe_kernel, "pre_run_hooks", [lambda *_, **named: launched.append(named)])
    llm.generate({"prompt_token_ids": [1] * 24}, SamplingParams(max_tokens=2, ignore_eos=True, detokenize=False))
    configs = [{key: named[key] for key in space.KEYS} for named in launched]
    assert configs[:4] == [config_at(24)] * 2 + [config_at(1)] * 2
