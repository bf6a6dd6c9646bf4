import struct
import sys
from pathlib import Path

import pytest

from autotune import AutotuneError, InvalidInputError
from autotune.cli import main
from autotune.workloads import load_workload

LLAMA = {"model_type": "llama", "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
QWEN = LLAMA | {"model_type": "qwen2", "num_hidden_layers": 4, "sliding_window": 4096, "max_window_layers": 2}
FLAT = {
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "sliding_window": 512,
    "layer_types": ["full_attention", "sliding_attention"],
}
MIMO = {"model_type": "mimo_v2_flash", "num_hidden_layers": 2, "num_key_value_heads": 4, "swa_num_key_value_heads": 8}
FLUX = {"_class_name": "FluxTransformer2DModel", "num_attention_heads": 24, "attention_head_dim": 128}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.mark.usefixtures("transformers")
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA, {"h16/4 d128"}),
        (QWEN | {"use_sliding_window": False}, {"h16/4 d128"}),
        (QWEN | {"use_sliding_window": True}, {"h16/4 d128", "h16/4 d128 window 4095,0"}),
        (LLAMA | {"model_type": "mistral", "sliding_window": 512}, {"h16/4 d128 window 511,0"}),
        ({"model_type": "gemma3", "text_config": {"sliding_window": 64}}, {"h8/4 d256", "h8/4 d256 window 63,0"}),
        ({"model_type": "gemma2"}, {"h8/4 d256 softcap", "h8/4 d256 window 4095,0 softcap"}),
        ({"model_type": "gemma4_text", "global_head_dim": 512}, {"h8/4 d512", "h8/4 d256 window 511,0"}),
        ({"model_type": "gpt_oss"}, {"h64/8 d64 sinks", "h64/8 d64 window 127,0 sinks"}),
        ({"model_type": "deepseek_v3"}, {"h128/128 d192/128", "h128/1 d576/512 latent"}),
        ({"model_type": "qwen3_next"}, {"h16/2 d256"}),
        ({"model_type": "bloom", "n_head": 16, "hidden_size": 1024, "offset_alibi": 100}, {"h16/16 d64 alibi"}),
        ({"model_type": "gpt_neo"}, {"h16/16 d128", "h16/16 d128 window 255,0"}),
        (FLAT | {"model_type": "gemma3"}, {"h8/2 d64", "h8/2 d64 window 511,0"}),
        (LLAMA | {"model_type": "own", "architectures": ["LlamaForCausalLM"]}, {"h16/4 d128"}),
        ({"model_type": "own", "llm_config": LLAMA}, {"h16/4 d128"}),
        (LLAMA | {"n_head": 16, "sliding_window": 64, "use_sliding_window": False, "attn_pdrop": 0.1}, {"h16/4 d128"}),
        ({"model_type": "falcon_h1", "time_step_limit": [0.0, {"__float__": "Infinity"}]}, {"h32/8 d128"}),
        ({"model_type": "gpt2", "n_head": 20, "n_embd": 1280}, {"h20/20 d64"}),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_each_kind_of_layer(layers, save, config, expected):
    assert layers(save(config)) == expected


