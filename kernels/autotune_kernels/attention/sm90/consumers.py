"""A Hopper program's consumer warpgroups: the part of a work tile that each has, and their turns at the tensor cores.

Left to themselves, all would multiply at once, and then all exponentiate. One turn goes round in a ring instead, so all
must take the same number of tiles.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

GROUP_CHANNELS = gl.constexpr(256)
FIRST_BARRIER = gl.constexpr(12)
"""Of the 16 in the hardware. Triton takes the first two, and then one for each partition."""


@dataclass(frozen=True)
class Consumer:
    index: int
    next_index: int
    run: int
    """Which of the work tile's runs of 64 rows it has."""
    first_channel: int
    takes_turns: bool


@gluon.constexpr_function
def consumer(index: int, count: int, runs: int, takes_turns: bool) -> Consumer:
    return Consumer(index, (index + 1) % count, index % runs, index // runs * GROUP_CHANNELS.value, takes_turns)


@gluon.constexpr_function
def at_barrier(action: str, index: int) -> str:
    """A warpgroup shares its barrier with the one before."""
    return f"bar.{action} {FIRST_BARRIER.value + index}, 256; mov.b32 $0, 0;"


@gluon.jit
def await_tensor_cores(GROUP: gl.constexpr) -> None:
    gl.inline_asm_elementwise(at_barrier("sync", GROUP.index), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def pass_tensor_cores(GROUP: gl.constexpr) -> None:
    gl.inline_asm_elementwise(at_barrier("arrive", GROUP.next_index), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def start_turns(GROUP: gl.constexpr) -> None:
    """Each calls it once, and the last lets the first go."""
    if GROUP.next_index == 0:
        pass_tensor_cores(GROUP)
