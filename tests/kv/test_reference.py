"""The reference, the inputs and the checker judge every kernel, so they are themselves held to something plainer."""

import dataclasses
import math

import pytest
import torch
from torch.overrides import TorchFunctionMode

from autotune_kernels.attention import reference
from autotune_kernels.attention.check import checker
from autotune_kernels.attention.inputs import key_counts, make_inputs
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.reference import attention_reference
from autotune_kernels.kv_cache.quantized import QuantizedKV

PROBLEMS = [
    {},
    {"q_len": 50, "sinks": True},
    {"phase": "decode", "kv_quant": "q8_0/fp8_e4m3", "min_seqlen": 1, "page_size": 16, "sinks": True},
    {"varlen": True, "min_seqlen": 3, "bias": "alibi", "window": [9, 0], "softcap": True},
    {"varlen": True, "page_size": 16, "q_len": 20, "min_seqlen": 1, "kv_quant": "q5_1"},
    {"bias": "mask", "causal": False, "window": [5, 3], "q_len": 17, "dtype": "fp16", "v_head_dim": 24},
    {"dtype": "int8", "causal": False, "kv_heads": 4, "min_seqlen": 1, "varlen": True},
    {"dtype": "int8", "interleaved": True, "kv_heads": 4},
    {"dtype": "int8", "interleaved": True},
]


def problem_with(**fields):
    return AttentionProblem.from_fields({"head_dim": 64, "seqlen": 37, "batch": 3, "heads": 4, "kv_heads": 2} | fields)


def sequence_of(problem, call, index):
    """One sequence's q, k and v in fp64, and the index of its queries."""
    rows = index if call.cu_seqlens_q is None else slice(*call.cu_seqlens_q[index : index + 2])
    start = 0 if call.cache_leftpad is None else call.cache_leftpad[index]
    end = None if call.seqused_k is None else call.seqused_k[index] + call.appended
    keys_and_values = []
    for cache in (call.k, call.v):
        values = cache.dequantize() if isinstance(cache, QuantizedKV) else cache
        if problem.page_size:
            values = values[call.block_table[index]].flatten(0, 1)
        elif call.cu_seqlens_k is not None:
            values = values[slice(*call.cu_seqlens_k[index : index + 2])]
        else:
            values = values[index if call.cache_batch_idx is None else call.cache_batch_idx[index]]
        keys_and_values.append(values[start:end].flatten(2).double().repeat_interleave(problem.group_size, 1))
    return call.q[rows].flatten(2).double(), *keys_and_values, rows


def assert_matches_a_plain_loop(problem, call):
    out, lse = attention_reference(problem, call)
    left, right = (math.inf if side < 0 else side for side in problem.reach)
    for index in range(problem.batch):
        q, k, v, rows = sequence_of(problem, call, index)
        offsets = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (0 if call.top_left else len(k) - len(q))
        scores = torch.einsum("qhd,khd->hqk", q, k) * call.softmax_scale
        if call.softcap:
            scores = (scores / call.softcap).tanh() * call.softcap
        if call.alibi_slopes is not None:
            scores -= call.alibi_slopes[index, :, None, None] * offsets.abs()
        if call.mask is not None:
            scores += call.mask[index].double().log() if call.mask.dtype == torch.bool else call.mask[index]
        weights = scores.exp() * ((offsets >= -left) & (offsets <= right))
        totals = weights.sum(-1) + (0 if call.sinks is None else call.sinks.double().exp()[:, None])
        expected = torch.einsum("hqk,khd->qhd", (weights / totals[..., None]).nan_to_num(), v) * call.out_factor
        tolerance = 1e-5
        if call.out.dtype == torch.int8:
            expected, tolerance = expected.clamp(-127, 127), 0.501
        torch.testing.assert_close(out[rows].flatten(2).double(), expected, atol=tolerance, rtol=0)
        expected_lse = totals.log().masked_fill(totals == 0, math.inf)
        torch.testing.assert_close(lse.mT[rows].T.double(), expected_lse, atol=1e-5, rtol=0)


