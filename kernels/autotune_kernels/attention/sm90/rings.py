"""The buffers in shared memory through which the Hopper kernels' warps hand each other their work."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from autotune_kernels.attention.sm90.sizes import WARPGROUP_ROWS

GROUP_ROWS = gl.constexpr(WARPGROUP_ROWS)


class Ring(NamedTuple):
    """Buffers used in turn. Their loader waits until one is `free`; its readers wait until it is `full`."""

    buffers: Any
    full: Any
    free: Any
    tails: Any
    """A tuple: empty, or with narrower buffers for the last channels of a head whose size is no power of two."""


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    """Of what a warpgroup's matmul with one of these buffers returns."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Those that go unused must have no ARRIVALS, which leaves them uninitialized.

    Triton gives their memory to other data, and the hardware may write an initialized barrier back there at any time.
    """
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT if ARRIVALS > 0 else 0):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@gluon.jit
def make_ring(
    dtype: gl.constexpr,
    COUNT: gl.constexpr,
    ROWS: gl.constexpr,
    WIDTH: gl.constexpr,
    READERS: gl.constexpr,
    WRITERS: gl.constexpr = 1,
    TAIL_WIDTH: gl.constexpr = 0,
) -> Ring:
    buffers = allocate_buffers(dtype, COUNT, ROWS, WIDTH)
    tails = (allocate_buffers(dtype, COUNT, ROWS, TAIL_WIDTH),) if TAIL_WIDTH > 0 else ()
    return Ring(buffers, barriers(COUNT, WRITERS), barriers(COUNT, READERS), tails)


@gluon.jit
def allocate_buffers(
    dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(2 * WIDTH, 128), 16, rank=4)
    return gl.allocate_shared_memory(dtype, [COUNT, 1, 1, ROWS, WIDTH], LAYOUT)


@gluon.jit
def runs_of(ring: Ring) -> gl.tuple:
    """Its buffers for each run of channels."""
    return (ring.buffers,) + ring.tails  # noqa: RUF005 (Triton has no unpacking)


@gluon.jit
def place_in(ring: Ring, turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The buffer that the turn-th tile goes through, and the phase of its barriers then."""
    COUNT: gl.constexpr = ring.buffers.shape[0]
    unsigned = turn.to(gl.uint32)
    return (unsigned % COUNT).to(gl.int32), (unsigned // COUNT & 1).to(gl.int32)


@gluon.jit
def buffer_at(ring: Ring, index: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.buffers.index(index).reshape([ring.buffers.shape[3], ring.buffers.shape[4]])


@gluon.jit
def await_tile(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    return await_runs(ring, turn)[0]


@gluon.jit
def await_runs(ring: Ring, turn: gl.tensor) -> gl.tuple:
    """The tile, and its tail if it has one."""
    index, phase = place_in(ring, turn)
    mbarrier.wait(ring.full.index(index), phase)
    return [buffers.index(index).reshape([buffers.shape[3], buffers.shape[4]]) for buffers in runs_of(ring)]


@gluon.jit
def release_tile(ring: Ring, turn: gl.tensor) -> None:
    mbarrier.arrive(ring.free.index(place_in(ring, turn)[0]))


@gluon.jit
def await_vacancy(ring: Ring, turn: gl.tensor) -> gl.tensor:
    """Returns the buffer that the turn-th tile is to be written to."""
    index, phase = place_in(ring, turn)
    mbarrier.wait(ring.free.index(index), phase ^ 1)
    return index
