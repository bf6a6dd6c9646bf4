"""A balanced 16-bit decode guesses at its first keys before earlier kernels end. A wrong guess must change nothing."""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import admit_next_kernel
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.runtime.launching import run_plan
from tests.kernels.decodes import SEVERAL_WARPS, config_of
from tests.kernels.solving import assert_solves


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize(
    ("batch", "fields", "prefetching_workers"),
    [
        (8, {}, 8),
        (23, {"head_dim": 64, "v_head_dim": 256, "q_len": 3}, 8),
        (8, {"page_size": 16}, 8),
        (8, {"page_size": 256, "head_dim": 64, "v_head_dim": 128}, 8),
        (8, {"page_size": 3}, 8),
        (8, {"varlen": True}, 8),
        (8, {"window": [1000, 0]}, 0),
        (2, {}, 0),
    ],
    ids=str,
)
def test_the_first_wave_prefetches_if_it_should_start_at_first_keys(
    with_lengths, small_card, batch, fields, prefetching_workers
):
    config = config_of(SEVERAL_WARPS, 2)
    for lengths in ([1280] * batch, [*[1] * (batch - 1), 1280]):  # the guess is right, then wrong
        problem, call = with_lengths(lengths, **{"head_dim": 128} | fields)
        assert (
            ATTENTION.plan(problem, config, call, small_card)[0].arguments["prefetching_workers"] == prefetching_workers
        )
        assert_solves(problem, config, call, small_card)


@triton.jit
def copy_late(source, destination, count, SIZE: tl.constexpr):
    admit_next_kernel(True)
    for _ in range(20):
        tl.inline_asm_elementwise("nanosleep.u32 10000; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
    entries = tl.arange(0, SIZE)
    tl.store(destination + entries, tl.load(source + entries, entries < count), entries < count)


@pytest.mark.gpu
@pytest.mark.parametrize("earlier_entry", [0, -(2**31), 2**31 - 1])
def test_the_block_table_may_be_written_by_the_kernel_before(with_lengths, small_card, earlier_entry):
    if small_card.capability < 90:
        pytest.skip("kernels overlap only from sm90 on")
    problem, call = with_lengths([1280] * 8, head_dim=128, page_size=16)
    check, table = ATTENTION.checker(problem, call), torch.empty_like(call.block_table)
    late_call = dataclasses.replace(call, block_table=table)
    launches = ATTENTION.plan(problem, config_of(SEVERAL_WARPS, 2), late_call, small_card)
    assert launches[0].arguments["prefetching_workers"] == 8

    def write_and_attend():
        call.out.fill_(torch.nan)
        table.fill_(earlier_entry)
        copy_late[(1,)](call.block_table, table, table.numel(), triton.next_power_of_2(table.numel()))
        run_plan(launches)

    write_and_attend()
    graph = torch.cuda.CUDAGraph()  # the host alone would launch too late for the two to overlap
    with torch.cuda.graph(graph):
        write_and_attend()
    graph.replay()
    assert check().passed, check()