@pytest.mark.parametrize("chunk_elements", [2**24, 2**9])
@pytest.mark.parametrize("fields", PROBLEMS)
def test_reference(fields, chunk_elements, monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK_ELEMENTS", chunk_elements)
    problem = problem_with(**fields)
    assert_matches_a_plain_loop(problem, make_inputs(problem, "cpu", 0))


@pytest.mark.parametrize(
    "changes",
    [
        {"top_left": True},
        {"mask": torch.linspace(-3, 3, 5 * 37).view(5, 37).expand(3, 4, 5, 37)},
        {"seqused_k": torch.tensor([0, 0, 0])},
        {"seqused_k": torch.tensor([0, 20, 35]), "appended": 2, "cache_batch_idx": torch.tensor([2, 0, 0])},
        {"cache_leftpad": torch.tensor([0, 35, 37])},
    ],
)
def test_reference_on_what_no_problem_names(changes):
    problem = problem_with(q_len=5)
    assert_matches_a_plain_loop(problem, dataclasses.replace(make_inputs(problem, "cpu", 0), **changes))


@pytest.mark.parametrize("fields", PROBLEMS)
def test_meta_inputs_are_laid_out_as_real_ones(fields):
    def layout(value):
        if isinstance(value, QuantizedKV):
            return layout(value.codes), layout(value.scales)
        return (value.dtype, value.shape, value.stride()) if isinstance(value, torch.Tensor) else value

    real, meta = (vars(make_inputs(problem_with(**fields), device, 0)) for device in ("cpu", "meta"))
    assert list(map(layout, real.values())) == list(map(layout, meta.values()))


def test_lengths_span_their_range():
    first, *others = key_counts(problem_with(batch=128, seqlen=384, min_seqlen=1))
    assert first == 384
    assert 1 <= min(others) <= 4
    assert 380 <= max(others) <= 384


@pytest.mark.parametrize("fields", PROBLEMS)
def test_checker_passes_the_right_output_and_no_other(fields, device):
    problem = problem_with(**fields)
    call = make_inputs(problem, device, 0)
    out, lse = attention_reference(problem, call)
    call = dataclasses.replace(call, lse=lse)
    check = checker(problem, call)
    call.out.copy_(out)
    assert check().passed
    lse += 0.5
    assert not check().passed
    lse -= 0.5
    call.out.copy_(out * 0.8)
    assert not check().passed


@pytest.mark.parametrize(("dtype", "poison"), [("bf16", math.nan), ("int8", -128)])
def test_one_unwritten_element_fails_though_it_is_not_sampled(dtype, poison):
    problem = problem_with(dtype=dtype, seqlen=2100, batch=1)
    call = make_inputs(problem, "cpu", 0)
    check = checker(problem, call)
    call.out.copy_(attention_reference(problem, call)[0])
    assert check().passed
    call.out.view(2100, -1)[1, 7] = poison
    assert check().error == math.inf


@pytest.mark.parametrize("fields", [{"q_len": 1}, {"q_len": 1, "kv_quant": "q4_0"}, {"q_len": 64}])
@pytest.mark.parametrize("lost_slot", [0, 32767])
def test_one_lost_key_of_32k_fails(fields, lost_slot):
    problem = problem_with(seqlen=32768, batch=1, **fields)
    call = make_inputs(problem, "cpu", 0)
    mask = (torch.arange(32768) != lost_slot).expand(1, 4, problem.q_len, -1)
    call.out.copy_(attention_reference(problem, dataclasses.replace(call, mask=mask))[0])
    assert not checker(problem, call)().passed


class LargestResult(TorchFunctionMode):
    elements = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_a_32k_prefill_is_checked_on_sampled_rows_and_in_chunks():
    problem = problem_with(seqlen=32768, batch=1, heads=8, kv_heads=1, head_dim=16)
    call = make_inputs(problem, "cpu", 0)
    with LargestResult() as largest:
        checker(problem, call)
    # All the scores are 2**33, and those of the sampled rows half as many again as this.
    assert 0 < largest.elements <= 2**24


@pytest.mark.parametrize("left", [1022, 1024])
def test_a_window_that_is_off_by_one_fails(left):
    problem = problem_with(phase="decode", seqlen=4096, window=[1023, 0])
    call = make_inputs(problem, "cpu", 0)
    call.out.copy_(attention_reference(problem.replace(window=[left, 0]), call)[0])
    assert not checker(problem, call)().passed


@pytest.mark.parametrize("q_len", [1, 20])
def test_what_lies_before_every_window_is_not_read(q_len):
    """An engine frees those pages."""
    problem = problem_with(seqlen=68 + q_len, q_len=q_len, window=[20, 0], page_size=16)
    call = make_inputs(problem, "cpu", 0)
    expected = attention_reference(problem, call)[0]
    call.v[call.block_table[:, :2].long()] = math.nan
    call.block_table[:, 2] = 10**6
    assert torch.equal(attention_reference(problem, call)[0], expected)
