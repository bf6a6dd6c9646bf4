import gzip
import json
import re
import tracemalloc

import pytest

from autotune import InvalidInputError
from autotune.cli import main
from autotune_sweeps import load_workload
from autotune_sweeps.profiles.categories import category_of
from autotune_sweeps.profiles.reading import read_profile


def event(category, name, start, duration, **arguments):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 1,
        "tid": 1,
        "ts": start,
        "dur": duration,
        "args": arguments,
    }


def operator(name, start, duration, inputs):
    """Each input is a tensor's shape, a scalar as text, or None."""
    arguments = {
        "Input Dims": [each if isinstance(each, list) else [] for each in inputs],
        "Input type": ["c10::Half" if isinstance(each, list) else "Scalar" for each in inputs],
        "Concrete Inputs": [each if isinstance(each, str) else "" for each in inputs],
    }
    return event("cpu_op", name, start, duration, **arguments)


HEADS_FIRST, TOKENS_FIRST = [[2, 8, 512, 64]] * 3, [[2, 512, 8, 64]] * 3
TRACE = {
    "traceEvents": [
        {"ph": "M", "name": "process_name"},
        event("user_annotation", "ProfilerStep#1", 0, 100),
        event("user_annotation", "ProfilerStep#2", 100, 100),
        event("gpu_user_annotation", "attention_block", 50, 90),
        operator("aten::_flash_attention_forward", 12, 5, [*TOKENS_FIRST, None, None, "512", "512", "0.", "True"]),
        operator("aten::scaled_dot_product_attention", 10, 10, [*HEADS_FIRST, None, "0.", "True"]),
        event("cuda_runtime", "cudaLaunchKernel", 110, 2, correlation=2),
        event("cuda_runtime", "cudaLaunchKernel", 13, 2, correlation=1),
        event("kernel", "void flash_fwd_kernel<[bold]>()", 105, 25, correlation=1),
        event("kernel", "nvjet_tst_128x64", 130, 70, correlation=2),
        event("gpu_memcpy", "Memcpy DtoH", 190, 5),
    ]
}
HEADER = (
    "Name  Self CPU %  Self CPU  CPU total %  CPU total  CPU time avg  "
    "Self CUDA  Self CUDA %  CUDA total  CUDA time avg  # of Calls"
)


def table(*rows, total):
    lines = (
        f"{name}  0.00%  {cpu}  0.00%  {cpu}  0us  {gpu}  1.00%  {gpu}  0us  {calls}" for name, cpu, gpu, calls in rows
    )
    return "\n".join(["-----  ---", HEADER, "-----  ---", *lines, f"Self CUDA time total: {total}"])


TABLE = table(
    ("my step", "0.000us", "1.100ms", 2),
    ("my step", "9.000us", "0.000us", 2),
    ("ProfilerStep*", "9.000us", "0.000us", 2),
    ("aten::_flash_attention_forward", "5.000us", "300.000us", 4),
    ("Activity Buffer Request", "5.000us", "300.000us", 1),
    ("void pytorch_flash::flash_fwd_kernel<Flash_f...", "0.000us", "300.000us", 4),
    ("triton_red_fused_rms_norm_0", "3.000us", "200.000us", 4),
    ("triton_red_fused_rms_norm_0", "0.000us", "200.000us", 4),
    total="1.000ms",
)


def times(path):
    return {category.name: category.time_us for category in read_profile(path).categories()}


@pytest.mark.parametrize(
    "content",
    [
        TRACE,
        TRACE["traceEvents"],
        gzip.compress(json.dumps(TRACE).encode()),
        json.dumps(TRACE, indent=1).encode("utf-16"),
    ],
    ids=["plain", "bare list", "gzipped", "UTF-16"],
)
def test_a_trace_counts_nothing_twice(save, content):
    path = save(content)
    assert times(path) == {"matmul": 70, "attention": 25, "copies": 5}
    weights = load_workload([path]).weights
    assert {problem.describe(): calls for problem, calls in weights.items()} == {"prefill fp16 b2 h8/8 d64 s512": 1}


def test_a_kernel_belongs_to_the_step_that_launched_it(save):
    steps = {step.name: step.time_us for step in read_profile(save(TRACE)).steps}
    assert steps == {"ProfilerStep#1": {"attention": 25}, "ProfilerStep#2": {"matmul": 70, "copies": 5}}


