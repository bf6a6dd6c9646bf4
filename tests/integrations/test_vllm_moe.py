"""The vllm-moe op against the installed vLLM: its kernel, on a GPU or in the interpreter, and its lookup."""

import importlib
import json
import math
import re
import runpy
from pathlib import Path

import pytest
import torch

from autotune.devices import Gpu, local_gpu
from autotune.lookup.answers import target_of
from autotune.ops.configs import default_configs
from autotune.ops.vllm_moe import installed, space
from autotune.ops.vllm_moe.op import VLLM_MOE
from autotune.ops.vllm_moe.problem import TOKEN_COUNTS
from autotune.tuning.measuring import reset_outputs
from autotune_db import Device, Store
from autotune_kernels.runtime.launching import run_plan
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from tests.ops.vllm_moe.factories import config_at, problem_of, winners_of
from tests.store.conftest import cli as cli
from tests.store.factories import H100, RTX_3060

pytestmark = pytest.mark.usefixtures("vllm_environment")

H200_NVL = Device("sm90", "NVIDIA H200 NVL", 132, 232_448)


def sort_by_expert(ids, experts, rows, sorted_ids, expert_ids, padded, expert_map, *_):
    """What vLLM's CUDA op does."""
    ids = ids.flatten() if expert_map is None else expert_map[ids.flatten()]
    sorted_ids.fill_(len(ids))
    padded.zero_()
    for expert in ids[ids >= 0].unique():
        own, start = (ids == expert).nonzero().flatten(), int(padded)
        sorted_ids[start : start + len(own)] = own
        padded += math.ceil(len(own) / rows) * rows
        expert_ids[start // rows : int(padded) // rows] = expert


@pytest.fixture
def vllm(device, monkeypatch):
    module = importlib.import_module(installed.MODULE)
    if device == "cpu":
        monkeypatch.setattr(module.ops, "moe_align_block_size", sort_by_expert)
    return module


@pytest.fixture
def solved(vllm, device):
    def solve(problem, config=space.SMALLEST):
        if problem.dtype == "bf16" and device == "cpu":
            pytest.skip("the interpreter has no bf16 matmul")
        target = local_gpu(0).target if device == "cuda" else KNOWN_TARGETS["sm90"]
        if not space.can_run(problem, target):
            pytest.skip("this card has no fp8")
        inputs = VLLM_MOE.make_inputs(problem, device, 0)
        check = VLLM_MOE.checker(problem, inputs)
        reset_outputs(VLLM_MOE, inputs)
        run_plan(VLLM_MOE.plan(problem, config, inputs, target))
        return inputs, check

    return solve


@pytest.fixture
def vllms_choice(vllm, monkeypatch):
    def choose(problem, card):
        monkeypatch.setattr(vllm.current_platform, "get_device_name", lambda index: card)
        vllm.get_device_name_as_file_name.cache_clear()
        vllm.get_moe_configs.cache_clear()
        up, down = ((problem.local_experts, *matrix) for matrix in problem.matrices)
        dtype = vllm._get_config_dtype_str(torch.bfloat16, use_fp8_w8a8=problem.is_fp8)
        block_shape = [problem.block] * 2 if problem.block else None
        return vllm.try_get_optimal_moe_config(up, down, problem.top_k, dtype, problem.tokens, block_shape)

    yield choose
    vllm.get_device_name_as_file_name.cache_clear()
    vllm.get_moe_configs.cache_clear()


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "bf16", "tokens": 24},
        {"dtype": "fp16", "tokens": 1},
        {"dtype": "fp16", "tokens": 70, "experts": 4, "intermediate": 72, "gated": False},
        {"dtype": "fp16", "tokens": 1, "ep": 8},
        {"dtype": "fp8", "tokens": 9, "ep": 2},
        {"dtype": "fp8_block", "tokens": 2},
        {"dtype": "fp8_block", "tokens": 5, "intermediate": 96},
    ],
    ids=str,
)
def test_vllms_kernel_agrees_with_the_reference(solved, changes):
    _, check = solved(problem_of(**{"hidden": 256, "intermediate": 128} | changes))
    assert 0 < check().error <= check().tolerance


@pytest.mark.parametrize("projection", ["up", "down"])
@pytest.mark.parametrize("fault", ["a row is left out", "all is a little off"])
def test_the_check_fails_a_wrong_result(solved, projection, fault):
    inputs, check = solved(problem_of(dtype="fp16", tokens=12, hidden=64, intermediate=32))
    out = getattr(inputs, projection).out.flatten(0, 1)
    right = out.clone()
    if fault == "all is a little off":
        out *= 1.01
        assert not check().passed
    for row in range(len(out)) if fault == "a row is left out" else ():
        out.copy_(right)[row, -1] = math.nan
        assert not check().passed


