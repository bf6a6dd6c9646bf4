"""What the Hopper kernel's warps share: the order of the work, and the buffers that the loader warps fill by TMA."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from autotune_kernels.device.addressing import divide, locate_sequence, locate_tile, row_offsets
from autotune_kernels.device.arguments import Lengths, Sequence, Strided
from autotune_kernels.device.masking import key_tiles
from autotune_kernels.device.staging import staged_sequence

GROUP_ROWS = gl.constexpr(64)
TMA_STEP = gl.constexpr(8)
"""TMA addresses 16 bytes, or this many elements, at a time."""
FAR = gl.constexpr(2**30)


class Ring(NamedTuple):
    """Buffers used in turn. Their loader waits until one is `free`; its readers wait until it is `full`."""

    buffers: Any
    full: Any
    free: Any


class Sizes(NamedTuple):
    q_len: Any
    seqlen: Any
    appended: Any
    window_left: Any
    window_right: Any
    kv_heads: Any
    first_head: Any
    sections: Any
    row_tiles: Any
    section_heads: Any


class Job(NamedTuple):
    """One tile of query rows of one head, and its tiles of keys. Those on an edge of the mask come first."""

    head: Any
    first_token: Any
    begin: Any
    end: Any
    tiles: Any
    edge_tiles: Any
    rotation: Any


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@gluon.jit
def make_ring(
    dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, READERS: gl.constexpr
) -> Ring:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(2 * WIDTH, 128), 16, rank=4)
    buffers = gl.allocate_shared_memory(dtype, [COUNT, 1, 1, ROWS, WIDTH], LAYOUT)
    return Ring(buffers, barriers(COUNT, 1), barriers(COUNT, READERS))


@gluon.jit
def place_in(ring: Ring, turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The buffer that the turn-th tile goes through, and the phase of its barriers then."""
    COUNT: gl.constexpr = ring.buffers.shape[0]
    unsigned = turn.to(gl.uint32)
    return (unsigned % COUNT).to(gl.int32), (unsigned // COUNT & 1).to(gl.int32)


@gluon.jit
def await_tile(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    index, phase = place_in(ring, turn)
    mbarrier.wait(ring.full.index(index), phase)
    return ring.buffers.index(index).reshape([ring.buffers.shape[3], ring.buffers.shape[4]])


@gluon.jit
def release_tile(ring: Ring, turn: gl.tensor) -> None:
    mbarrier.arrive(ring.free.index(place_in(ring, turn)[0]))


@gluon.jit
def describe_rows(tensor: Strided, ring: Ring, DIM: gl.constexpr) -> tma.tensor_descriptor:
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
        [1, 1, ring.buffers.shape[3], ring.buffers.shape[4]],
        ring.buffers.layout,
    )


@gluon.jit
def fetch_rows(
    descriptor: tma.tensor_descriptor,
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
    index, phase = place_in(ring, turn)
    full = ring.full.index(index)
    mbarrier.wait(ring.free.index(index), phase ^ 1)
    mbarrier.expect(full, descriptor.block_type.nbytes)
    tma.async_copy_global_to_shared(descriptor, [FAR, slide, FAR - count, 0], full, ring.buffers.index(index))


@gluon.jit
def job_index(lap: gl.tensor) -> gl.tensor:
    """Programs take jobs in turn, forwards and then backwards, which evens out jobs that come longest first."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return lap * programs + gl.where(lap % 2 == 0, program, programs - 1 - program)


@gluon.jit
def job_count(sizes: Sizes) -> gl.tensor:
    jobs = sizes.sections * sizes.section_heads * sizes.row_tiles
    laps = jobs // gl.num_programs(0)
    return laps + (job_index(laps) < jobs).to(gl.int32)


@gluon.jit
def locate_job(
    lap: gl.tensor, lengths: Lengths, sizes: Sizes, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, SPEC: gl.constexpr
) -> tuple[Job, Sequence]:
    slot, row_tile = locate_tile(job_index(lap), sizes.row_tiles, sizes.sections, sizes.section_heads)
    batch, head = divide(sizes.first_head + slot, sizes.kv_heads * SPEC.group_size)
    sequence = locate_sequence(lengths, batch, sizes.q_len, sizes.seqlen, sizes.appended, SPEC)
    if SPEC.staged:
        sequence = staged_sequence(sequence, slot // SPEC.group_size, sizes.window_left, SPEC)

    first_token = row_tile * BLOCK_M
    last_token = gl.minimum(first_token + BLOCK_M, sequence.q_len) - 1
    begin, end, clear_begin, clear_end = key_tiles(
        sequence, first_token, last_token, sizes.window_left, sizes.window_right, BLOCK_N, SPEC
    )
    # Rows that see nothing still take one tile, all masked, so that the pipeline has no special case.
    tiles = gl.maximum((end - begin + BLOCK_N - 1) // BLOCK_N, 1)
    edge_tiles = tiles - (clear_end - clear_begin) // BLOCK_N
    rotation = gl.minimum((clear_end - begin) // BLOCK_N, tiles)
    return Job(head, first_token, begin, end, tiles, edge_tiles, rotation), sequence


@gluon.jit
def first_key_of(job: Job, tile: gl.tensor, BLOCK_N: gl.constexpr) -> gl.tensor:
    rotated = tile + job.rotation
    return job.begin + gl.where(rotated < job.tiles, rotated, rotated - job.tiles) * BLOCK_N


@gluon.jit
def steps_to(tensor: Strided, batch: gl.tensor, token: gl.tensor, head: gl.tensor) -> gl.tensor:
    return (row_offsets(tensor, batch, token, head) // TMA_STEP).to(gl.int32)


@gluon.jit
def load_tiles(
    tensor: Strided,
    ring: Ring,
    lengths: Lengths,
    sizes: Sizes,
    IS_QUERIES: gl.constexpr,
    DIM: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """The warp that loads Q, K or V. It runs ahead of the math, into the next job too, as far as its ring allows."""
    descriptor = describe_rows(tensor, ring, DIM)
    turn = 0
    for lap in range(job_count(sizes)):
        job, sequence = locate_job(lap, lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
        if job.first_token < sequence.q_len:
            if IS_QUERIES:
                token_zero = steps_to(tensor, sequence.q_batch, sequence.q_start, job.head)
                for first in range(job.first_token, job.first_token + BLOCK_M, GROUP_ROWS):
                    fetch_rows(descriptor, tensor, ring, turn, token_zero, first, sequence.q_len)
                    turn += 1
            else:
                token_zero = steps_to(tensor, sequence.k_batch, sequence.k_start, job.head // SPEC.group_size)
                for tile in range(job.tiles):
                    fetch_rows(descriptor, tensor, ring, turn, token_zero, first_key_of(job, tile, BLOCK_N), job.end)
                    turn += 1