def test_a_trace_from_torch_itself(tmp_path):
    import torch

    q, k = torch.randn(2, 4, 24, 16), torch.randn(2, 2, 40, 16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profiler:
        for _ in range(3):
            torch.nn.functional.scaled_dot_product_attention(q, k, k, torch.ones(24, 40).bool(), enable_gqa=True)
    profiler.export_chrome_trace(path := str(tmp_path / "trace.json"))
    workload = load_workload([path])
    [(problem, calls)] = workload.weights.items()
    assert (problem.describe(), calls) == ("prefill bf16 b2 h4/2 d16 s40 q24 non-causal mask", 3)
    assert "taken as bf16" in workload.notes[0]
    with pytest.raises(InvalidInputError, match="no GPU time"):
        read_profile(path)

    (tmp_path / "table").write_text(profiler.key_averages(group_by_input_shape=True).table())
    assert [(each.seqlen, each.q_len) for each in load_workload([tmp_path / "table"]).problems] == [(40, 24)]


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        (
            "flash_attn::_flash_attn_forward",
            [*TOKENS_FIRST, "0.", "0.1", "True", "127", "0", "50."],
            "prefill fp16 b2 h8/8 d64 s512 window 127,0 softcap",
        ),
        (
            "flash_attn::_flash_attn_varlen_forward",
            [[900, 8, 64], [900, 2, 64], [900, 2, 64], [5], [5], "300", "300", "0.", "0.1", "False", "-1", "-1"],
            "prefill fp16 b4 h8/2 d64 s300 non-causal varlen",
        ),
        (
            "flash_attn_3::_flash_attn_forward",
            [[3, 1, 8, 64], [99, 16, 2, 64], [99, 16, 2, 64], *[None] * 11, [3, 32], *[None] * 9, "True"],
            "decode fp16 b3 h8/2 d64 s512 page 16",
        ),
    ],
)
def test_flash_attention_operators(described, save, name, inputs, expected):
    assert described(save([operator(name, 0, 1, inputs)])) == [expected]


def test_traces_that_cannot_be_swept(described, save):
    with pytest.raises(InvalidInputError, match="cut short after event 10"):
        described(save(json.dumps(TRACE)[:-30]))
    with pytest.raises(InvalidInputError, match="record_shapes=True"):
        described(save([event("cpu_op", "aten::scaled_dot_product_attention", 0, 1)]))


@pytest.mark.parametrize("path", [r"app\model.py", r"C:\users\run.py"])
@pytest.mark.parametrize("events_before", [0, 5000])
def test_an_unescaped_backslash_is_named_with_its_line(save, path, events_before):
    events = [event("python_function", "a\\model", 0, 1)] * events_before + [event("python_function", "PATH", 0, 1)]
    text = "[" + ",\n".join(map(json.dumps, events)).replace("PATH", path) + "]"
    with pytest.raises(InvalidInputError, match=f"line {events_before + 1}: {re.escape(path)} has a backslash"):
        read_profile(save(text))


ENGINE_CALL = operator("vllm::unified_attention_with_output", 100, 10, [[888, 8, 64], [888, 1, 64], [888, 1, 64]])


def test_an_engines_trace_holds_no_lengths(described, save, capsys):
    path = save([ENGINE_CALL, event("kernel", "kernel_unified_attention_2d", 0, 30)])
    with pytest.raises(InvalidInputError, match=r"holds no sequence lengths.*AUTOTUNE_RECORD"):
        described(path)
    assert main(["profile", path]) == 0
    assert "holds no sequence lengths" in " ".join(capsys.readouterr().out.split())
    with pytest.raises(InvalidInputError, match="holds no sequence lengths"):
        described(save(table((ENGINE_CALL["name"], "5us", "30us", 1), total="30us")))


@pytest.mark.parametrize(("start", "is_left_out"), [(102, False), (0, True)])
def test_an_engines_call_is_left_out_unless_an_operator_within_it_has_shapes(save, start, is_left_out):
    known = operator("aten::scaled_dot_product_attention", start, 5, [*HEADS_FIRST, None, "0.", "True"])
    workload = load_workload([save([ENGINE_CALL, known])])
    assert [problem.seqlen for problem in workload.problems] == [512]
    assert any("no sequence lengths" in note for note in workload.notes) == is_left_out


def test_a_table_gives_the_calls_of_each_library_and_names_other_tables(save):
    text = table(
        ("aten::scaled_dot_product_attention", "5us", "0us", f"1  {HEADS_FIRST}"),
        ("aten::_flash_attention_forward", "5us", "9us", f"1  {TOKENS_FIRST}"),
        ("flash_attn::_flash_attn_forward", "5us", "9us", f"3  {[[1, 64, 4, 32]] * 3}"),
        total="18us",
    )
    workload = load_workload([save(f"{text}\n{text}")])
    assert {problem.seqlen: calls for problem, calls in workload.weights.items()} == {512: 1, 64: 3}
    assert "only the table at line 2 is read, of 2" in workload.notes[0]


