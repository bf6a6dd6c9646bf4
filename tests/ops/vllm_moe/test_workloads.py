"""Expert layers from models and flags, with no vLLM."""

import json
import re

import pytest

from autotune.ops.vllm_moe import space
from autotune.ops.vllm_moe.models import read_config
from autotune.ops.vllm_moe.problem import TOKEN_COUNTS, MoeProblem
from autotune_db import Store, Toolchain
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from tests.ops.vllm_moe.factories import LAYER, config_at, problem_of, winners_of

QWEN = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
KIMI = QWEN | {"model_type": "kimi_linear", "moe_intermediate_size": 1024}
DBRX = {
    "model_type": "dbrx",
    "d_model": 6144,
    "ffn_config": {"ffn_hidden_size": 10752, "moe_num_experts": 16, "moe_top_k": 4},
}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in LAYER.items()]


def compressed(weights, activations=FP8):
    groups = {"group_0": {"weights": weights, "input_activations": activations}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}


@pytest.fixture
def listed(cli, tmp_path):
    def run(config, *flags, status=0, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding=encoding)
        return cli("sweep", tmp_path, "--op=vllm-moe", "--dry-run", *flags, status=status)

    return run


@pytest.mark.parametrize(
    ("config", "flags", "layer"),
    [
        (QWEN, (), "bf16 e128 n768 h2048 top8"),
        (QWEN | {"torch_dtype": "float16"}, ("--tp=2",), "fp16 e128 n384 h2048 top8"),
        (QWEN, ("--tp=8", "--ep=8"), "bf16 e128 n768 h2048 top8 ep8"),
        (QWEN, ("--tp=8", "--ep=4"), "bf16 e128 n384 h2048 top8 ep4"),
        (QWEN, ("--tp=2", "--ep=16"), "bf16 e128 n768 h2048 top8 ep16"),
        (QWEN, ("--dtype=FP8", "--experts=129", "--top-k=9"), "fp8 e129 n768 h2048 top9"),
        (QWEN | BLOCKS, ("--tp=2",), "fp8_block e128 n384 h2048 top8"),
        (QWEN | BLOCKS, ("--tp=4",), "fp8_block e128 n192 h2048 top8 block64"),
        (QWEN | BLOCKS, ("--tp=16",), "fp8_block e128 n128 h2048 top8"),
        (QWEN | BLOCKS, ("--tp=8", "--intermediate=1408"), "fp8_block e128 n256 h2048 top8"),
        (KIMI, ("--tp=2",), "bf16 e128 n512 h2048 top8"),
        (KIMI, ("--tp=8",), "bf16 e128 n256 h2048 top8"),
        (KIMI, ("--tp=16", "--ep=2"), "bf16 e128 n128 h2048 top8 ep2"),
        (DBRX, (), "bf16 e16 n10752 h6144 top4"),
        (QWEN | {"moe_intermediate_size": None, "expert_hidden_dim": 512}, (), "bf16 e128 n512 h2048 top8"),
        (QWEN | BLOCKS | {"model_type": "deepseek_v4", "expert_dtype": "fp8"}, (), "fp8_block e128 n768 h2048 top8"),
        (QWEN | BLOCKS, ("--dtype=bf16",), "bf16 e128 n768 h2048 top8"),
        ({"text_config": QWEN} | BLOCKS, (), "fp8_block e128 n768 h2048 top8"),
        (QWEN | {"quantization_config": {"quant_method": "fp8"}}, (), "fp8 e128 n768 h2048 top8"),
        (QWEN | {"quantization_config": {"quant_algo": "FP8"}}, (), "fp8 e128 n768 h2048 top8"),
        (QWEN | compressed(FP8), (), "fp8 e128 n768 h2048 top8"),
        (QWEN | compressed(FP8 | {"block_structure": [128, 128]}), (), "fp8_block e128 n768 h2048 top8"),
        (QWEN | {"quantization_config": {"quant_method": "awq"}}, ("--dtype=bf16",), "bf16 e128 n768 h2048 top8"),
        (QWEN | {"num_experts_per_tok": [8, 8], "mlp_hidden_act": "relu2"}, (), "bf16 e128 n768 h2048 top8 ungated"),
    ],
)
def test_a_model_gives_its_layer_at_each_count(listed, config, flags, layer):
    assert listed(config, *flags).splitlines() == [*(f"{layer} t{tokens}" for tokens in TOKEN_COUNTS), "18 problems"]


