"""Split-KV for programs that each take many work tiles, in a fixed order or from a counter. In Gluon."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from autotune_kernels.attention.common.addressing import (
    admit_next_kernel,
    await_earlier_kernels,
    divide,
    locate_sequence,
    locate_tile,
    starts_at_last_rows,
)
from autotune_kernels.attention.common.arguments import Lengths, Sequence, Sizes
from autotune_kernels.attention.common.masking import key_tiles
from autotune_kernels.attention.common.staging import staged_sequence
from autotune_kernels.attention.sm90.rings import GROUP_ROWS, Ring, await_vacancy, barriers, place_in, release_tile


class RunTile(NamedTuple):
    """One tile of query rows, and its tiles of keys. Those on an edge of the mask come first.

    Rows come in runs of 64 tokens of one head. The packed heads, from `head` on, take turns before the tokens move on.
    """

    head: Any
    first_run: Any
    first_token: Any
    begin: Any
    end: Any
    tiles: Any
    edge_tiles: Any
    rotation: Any


@gluon.jit
def first_token_of(run: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    return (run.to(gl.uint32) // SPEC.packed_heads).to(gl.int32) * GROUP_ROWS


@gluon.jit
def head_of(work: RunTile, run: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    return work.head + (run.to(gl.uint32) % SPEC.packed_heads).to(gl.int32)


@gluon.jit
def locate_work(
    index: gl.tensor, lengths: Lengths, sizes: Sizes, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, SPEC: gl.constexpr
) -> tuple[RunTile, Sequence]:
    slot, row_tile = locate_tile(index, sizes.row_tiles, sizes.sections, sizes.section_heads)
    PACKS: gl.constexpr = SPEC.group_size // SPEC.packed_heads
    batch, pack = divide(sizes.first_head + slot, sizes.kv_heads * PACKS)
    sequence = locate_sequence(lengths, batch, sizes.q_len, sizes.seqlen, sizes.appended, SPEC)
    if SPEC.staged:
        sequence = staged_sequence(sequence, slot // PACKS, sizes.window_left, SPEC)

    RUNS: gl.constexpr = BLOCK_M // GROUP_ROWS
    first_run = row_tile * RUNS
    first_token = first_token_of(first_run, SPEC)
    tokens = first_token, first_token_of(first_run + RUNS - 1, SPEC) + GROUP_ROWS - 1
    _, begin, end, tiles, clear_begin, rotation = key_tiles(sequence, tokens, None, sizes, BLOCK_N, SPEC)
    # Rows that see nothing still take one tile, all masked, so that the pipeline has no special case.
    tiles = gl.maximum(tiles, 1)
    edge_tiles = tiles - (rotation - clear_begin)
    return RunTile(pack * SPEC.packed_heads, first_run, first_token, begin, end, tiles, edge_tiles, rotation), sequence


@gluon.jit
def first_key_of(work: RunTile, tile: gl.tensor, BLOCK_N: gl.constexpr) -> gl.tensor:
    rotated = tile + work.rotation
    return work.begin + gl.where(rotated < work.tiles, rotated, rotated - work.tiles) * BLOCK_N


@gluon.jit
def work_count(sizes: Sizes) -> gl.tensor:
    return sizes.sections * sizes.section_heads * sizes.row_tiles


@gluon.constexpr_function
def ticket_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def make_tickets(READERS: gl.constexpr) -> Ring:
    """Holds a single work tile's index, so that a program claims no further ahead than its next work tile."""
    buffers = gl.allocate_shared_memory(gl.int32, [1, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Ring(buffers, barriers(1, min(READERS, 1)), barriers(1, READERS), ())


@gluon.jit
def next_work(tickets: Ring, lap: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The index of this program's lap-th work tile. One from `work_count` on says that there is none."""
    if SPEC.claims_tiles:
        slot, phase = place_in(tickets, lap)
        mbarrier.wait(tickets.full.index(slot), phase)
        index = gl.max(tickets.buffers.index(slot).load(ticket_layout(gl.num_warps())), 0)
        release_tile(tickets, lap)
    else:
        # Programs take turns, forwards and then backwards, which evens out work tiles that come longest first.
        program, programs = gl.program_id(0), gl.num_programs(0)
        index = lap * programs + gl.where(lap % 2 == 0, program, programs - 1 - program)
    return index


@gluon.jit
def skip_idle_tiles(
    index: gl.tensor, cu_seqlens_q: gl.tensor, sizes: Sizes, BLOCK_M: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """`index`, or else the end of the stretch of work tiles around it that lie past every sequence of their section."""
    section_work = sizes.row_tiles * sizes.section_heads
    section, within = divide(index, section_work)
    first_pack = sizes.first_head + section * sizes.section_heads
    packs = sizes.kv_heads * (SPEC.group_size // SPEC.packed_heads)
    longest = 0
    for batch in range(first_pack // packs, gl.cdiv(first_pack + sizes.section_heads, packs)):
        longest = gl.maximum(longest, gl.load(cu_seqlens_q + batch + 1) - gl.load(cu_seqlens_q + batch))
    busy = gl.cdiv(gl.cdiv(longest, GROUP_ROWS) * SPEC.packed_heads, BLOCK_M // GROUP_ROWS) * sizes.section_heads
    if starts_at_last_rows(section, sizes.sections):
        within = gl.maximum(within, section_work - busy)
    elif within >= busy:
        within = section_work
    return section * section_work + within


@gluon.jit
def claim_work(
    claimed: gl.tensor, tickets: Ring, lengths: Lengths, sizes: Sizes, BLOCK_M: gl.constexpr, SPEC: gl.constexpr
) -> None:
    """The warp that takes the next work tile that no program has, whenever the other warps have begun the last one."""
    if SPEC.claims_tiles:
        counter = claimed + gl.program_id(1)
        lap, index = 0, 0
        while index < work_count(sizes):
            slot = await_vacancy(tickets, lap)
            index = gl.atomic_add(counter, 1, sem="relaxed")
            is_idle = False
            if lengths.cu_seqlens_q is not None:
                if index < work_count(sizes):
                    onward = skip_idle_tiles(index, lengths.cu_seqlens_q, sizes, BLOCK_M, SPEC)
                    is_idle = onward > index
                    if is_idle:
                        gl.atomic_max(counter, onward, sem="relaxed")
            if not is_idle:
                tickets.buffers.index(slot).store(gl.full([1], index, gl.int32, ticket_layout(1)))
                mbarrier.arrive(tickets.full.index(slot))
                lap += 1


@triton.jit
def reset_claims(claimed: tl.tensor, DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """Zeroes one counter for each split."""
    await_earlier_kernels(DEPENDENT_LAUNCH)
    admit_next_kernel(DEPENDENT_LAUNCH)
    tl.store(claimed + tl.program_id(0), 0)
