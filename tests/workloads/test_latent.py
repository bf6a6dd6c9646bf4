"""MLA and sparse attention in workloads."""

import json

import pytest

from autotune import InvalidInputError
from autotune.workloads import load_workload
from autotune_sweeps import parse_axes

DEEPSEEK = {"model_type": "deepseek_v3", "num_hidden_layers": 1, "max_position_embeddings": 163_840}
SPARSE = "decode bf16 b1 h32/1 d576/512 s32768 top 2048 latent"


@pytest.fixture
def deepseek(tmp_path):
    pytest.importorskip("transformers")

    def save(**fields):
        (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK | fields))
        return str(tmp_path)

    return save


def test_flags_files_and_tables_take_the_same_fields(save, described):
    fields = {"q_len": 1, "kv_heads": 1, "head_dim": 576, "v_head_dim": 512, "seqlen": "32k", "latent": "true"}
    both = [SPARSE, SPARSE.replace(" top 2048", "")]
    assert described(**fields, top_k="2k,none") == both
    lines = "".join(f'{name} = "{value}"\n' for name, value in fields.items())
    assert described(save(f'[[grid]]\n{lines}top_k = [2048, "none"]')) == both
    row = ",".join(map(str, fields.values()))
    assert described(save(f"{','.join(fields)},topk\n{row},2048\n{row},none")) == both


def test_a_format_is_the_latent_caches_and_not_that_of_decompressed_keys(deepseek, described):
    problems = load_workload([deepseek()], parse_axes({"kv_quant": "q8_0"})).problems
    assert {(each.head_dim, each.latent, each.k_quant) for each in problems} == {
        (192, False, "none"),
        (576, True, "q8_0"),
    }
    assert not any(each.top_k for each in problems)
    with pytest.raises(InvalidInputError, match="q5_0 cannot be cut"):
        described(deepseek(), kv_quant="q5_0")


@pytest.mark.parametrize("engine", [None, "vllm"])
def test_a_config_with_index_topk_has_a_sparse_decode_too(deepseek, engine):
    problems = load_workload([deepseek(index_topk=2048)], tp=4, engine=engine).problems
    assert [each.describe() for each in problems if each.top_k] == [SPARSE]


@pytest.mark.parametrize("context", [100, 4096, 131_072])
def test_an_engines_sweep_has_each_kind_of_step_that_the_back_end_warms(deepseek, context, monkeypatch):
    import torch

    from autotune.integrations.vllm.attention import Layer
    from autotune.integrations.vllm.latent import LatentLayer
    from autotune.integrations.vllm.pages import PageLayout
    from autotune.integrations.vllm.report import describe_configs
    from autotune.integrations.vllm.warmup import Limits, Warmup

    warmed, layout = [], PageLayout("q8_0", 576, 512, latent=True)
    monkeypatch.setattr(Warmup, "_compile", lambda self, problems, *others: warmed.extend(problems))
    layer = LatentLayer(Layer(heads=16, kv_heads=1, layout=layout, dtype=torch.bfloat16, scale=1.0), 192, 128)
    Warmup().run_latent(layer, 64, 128, Limits(256, 8192, context), torch.device("cpu"))
    advice = describe_configs(dict.fromkeys(warmed, "default"), "MODEL", 8, context)
    assert advice.endswith(f"--engine vllm --context {context} --tp 8 --dtype bf16 --page-size 64 --kv-quant q8_0")

    axes = parse_axes({"page_size": 64, "kv_quant": "q8_0"})
    swept = load_workload([deepseek()], axes, tp=8, context=context, engine="vllm").problems
    assert set(swept) <= set(warmed)
    assert {str(each.kind()) for each in swept} == {str(each.kind()) for each in warmed}


def test_a_latent_cache_has_a_size_only_in_formats_that_can_hold_it(deepseek):
    (cache,) = load_workload([deepseek()], context=1000).caches.values()
    assert cache.size("q8_0", "q8_0", tp=8) == 1000 * 612
    with pytest.raises(InvalidInputError, match="q5_1 cannot be cut"):
        cache.size("q5_1", "q5_1")