def test_routings_differ_and_each_moves_on_to_other_weights(vllm, device):
    sets = VLLM_MOE.rotation(VLLM_MOE.make_inputs(problem_of(experts=64, tokens=2), device, 0))
    slots = [slot for each in sets for slot in each.routings[0].slots.unique().tolist()]
    assert len(sets) >= 8
    assert len(set(slots[:32])) == len(slots[:32])
    assert len({tuple(each.routings[0].weights.flatten().tolist()) for each in sets}) == len(sets)


@pytest.mark.parametrize("device_", [H100, H200_NVL, RTX_3060], ids=lambda device: device.name)
@pytest.mark.parametrize(
    "layer",
    [
        {"experts": 128, "intermediate": 384},
        {"experts": 512, "intermediate": 384, "ep": 4},
        {"experts": 512, "intermediate": 256, "dtype": "fp8_block"},
        {"experts": 8, "intermediate": 3584, "dtype": "fp8"},
        {"experts": 24, "intermediate": 192, "dtype": "fp8_block"},
    ],
    ids=str,
)
def test_the_default_is_what_vllm_would_run(vllms_choice, device_, layer):
    gpu = Gpu(device_, target_of(device_))
    for problem in (problem_of(**layer, tokens=tokens) for tokens in (*TOKEN_COUNTS, 3, 200, 9000)):
        expected = [space.as_launched(problem, vllms_choice(problem, device_.name))]
        assert default_configs(VLLM_MOE, problem, gpu)[:1] == (expected if space.can_run(problem, gpu.target) else [])


def test_every_config_that_vllm_ships_for_a_layer_that_we_take_is_legal():
    files = installed.source_file().with_name("configs").glob("*NVIDIA*.json")
    pattern = r"E=(\d+),N=(\d+),device_name=([^,]+?)(,dtype=fp8_w8a8)?(,block_shape=\[128,128\])?\.json"
    names = [match for file in files if (match := re.fullmatch(pattern, file.name))]
    assert len(names) > 100
    for _, experts, intermediate, card, fp8, block in ((name[0], *name.groups()) for name in names):
        dtype = "fp8_block" if block else "fp8" if fp8 else "bf16"
        for tokens in TOKEN_COUNTS if not block or int(intermediate) % 128 == 0 else ():
            problem = problem_of(experts=experts, intermediate=intermediate, top_k=1, dtype=dtype, tokens=tokens)
            assert space.is_legal(problem, installed.shipped_config(problem, card), KNOWN_TARGETS["sm90"]), problem


@pytest.mark.parametrize("device_", [H100, H200_NVL], ids=lambda device: device.name)
@pytest.mark.parametrize(
    "layer",
    [{"experts": 128, "intermediate": 384}, {"dtype": "fp8", "ep": 2}, {"dtype": "fp8_block", "intermediate": 192}],
    ids=str,
)
def test_vllm_reads_an_export(vllms_choice, cli, isolated_database, tmp_path, monkeypatch, device_, layer):
    Store(isolated_database, writable=True).add(winners_of(layer, device_))
    cli("db", "export", tmp_path, "--format", "vllm")
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    for tokens in TOKEN_COUNTS:
        assert vllms_choice(problem_of(**layer, tokens=tokens), device_.name) == config_at(tokens)


def test_an_export_keeps_what_vllm_ships_for_further_counts(
    vllms_choice, cli, isolated_database, tmp_path, monkeypatch
):
    layer = {"experts": 128, "intermediate": 704, "dtype": "fp8"}
    problem = problem_of(**layer, tokens=8192)
    own = vllms_choice(problem, H100.name)
    Store(isolated_database, writable=True).add(winners_of(layer))
    cli("db", "export", tmp_path, "--format", "vllm")
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    assert vllms_choice(problem, H100.name) == own
    assert vllms_choice(problem_of(**layer, tokens=4096), H100.name) == config_at(4096)


@pytest.mark.parametrize("device_", [H100, H200_NVL], ids=lambda device: device.name)
def test_the_benchmark_has_two_layers_with_a_shipped_file_and_three_without(device_):
    layers = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/integrations/vllm_moe.py"))["LAYERS"].values()
    shipped = [layer["dtype"] for layer in layers if installed.shipped_configs(problem_of(**layer), device_.name)]
    assert (shipped, len(layers)) == (["bf16", "fp8_block"], 5)


def test_a_sweep_with_no_gpu_compiles_and_exports_nothing(run_compiling, cli, tmp_path):
    flags = ["--experts=16", "--intermediate=256", "--hidden=512", "--top-k=2", "--tokens=4", "--trials=2", "--json"]
    command = ["-m", "autotune", "sweep", "--op=vllm-moe", "--gpu=sm80", *flags]
    (result,) = json.loads(run_compiling(*command, CUDA_VISIBLE_DEVICES=""))
    assert result["config"].keys() == set(space.KEYS)
    assert "never timed" in cli("db", "export", tmp_path / "configs", "--format", "vllm", status=2)
    assert not (tmp_path / "configs").exists()


def test_problems_with_one_compile_key_share_their_binaries(run_compiling):
    run_compiling(Path(__file__).with_name("vllm_moe_binaries.py"), CUDA_VISIBLE_DEVICES="")