@pytest.mark.usefixtures("transformers")
class TestConfigs:
    def test_lengths_end_at_the_context(self, described, save):
        path = save(LLAMA | {"max_position_embeddings": 131_072, "torch_dtype": "float16"})
        assert max(problem.seqlen for problem in load_workload([path]).problems) == 32_768
        assert described(path, context=65_536)[-1] == "prefill fp16 b1 h16/4 d128 s65536 q512 q8_0"
        assert "ends at 131,072" in load_workload([path], context=2**20).notes[0]

    def test_the_command_line_runs_the_model(self, save, capsys):
        assert main(["sweep", save(LLAMA), "--dry-run", "--context", "1k"]) == 0
        assert "decode bf16 b1 h16/4 d128 s1024" in capsys.readouterr().out

    def test_a_library_gets_no_tensor_without_memory(self, layers, save, monkeypatch):
        pytest.importorskip("fla")
        monkeypatch.setattr("triton.KernelInterface.__getitem__", lambda *_: pytest.fail("a kernel was launched"))
        assert layers(save({"model_type": "qwen3_next", "num_hidden_layers": 4})) == {"h16/2 d256"}

    def test_an_encoder_has_no_decode(self, described, save):
        assert described(save({"model_type": "bert"})) == ["prefill bf16 b1 h12/12 d64 s512 non-causal"]

    def test_a_models_own_code_is_not_run(self, layers, save, tmp_path):
        save("raise SystemExit('remote code ran')", "configuration.py")
        save(LLAMA | {"model_type": "own", "auto_map": {"AutoConfig": "configuration.Own"}}, "config.json")
        with pytest.raises(InvalidInputError, match=r"does not know model_type 'own'.*--heads 16/4 --head-dim 128"):
            layers(str(tmp_path))

    def test_models_that_older_transformers_cannot_run(self, layers, save):
        pytest.importorskip("transformers", "5.27")
        assert layers(save(FLAT | {"model_type": "step3p7"})) == {"h8/2 d64", "h8/2 d64 window 511,0"}
        assert layers(save({"model_type": "falcon", "alibi": True})) == {"h71/1 d64 mask"}

    def test_sliding_layers_with_heads_of_their_own(self, save):
        problems = load_workload([save(MIMO)]).problems
        assert {(each.heads, each.kv_heads, bool(each.window)) for each in problems} == {(64, 4, False), (64, 8, True)}

    @pytest.mark.parametrize("name", ["deepseek_v3", "zamba2", "gemma4", "t5", "clip"])
    def test_a_config_as_transformers_and_then_notepad_save_it(self, described, save, transformers, name):
        text = transformers.CONFIG_MAPPING[name]().to_json_string().replace("\n", "\r\n")
        assert described(save(text.encode("utf-16"), "saved")) == described(save({"model_type": name}))

    def test_a_bidirectional_window_is_halved(self, layers, save):
        path = save(FLAT | {"model_type": "gemma3_text", "use_bidirectional_attention": True})
        assert layers(path, "prefill") == {"h8/2 d64 non-causal", "h8/2 d64 window 256,256"}
        assert not layers(path, "decode")

    def test_chunks_need_a_mask_only_past_the_first(self, layers, save):
        path = save({"model_type": "llama4_text", "num_hidden_layers": 4, "attention_chunk_size": 8192})
        assert layers(path, context=8192) == {"h40/8 d128"}
        assert layers(path, "prefill", context=16384) == {"h40/8 d128", "h40/8 d128 non-causal mask"}

    def test_an_input_of_one_size_gives_its_own_lengths(self, described, save):
        assert described(save({"model_type": "vit"})) == ["prefill bf16 b1 h12/12 d64 s197 non-causal"]
        whisper = described(save({"model_type": "whisper"}))
        assert {"prefill bf16 b1 h6/6 d64 s1500 non-causal", "decode bf16 b1 h6/6 d64 s1500"} < set(whisper)
        assert "decode bf16 b1 h6/6 d64 s448" in whisper

    @pytest.mark.parametrize(
        ("config", "note"),
        [
            ({"model_type": "gemma3"}, "left out vision_config"),
            ({"model_type": "longt5"}, "left out the encoder"),
            ({"model_type": "deepseek_v32", "num_hidden_layers": 2}, "tuned as full attention"),
            ({"model_type": "mpnet"}, "computes its attention itself"),
        ],
    )
    def test_what_is_not_swept_as_it_is_called_gets_a_note(self, save, config, note):
        [only] = load_workload([save(config)]).notes
        assert note in only

    @pytest.mark.parametrize(
        ("config", "field"),
        [
            (LLAMA | {"sliding_window": 512}, "sliding_window"),
            (LLAMA | {"num_kv_heads": 2}, "num_kv_heads"),
            (LLAMA | {"causal": False}, "causal"),
            (LLAMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
            (LLAMA | {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
            (LLAMA | {"add_attention_sink_bias": True}, "add_attention_sink_bias"),
            ({"model_type": "llava", "text_config": LLAMA | {"sparse_config": {"topk": 64}}}, "sparse_config"),
            ({"model_type": "llava", "text_config": LLAMA, "num_attention_heads": 8}, "num_attention_heads"),
            ({"model_type": "bert", "position_embedding_type": "alibi"}, "position_embedding_type"),
            ({"model_type": "bert", "position_embedding_type": "relative_key"}, "position_embedding_type"),
            (MIMO | {"swa_num_key_value_heads": 2}, "swa_num_key_value_heads"),
            (LLAMA | {"model_type": "own", "window_size": 64}, "window_size"),
            (FLUX | {"num_cross_attention_heads": 20}, "num_cross_attention_heads"),
        ],
    )
    def test_a_field_that_is_not_followed_is_named(self, described, save, config, field):
        with pytest.raises(InvalidInputError, match=rf"(sets|what) {field}\b.* Give flags"):
            described(save(config))

    def test_a_model_with_too_many_modules_is_refused(self, described, save, monkeypatch):
        monkeypatch.setattr("autotune_sweeps.limits.MAX_MODULES", 500)
        with pytest.raises(InvalidInputError, match="past the limit of 500 modules"):
            described(save({"model_type": "nllb-moe", "num_experts": 10**9}))

    def test_an_id_fetches_the_config_alone(self, layers, save, monkeypatch):
        files = {("owner/model", "config.json"): save(LLAMA)}
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *request: files[request])
        assert layers("owner/model") == {"h16/4 d128"}
        with pytest.raises(InvalidInputError, match=r"Hugging Face gave no config\.json"):
            layers("owner/other")

    @pytest.mark.parametrize(
        ("config", "message"),
        [
            ({"model_type": "mamba"}, "no attention layers"),
            ({"model_type": "qwen2_vl_vision"}, "Give flags"),
            ({"_class_name": "UNet2DConditionModel", "attention_head_dim": 8}, "no diffusion transformer"),
            ({"name": "a package"}, "no model's config"),
            (LLAMA | {"num_attention_heads": "many"}, "num_attention_heads"),
            (LLAMA | {"num_key_value_heads": 5}, "16 heads do not divide among 5"),
        ],
    )
    def test_configs_that_cannot_be_tuned(self, described, save, config, message):
        with pytest.raises(InvalidInputError, match=message):
            described(save(config))


def test_a_diffusion_transformer_is_not_causal(described, save):
    assert described(save(FLUX | {"joint_attention_dim": 4096})) == [
        f"prefill bf16 b1 h24/24 d128 s{length} non-causal" for length in (512, 4096)
    ]


def test_without_transformers_the_error_names_the_extra(described, save, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(AutotuneError, match="`hf` extra"):
        described(save(LLAMA))


@pytest.fixture
def write_gguf(tmp_path):
    """The gguf package writes the files that our reader is held to."""
    gguf = pytest.importorskip("gguf")

    def write(architecture, *, big_endian=False, **facts):
        order = gguf.GGUFEndian.BIG if big_endian else gguf.GGUFEndian.LITTLE
        writer = gguf.GGUFWriter(path := tmp_path / "model", architecture, endianess=order)
        writer.add_token_list(["a", "bé", "c"])
        writer.add_token_scores([0.5, 1.5, 2.5])
        for name, value in facts.items():
            getattr(writer, f"add_{name}")(value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return str(path)

    return write


GEMMA = {"head_count": 16, "head_count_kv": 8, "key_length": 256, "value_length": 256, "sliding_window": 1024}
MLA = {"head_count": 128, "kv_lora_rank": 512, "rope_dimension_count": 64}
MLA_LAYERS = {"h128/128 d192/128", "h128/1 d576/512 latent"}


@pytest.mark.parametrize(
    ("architecture", "facts", "expected"),
    [
        ("llama", {"head_count": 32, "embedding_length": 4096}, {"h32/32 d128"}),
        ("gemma3", GEMMA, {"h16/8 d256", "h16/8 d256 window 1023,0"}),
        ("gemma3", GEMMA | {"big_endian": True}, {"h16/8 d256", "h16/8 d256 window 1023,0"}),
        ("gemma2", GEMMA | {"sliding_window": 0}, {"h16/8 d256 softcap"}),
        ("gpt-oss", GEMMA | {"sliding_window_pattern": [True, True]}, {"h16/8 d256 window 1023,0 sinks"}),
        ("lfm2", {"head_count": 32, "head_count_kv": [0, 0, 8], "embedding_length": 2048}, {"h32/8 d64"}),
        ("deepseek2", MLA | {"head_count_kv": 128, "key_length": 192, "value_length": 128}, MLA_LAYERS),
        (
            "deepseek2",
            MLA
            | {
                "head_count_kv": 1,
                "key_length": 576,
                "value_length": 512,
                "key_length_mla": 192,
                "value_length_mla": 128,
            },
            MLA_LAYERS,
        ),
    ],
)
def test_gguf(layers, write_gguf, architecture, facts, expected):
    assert layers(write_gguf(architecture, **facts)) == expected


def cached(source):
    """How many layers keep (KV heads, K's size, V's size, tokens), or None if that is not known."""
    cache = load_workload([source]).caches.get(source)
    return cache and {layer: count for layer, count in cache.layers.items() if count}


@pytest.mark.usefixtures("transformers")
@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA | {"num_hidden_layers": 3}, {(4, 128, 128, None): 3}),
        ({"model_type": "gemma3_text", "num_hidden_layers": 12}, {(4, 256, 256, None): 2, (4, 256, 256, 4096): 10}),
        ({"model_type": "gemma3n_text"}, {(2, 256, 256, None): 4, (2, 256, 256, 512): 16}),  # 15 of 35 share a cache
        ({"model_type": "deepseek_v3", "num_hidden_layers": 2}, {(1, 576, 0, None): 2}),
        ({"model_type": "qwen3_next", "num_hidden_layers": 8}, {(2, 256, 256, None): 2}),
        ({"model_type": "llama4_text", "num_hidden_layers": 4}, {(8, 128, 128, None): 4}),
        ({"model_type": "bloom", "n_head": 16, "hidden_size": 1024, "n_layer": 5}, {(16, 64, 64, None): 5}),
        ({"model_type": "bert"}, None),
    ],
)
def test_a_configs_caches_are_counted(save, config, expected):
    assert cached(save(config)) == expected


@pytest.mark.parametrize(
    ("architecture", "facts", "expected"),
    [
        ("gemma3", {"sliding_window": 1024}, {(8, 256, 256, None): 8, (8, 256, 256, 1024): 40}),
        ("llama", {}, {(8, 256, 256, None): 48}),
        ("qwen3next", {"ssm_state_size": 128, "full_attention_interval": 4}, {(8, 256, 256, None): 12}),
        ("other", {"ssm_state_size": 128}, None),
        ("other", {"sliding_window": 1024}, None),
    ],
)
def test_a_ggufs_caches_are_counted_where_its_header_allows(write_gguf, architecture, facts, expected):
    sizes = {"block_count": 48, "head_count": 16, "head_count_kv": 8, "key_length": 256}
    assert cached(write_gguf(architecture, **sizes, **facts)) == expected


def test_gguf_context(write_gguf):
    problems = load_workload([write_gguf("gemma3", **GEMMA, context_length=8192)]).problems
    assert max(problem.seqlen for problem in problems) == 8192


def test_damaged_gguf(described, write_gguf, save):
    whole = Path(write_gguf("gemma3", **GEMMA)).read_bytes()
    huge_key = whole[:24] + struct.pack("<Q", 2**60) + whole[32:]
    for content in (huge_key, *(whole[:length] for length in range(4, len(whole), 7))):
        with pytest.raises(InvalidInputError, match="damaged or cut short"):
            described(save(content))