def test_layers_with_sizes_of_their_own_are_each_tuned(listed):
    blocks = [
        {"block_type": "moe", "moe_intermediate_size": 512, "num_experts_per_tok": 4},
        {"block_type": "mamba"},
        *[{"block_type": "moe", "n_routed_experts": 64}] * 2,
    ]
    lines = listed(QWEN | {"block_configs": blocks}, "--tokens=1").splitlines()
    assert lines == ["bf16 e128 n512 h2048 top4 t1", "bf16 e64 n768 h2048 top8 t1", "2 problems"]


class TestModelOptsOwnFile:
    NAME = "hf_quant_config.json"

    @staticmethod
    def stating(algorithm):
        return json.dumps({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}})

    @pytest.mark.parametrize(
        ("config", "algorithm", "dtype"),
        [(QWEN, "FP8", "fp8"), (QWEN, "fp8", "fp8"), (QWEN, None, "bf16"), (QWEN | BLOCKS, "NVFP4", "fp8_block")],
    )
    def test_it_counts_where_the_config_states_nothing(self, listed, tmp_path, config, algorithm, dtype):
        (tmp_path / self.NAME).write_text(self.stating(algorithm), encoding="utf-16")
        assert listed(config).split()[0] == dtype

    @pytest.mark.parametrize(("name", "dtype"), [("config.json", "fp8"), ("another.json", "bf16")])
    def test_it_goes_only_with_config_json(self, cli, tmp_path, name, dtype):
        (tmp_path / self.NAME).write_text(self.stating("FP8"))
        (tmp_path / name).write_text(json.dumps(QWEN))
        assert cli("sweep", tmp_path / name, "--op=vllm-moe", "--dry-run").split()[0] == dtype

    @pytest.mark.parametrize(
        ("text", "cause"),
        [
            (stating("NVFP4"), "'NVFP4' cannot be tuned"),
            ("{", f"{NAME}: not valid JSON"),
            ("[]", f"{NAME}: the file must hold one JSON object"),
            ('{"quantization": 8}', f"{NAME} has no quant_algo"),
        ],
    )
    def test_refusals_name_the_cause(self, listed, tmp_path, text, cause):
        (tmp_path / self.NAME).write_text(text)
        assert cause in listed(QWEN, status=2)

    def test_an_id_fetches_it_if_the_model_has_it(self, cli, tmp_path, monkeypatch):
        errors = pytest.importorskip("huggingface_hub.errors")
        (tmp_path / self.NAME).write_text(self.stating("FP8"))
        (tmp_path / "config.json").write_text(json.dumps(QWEN))
        failures = {"owner/plain": errors.EntryNotFoundError("404"), "owner/busy": OSError("503")}

        def download(model_id, name):
            if name == self.NAME and model_id in failures:
                raise failures[model_id]
            return tmp_path / name

        monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
        sweep = ("sweep", "--op=vllm-moe", "--dry-run")
        assert [cli(*sweep, model).split()[0] for model in ("owner/fp8", "owner/plain")] == ["fp8", "bf16"]
        assert f"gave no {self.NAME} for it (503)" in cli(*sweep, "owner/busy", status=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_however_it_was_saved(listed, encoding):
    assert listed(QWEN, encoding=encoding) == listed(QWEN)


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ({"model_type": "llama", "hidden_size": 4096}, (), "dense model"),
        (QWEN | {"enable_moe_block": False}, (), "dense model"),
        ({"name": "x"}, (), "no model's config"),
        (QWEN | {"num_experts_per_tok": None}, (), "needs top_k.*--top-k"),
        (QWEN | {"num_experts": "many"}, (), "num_experts: experts must be a whole number"),
        (QWEN | {"quantization_config": {"quant_method": "mxfp4"}}, (), "'mxfp4' cannot be tuned"),
        (QWEN | {"quantization_config": "fp8"}, (), "must be an object"),
        (QWEN | BLOCKS | {"expert_dtype": "fp4"}, (), "'fp4' cannot be tuned"),
        (QWEN | compressed(FP8, None), (), "cannot be tuned"),
        (QWEN | compressed(FP8 | {"strategy": "group"}), (), "cannot be tuned"),
        (QWEN | BLOCKS | {"model_type": "deepseek_v4"}, (), "'fp4' cannot be tuned"),
        (QWEN | {"quantization_config": {"quant_method": "fp8", "store_dtype": "mxfp4"}}, (), "'mxfp4' cannot be"),
        (QWEN | {"quantization_config": {"quant_method": "fbgemm_fp8"}}, (), "'fbgemm_fp8' cannot be tuned"),
        (QWEN | {"model_type": "jetmoe"}, (), "neither vLLM nor SGLang runs jetmoe"),
        (QWEN | BLOCKS, ("--tp=32", "--ep=2"), "no block of fp8 scales divides intermediate 48"),
        (QWEN | BLOCKS, ("--tp=2", "--intermediate=96"), "no block of fp8 scales divides intermediate 48"),
        (QWEN, ("--tp=5",), "--tp 5 does not divide"),
        (QWEN, ("--ep=3",), "--ep 3 does not divide 128.*--experts 126,129"),
        (QWEN, ("--tp=6", "--ep=4"), "neither of"),
        (QWEN, ("--top-k=200",), "cannot go to 200 of 128"),
        (QWEN, ("--experts=1k",), "past the limit of 992"),
        (QWEN, ("--tokens=0",), "tokens must be a whole number"),
        (QWEN, ("--tokens=4,096",), "ambiguous"),
        (QWEN, ("--head-dim=64",), "no field 'head_dim'"),
        (QWEN, ("--context=4k",), "use --tokens"),
    ],
)
def test_refusals_name_the_cause(listed, config, flags, cause):
    assert re.search(cause, listed(config, *flags, status=2))


