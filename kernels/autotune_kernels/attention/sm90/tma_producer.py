"""The Hopper kernel's warps that load tiles by TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from autotune_kernels.attention.common.addressing import row_offsets
from autotune_kernels.attention.common.arguments import Lengths, Sizes, Strided
from autotune_kernels.attention.schedule.persistent import (
    first_key_of,
    first_token_of,
    head_of,
    locate_work,
    next_work,
    work_count,
)
from autotune_kernels.attention.sm90.rings import GROUP_ROWS, Ring, await_vacancy, runs_of
from autotune_kernels.runtime.async_copies import tma_load

TMA_STEP = gl.constexpr(8)
"""TMA addresses 16 bytes, or this many elements, at a time."""
FAR = gl.constexpr(2**30)


@gluon.jit
def describe_rows(tensor: Strided, buffers: gl.shared_memory_descriptor, DIM: gl.constexpr) -> tma.tensor_descriptor:
    """One descriptor through which `fetch_rows` reads any run of rows, with zeros after its last.

    TMA checks only a tensor's own bounds, and a sequence may end anywhere. So the descriptor has FAR rows, a run is
    placed at their end, and a second dimension slides that end to where the run ends. A first one steps FAR rows back,
    by wrapping around 64 bits: the base itself must stay a mapped address.
    """
    stride = gl.cast(tensor.token_stride, gl.int64)
    return tma.make_tensor_descriptor(
        tensor.data,
        [FAR + 1, 2**31 - 1, FAR, DIM],
        [-stride + 2**64 // FAR, TMA_STEP, stride, 1],
        [1, 1, buffers.shape[3], buffers.shape[4]],
        buffers.layout,
    )


@gluon.jit
def fetch_rows(
    descriptors: gl.tuple,
    tensor: Strided,
    ring: Ring,
    turn: gl.tensor,
    token_zero: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
) -> None:
    """Fills the ring's next buffer with tokens [first, end) of the head that starts `token_zero` steps in."""
    ROWS: gl.constexpr = ring.buffers.shape[3]
    count = gl.minimum(gl.maximum(end - first, 0), ROWS)
    steps_a_token = gl.cast(tensor.token_stride // TMA_STEP, gl.int32)
    slide = gl.where(count > 0, token_zero + (first + count) * steps_a_token, 0)
    index = await_vacancy(ring, turn)
    full = ring.full.index(index)
    TAIL_BYTES: gl.constexpr = 0 if len(ring.tails) == 0 else descriptors[1].block_type.nbytes
    mbarrier.expect(full, descriptors[0].block_type.nbytes + TAIL_BYTES)
    tma_load(descriptors[0], [FAR, slide, FAR - count, 0], full, ring.buffers.index(index))
    if len(ring.tails) > 0:
        tma_load(descriptors[1], [FAR, slide, FAR - count, ring.buffers.shape[4]], full, ring.tails[0].index(index))


@gluon.jit
def steps_to(tensor: Strided, batch: gl.tensor, token: gl.tensor, head: gl.tensor) -> gl.tensor:
    return (row_offsets(tensor, batch, token, head) // TMA_STEP).to(gl.int32)


@gluon.jit
def produce(
    tensor: Strided,
    ring: Ring,
    tickets: Ring,
    lengths: Lengths,
    sizes: Sizes,
    IS_QUERIES: gl.constexpr,
    DIM: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """The warp that loads Q, K or V. It runs ahead of the math, into later work too, as far as its ring allows."""
    descriptors = [describe_rows(tensor, buffers, DIM) for buffers in runs_of(ring)]
    turn, lap = 0, 0
    index = next_work(tickets, lap, SPEC)
    while index < work_count(sizes):
        work, sequence = locate_work(index, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
        if work.first_token < sequence.q_len:
            if IS_QUERIES:
                for run in range(work.first_run, work.first_run + BLOCK_M // GROUP_ROWS):
                    token_zero = steps_to(tensor, sequence.q_batch, sequence.q_start, head_of(work, run, SPEC))
                    fetch_rows(descriptors, tensor, ring, turn, token_zero, first_token_of(run, SPEC), sequence.q_len)
                    turn += 1
            else:
                token_zero = steps_to(tensor, sequence.k_batch, sequence.k_start, work.head // SPEC.group_size)
                for tile in range(work.tiles):
                    fetch_rows(descriptors, tensor, ring, turn, token_zero, first_key_of(work, tile, BLOCK_N), work.end)
                    turn += 1
        lap += 1
        index = next_work(tickets, lap, SPEC)