def test_a_trace_is_never_held_in_memory(save):
    padding = event("python_function", "x" * 4000, 0, 1)
    path = save({"traceEvents": [padding] * 10_000 + TRACE["traceEvents"]})  # 40 MB
    tracemalloc.start()
    try:
        assert read_profile(path).total_us == 100
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace("  ", "\t"),
        TABLE.replace("  ", " "),
        "".join(f"[rank0]: 10:00:01 {line}\n" for line in TABLE.splitlines()),
        f"{TABLE}\n{TABLE}",
        "\n".join(line for line in TABLE.splitlines() if not line.startswith("my step  0.00%  9")),
    ],
    ids=["plain", "tabs", "squeezed", "logged", "twice", "an annotation's host row cut off"],
)
def test_a_table_counts_nothing_twice(save, text):
    assert times(path := save(text)) == {"attention": 300, "norm": 200}
    assert (read_profile(path).unlisted_us, read_profile(path).step_count) == (500, 2)


def test_a_table_without_kernels_uses_its_operators(save):
    rows = [("aten::mm", "5us", "60us", 1), ("aten::_flash_attention_forward", "5us", "40us", 1)]
    assert times(save(table(*rows, total="100us"))) == {"matmul": 60, "attention": 40}


def test_a_wrapped_table_is_refused(save):
    with pytest.raises(InvalidInputError, match="line 7: the row has fewer cells"):
        read_profile(save(TABLE.replace("5.000us  0us  300", "5.000us\n0us  300")))


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("void flashinfer::BatchDecodeWithPagedKVCacheKernel<1>(Params)", "attention"),
        ("fmha_cutlassF_bf16_aligned_64x128_rf_sm80", "attention"),
        ("triton_poi_fused__scaled_dot_product_flash_attention_mm_0", "other"),
        ("void vllm::reshape_and_cache_flash_kernel<half>()", "copies"),
        ("void flashinfer::norm::RMSNormKernel<8u>()", "norm"),
        ("distribution_elementwise_grid_stride_kernel<normal_kernel>", "other"),
        ("sm90_xmma_gemm_bf16bf16_bf16f32", "matmul"),
        ("sage_fwd", "attention"),
        ("reduce_segments", "attention"),
        ("message_passing_kernel", "other"),
        ("Cijk_Alik_Bljk_BBS_BH_MT64x64x16", "matmul"),
        ("fused_moe_kernel", "MoE"),
        ("ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL", "communication"),
        ("dynamic_per_token_scaled_fp8_quant_kernel", "quantization"),
    ],
)
def test_categories(name, category):
    assert category_of(name) == category


def test_the_command_ends_with_the_gain_and_the_sweep(save, capsys):
    path = save(TRACE, "my trace.json")
    assert main(["profile", path]) == 0
    *tables, gain, command, _ = capsys.readouterr().out.splitlines()
    assert gain.endswith("at most 25.0% of the GPU time, a speed-up of 1.33x.")
    assert command.endswith(f"autotune sweep '{path}'")
    assert any("<[bold]>" in line for line in tables)


def test_the_bound_allows_for_rows_that_a_table_leaves_out(save, capsys):
    assert main(["profile", save(TABLE)]) == 0
    assert "at most 80.0%" in capsys.readouterr().out
    assert main(["profile", save(TABLE), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["attention_share"], result["sweep_command"]) == (0.3, None)


PRINT_OUR_KERNELS = """
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.runtime.targets import target_named

target = target_named("sm90")
for batch, q_len in ((1, 1), (8, 1), (8, 512)):
    problem = ATTENTION.problem_from_json(dict(batch=batch, head_dim=128, q_len=q_len, seqlen=8192, kv_quant="q8_0"))
    tensors = ATTENTION.make_inputs(problem, "meta", 0)
    for config in ATTENTION.space(problem, target):
        for launch in ATTENTION.plan(problem, config, tensors, target):
            print(launch.kernel.repr(None).rpartition(".")[2])
"""


def test_our_own_kernels_count_as_attention(run_compiling):
    pytest.importorskip("triton")
    names = set(run_compiling("-c", PRINT_OUR_KERNELS).split())  # the interpreter plans no Gluon kernel
    assert names > {
        "portable_split_kv_attention",
        "swap_ab_stream_k_attention",
        "sm90_attention",
        "sm90_swap_ab_attention",
    }
    assert {name: category_of(name) for name in names} == dict.fromkeys(names, "attention")
