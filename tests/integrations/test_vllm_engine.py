"""Real engines on the CPU, which `make vllm` runs."""

import pytest

import autotune
from autotune_kernels.quant.formats import KV_FORMATS
from tests.integrations import engines, lone_layers, serving
from tests.integrations.features import FEATURES, Feature, tokens

pytestmark = pytest.mark.usefixtures("vllm_environment")


@pytest.fixture(autouse=True)
def _no_gpu(device):
    if device != "cpu":
        pytest.skip("test_vllm_engine_on_gpu.py does the same here")


@pytest.mark.parametrize(("cache_dtype", "kv_format", "tolerance"), [("auto", "none", 0.005), ("q8_0", "q8_0", 0.02)])
def test_our_kernels_give_transformers_log_probabilities(cache_dtype, kv_format, tolerance, tmp_path):
    # Two steps: a prompt and a chunk, and then a decode beside the last chunk. The third is a decode alone.
    waves, options = [[tokens(5, 0), tokens(25, 1)]], {"max_num_batched_tokens": 16, "block_size": 16}
    feature = Feature("llama", cache_dtype, options, waves=waves, new_tokens=2, tolerance=tolerance)
    model = feature.save(tmp_path)
    run = feature.run(tmp_path, engines.ON_CPU, {"INTERPRET_OUR_KERNELS": "1"})
    feature.assert_matches_transformers(model, run)

    config = model.config
    token_bytes = config.num_hidden_layers * config.num_key_value_heads * 2 * KV_FORMATS[kv_format].row_bytes(64)
    assert run.pages == engines.SMALL["kv_cache_memory_bytes"] // (16 * token_bytes)


def test_a_quantized_latent_cache_has_pages_of_its_own_size(tmp_path):
    # A prompt that is absorbed beside one that is decompressed, and then their decodes.
    waves, options = [[tokens(3, 0), tokens(130, 1)]], {"max_num_batched_tokens": 256, "block_size": 16}
    feature = Feature("deepseek_v3", "q8_0", options, waves=waves, new_tokens=2)
    model = feature.save(tmp_path)
    run = feature.run(tmp_path, engines.ON_CPU)
    feature.assert_matches_transformers(model, run)
    token_bytes = model.config.num_hidden_layers * KV_FORMATS["q8_0"].row_bytes(576)
    assert run.pages == engines.SMALL["kv_cache_memory_bytes"] // (16 * token_bytes)


@pytest.mark.parametrize("name", FEATURES)
def test_feature(name, tmp_path):
    """Attention is the PyTorch reference here."""
    feature = FEATURES[name]
    model = feature.save(tmp_path)
    feature.assert_matches_transformers(model, feature.run(tmp_path, engines.ON_CPU))


def test_serving_from_two_tensor_parallel_workers(tmp_path):
    serving.assert_serves(tmp_path, 2, "--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}')


@pytest.mark.parametrize(
    ("feature", "error", "message"),
    [
        (
            Feature("llama", "q8_0", {"hf_overrides": {"head_dim": 48}, "load_format": "dummy"}),
            autotune.InvalidInputError,
            "q8_0 cannot hold head_dim 48",
        ),
        (
            Feature(
                "llama",
                "q8_0",
                {
                    "speculative_config": {
                        "method": "draft_model",
                        "num_speculative_tokens": 1,
                        "kv_cache_dtype": "q4_0",
                    }
                },
            ),
            autotune.UnsupportedError,
            "q4_0 and q8_0 caches in one engine",
        ),
        (
            Feature(
                "llama", "q8_0", {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}}
            ),
            autotune.UnsupportedError,
            "a KV connector with --kv-cache-dtype q8_0",
        ),
        (Feature("deepseek_v3", "q5_0"), autotune.InvalidInputError, "a row of KV format q5_0 cannot be cut"),
        (Feature("deepseek_v3", "q8_0/q4_0"), autotune.InvalidInputError, "one KV format, not the pair q8_0/q4_0"),
        (Feature("deepseek_v3", "q8_0", {"enable_lora": True}), autotune.UnsupportedError, "LoRA on MLA's kv_b_proj"),
        (Feature("deepseek_v32"), ValueError, "sparse MLA models, such as DeepSeek-V3.2, need another back end"),
    ],
    ids=["head_dim", "two_formats", "connector", "mla_uncut_rows", "mla_pair", "mla_lora", "sparse_mla"],
)
def test_refusals_at_start_up(feature, error, message, tmp_path):
    feature.save(tmp_path)
    with pytest.raises(error, match=message):
        feature.run(tmp_path, engines.ON_CPU)


@pytest.mark.parametrize(
    ("trait", "message"),
    [
        (lone_layers.skips_validation_with_a_connector, "a KV connector with --kv-cache-dtype q8_0"),
        (lone_layers.writes_its_own_cache, "a q8_0 cache in layers.0, which the model writes itself"),
        (lone_layers.fixes_another_back_end, "a q8_0 cache in layers.1, which the model gives to TRITON_ATTN"),
    ],
)
def test_models_that_go_around_vllms_checks(trait, message):
    engines.in_a_process(lone_layers.make, trait, "auto")
    with pytest.raises(autotune.UnsupportedError, match=message):
        engines.in_a_process(lone_layers.make, trait, "q8_0")


def test_a_layer_may_read_again_what_it_has_appended():
    engines.in_a_process(lone_layers.make, lone_layers.loops, "q8_0")


def test_warm_up_reaches_the_largest_step_of_local_chunks():
    step, limits = engines.in_a_process(lone_layers.local_step_and_its_limits)
    assert step == limits
