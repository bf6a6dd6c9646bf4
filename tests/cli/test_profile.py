"""The next command that `autotune profile` names for each part of the time."""

import json

import pytest

from autotune_sweeps.profiles.categories import is_triton
from tests.workloads.test_profiles import TRACE, event

GROUPED_GEMM = (
    "_ZN7cutlass13device_kernelINS_4gemm6kernel13GemmUniversalINS1_17GroupProblemShapeIN4cute5tupleIJlllEEEEE"
)
KERNELS = {
    "fused_moe_kernel": 400,
    "void vllm::moe::moe_align_block_size_kernel<int>(int const*)": 30,
    "void sglang::router_gemm_kernel<8>(float*)": 20,
    "kernel_unified_attention_2d": 100,
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": 150,
    "_router_triton_kernel": 10,
    "nvjet_tst_128x64_64x8_1x2_h_bz_TNT": 250,
    "triton_red_fused_rms_norm_0": 40,
}


@pytest.fixture
def profiled(cli, tmp_path):
    def run(kernels, *flags):
        events = kernels.get("traceEvents") or [event("kernel", name, 0, time) for name, time in kernels.items()]
        (path := tmp_path / "my trace.json").write_text(json.dumps(events))
        return cli("profile", path, *flags)

    return run


def test_each_part_gets_its_command_and_the_rest_is_named(profiled):
    result = json.loads(profiled(KERNELS, "--json"))
    assert [(each["time_us"], each["command"]) for each in result["tunable"]] == [
        (400, "autotune sweep MODEL --op vllm-moe"),
        (160, "autotune run -- COMMAND"),
        (100, "autotune sweep MODEL"),
    ]
    assert result["untunable_us"] == {"matmul": 250, "MoE": 50, "norm": 40}
    printed = profiled(KERNELS)
    assert "To tune experts (400.0 µs, 40.0%): autotune sweep MODEL --op vllm-moe" in printed
    assert "cannot touch the rest (340.0 µs, 34.0%): matmul 250.0 µs, MoE 50.0 µs, norm 40.0 µs." in printed
    assert "another kernel" not in printed


def test_experts_on_another_kernel_need_a_switch_of_back_end(profiled):
    printed = profiled({GROUPED_GEMM: 10})
    assert "--op vllm-moe" in printed
    assert "this run used another kernel" in printed
    assert "To tune attention" not in printed


def test_a_trace_with_shapes_is_the_workload(profiled, tmp_path):
    assert f"To tune attention (25.0 µs, 25.0%): autotune sweep '{tmp_path}/my trace.json'" in profiled(TRACE)


@pytest.mark.parametrize(
    "name",
    [
        GROUPED_GEMM,
        "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n",
        "ampere_bf16_s16816gemm_bf16_128x64",
        "kernel_cutlass_kernel_flashinfernormkernelsrmsnormRMSNormKernel_object_at__tensorptrbf16",
        "ncclDevKernel_AllReduce_Sum_bf16_RING_LL",
        "void at::native::vectorized_elementwise_kern...",
        "triton_poi_fused_add_0",
        "Memcpy DtoH",
    ],
)
def test_kernels_of_libraries_and_of_inductor_are_not_taken_for_a_users_triton(name):
    assert not is_triton(name)