@pytest.mark.parametrize(
    "model_type",
    [
        "mixtral",
        "qwen3_next",
        "deepseek_v3",
        "glm4_moe",
        "ernie4_5_moe",
        "minimax_m2",
        "nemotron_h",
        "qwen3_5_moe_text",
    ],
)
def test_the_sizes_are_those_of_the_models_own_weights(model_type):
    import torch

    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        weights = dict(transformers.AutoModel.from_config(config).named_parameters())
    (fields,) = read_config(json.loads(config.to_json_string(use_diff=False)), {}.get).grids[0].rows()
    problem = MoeProblem.from_fields(fields | {"tokens": 1})
    shapes = {tuple(weight.shape) for name, weight in weights.items() if ".experts." in name}
    assert shapes == {(problem.experts, *matrix) for matrix in problem.matrices}


def test_what_a_dry_run_prints_is_a_workload(listed, cli, tmp_path):
    printed = listed(QWEN | BLOCKS, "--tp=8", "--ep=2", "--tokens=1,8k", "--json")
    (file := tmp_path / "problems.json").write_text(printed)
    assert cli("sweep", file, "--op=vllm-moe", "--dry-run", "--json") == printed


def test_a_sweep_says_that_it_needs_vllm(cli):
    assert "vLLM is not installed" in cli("sweep", "--op=vllm-moe", "--gpu=sm86", *FLAGS, status=2)


def test_what_was_tuned_beside_vllm_is_looked_up_and_kept_without_it(cli, isolated_database):
    triton = winners_of()[0].toolchain.triton
    Store(isolated_database, writable=True).add(winners_of(toolchain=Toolchain(triton, "its kernel's hash")))
    (answer,) = json.loads(cli("query", "--op=vllm-moe", "--gpu=H100", *FLAGS, "--tokens=250", "--json"))
    assert (answer["config"], answer["source"], answer["stale"]) == (config_at(256), "nearest", False)
    assert "Dropped 0 winners" in cli("db", "prune", "--op=vllm-moe", "--drop-winners")
    assert len(json.loads(cli("query", "--op=vllm-moe", "--dtype=bf16", "--ep=1", "--json"))) == len(TOKEN_COUNTS)


@pytest.mark.parametrize("arch", KNOWN_TARGETS)
@pytest.mark.parametrize("changes", [{}, {"tokens": 4096, "top_k": 16}, {"dtype": "fp8_block", "intermediate": 96}])
def test_a_space_is_empty_only_where_the_card_has_no_fp8(arch, changes):
    problem = problem_of(**changes)
    configs = space.space(problem, KNOWN_TARGETS[arch])
    assert bool(configs) == (not problem.is_fp8 or arch not in ("sm80", "sm86"))
    assert all(config["BLOCK_SIZE_K"] == 32 for config in configs if problem.block)
