"""Tiles of K or V for the Gluon kernels: copied to shared memory as they are, dequantized in registers.

A tile is a tuple of its format's parts, each [keys, 16-bit words]: the codes or values, then such of the scales,
minimums and fifth bits as there are.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from autotune_kernels.attention.common import arguments
from autotune_kernels.attention.common.addressing import (
    key_rows,
    locate_pages,
    locate_tokens,
    row_offsets,
    split_entries,
)
from autotune_kernels.attention.common.arguments import Cache, CacheSpec, Lengths, Strided, WorkTile
from autotune_kernels.attention.common.kv_loading import scaled_plane
from autotune_kernels.quant.formats import UNQUANTIZED
from autotune_kernels.runtime.async_copies import cp_async

PAGE_RUN = gl.constexpr(arguments.PAGE_RUN)
SCALES, FIFTH_BITS = gl.constexpr(32), gl.constexpr(16)
"""Parts are known by the channels that one of their words serves."""


class Runs(NamedTuple):
    """Where a tile lies: the (batch, token) of its first key, or in a paged cache the (page, slot) of each run."""

    first_key: Any
    batch: Any
    token: Any


@gluon.constexpr_function
def parts_of(cache: CacheSpec) -> tuple[int, ...]:
    scales = 0 if cache.format.startswith(("fp8", UNQUANTIZED)) else 2 if cache.format in ("q4_1", "q5_1") else 1
    return (cache.planes,) + (SCALES.value,) * scales + (FIFTH_BITS.value,) * cache.format.startswith("q5")


@gluon.constexpr_function
def first_word(cache: CacheSpec, part: int, channel: int = 0) -> int:
    """Where a part has a channel in its row, of the codes or of the scales."""
    served = parts_of(cache)[part]
    start = cache.dim // cache.planes if served == FIFTH_BITS.value else cache.dim // 32 if part == 2 else 0
    return int(start + channel // served)


@gluon.constexpr_function
def buffer_layout(words: int, for_tma: bool) -> gl.SwizzledSharedLayout | gl.NVMMASharedLayout:
    """The same 16 bytes of eight keys lie in different banks."""
    if for_tma:
        return gl.NVMMASharedLayout(min(2 * words, 128) if words > 8 else 0, 16)
    return gl.SwizzledSharedLayout(min(words, 8), max(64 // words, 1), min(max(words // 8, 1), 8), [1, 0])


@gluon.constexpr_function
def keys_at_once(keys: int, words: int, warps: int) -> int:
    """Of each run, in one copy instruction. A thread copies up to 8 words."""
    run_threads = 32 * warps * PAGE_RUN.value // keys
    return min(max(run_threads // max(words // 8, 1), 1), PAGE_RUN.value)


@gluon.constexpr_function
def has_lanes_for_each_key(keys: int, warps: int, page_run: int) -> bool:
    """Scattered keys need an address each. Two warpgroups can give each key eight lanes, and so a thread two keys."""
    return page_run == 1 and keys <= 64 <= 8 * warps


@gluon.constexpr_function
def copy_layout(keys: int, words: int, warps: int, page_run: int) -> gl.DistributedLinearLayout | gl.BlockedLayout:
    """Where runs are long, a thread's keys lie in one, the same for every part, so it needs one entry of the table."""
    if has_lanes_for_each_key(keys, warps, page_run):
        return gl.BlockedLayout([1, min(words, 8)], [4, 8], [warps, 1], [1, 0])
    along_row = [[0, 1 << bit] for bit in range(words.bit_length() - 1)]
    along_keys = [[1 << bit, 0] for bit in range(keys.bit_length() - 1)]
    within_run = along_row[3:] + [step for step in along_keys if step[0] < PAGE_RUN.value]
    runs = [step for step in along_keys if step[0] >= PAGE_RUN.value]
    thread_bits = (32 * warps).bit_length() - 1
    spread = thread_bits - len(runs)
    threads = (within_run + [[0, 0]] * spread)[:spread] + runs
    return gl.DistributedLinearLayout(along_row[:3] + within_run[spread:], threads[:5], threads[5:], [], [keys, words])


@gluon.constexpr_function
def runs_layout(keys: int, warps: int, page_run: int) -> gl.SliceLayout:
    """Gives each thread the run that `copy_layout` does. Runs of one key are only spread over the threads."""
    if page_run == 1:
        lanes = [4, 8] if has_lanes_for_each_key(keys, warps, page_run) else [32, 1]
        return gl.SliceLayout(1, gl.BlockedLayout([1, 1], lanes, [warps, 1], [1, 0]))
    runs = keys // PAGE_RUN.value
    of_warp, warps_a_run = max(runs // warps, 1), max(warps // runs, 1)
    by_run = gl.BlockedLayout([1, 1], [of_warp, 32 // of_warp], [warps // warps_a_run, warps_a_run], [1, 0])
    return gl.SliceLayout(1, by_run)


@gluon.jit
def make_buffers(
    STAGES: gl.constexpr, KEYS: gl.constexpr, CACHE: gl.constexpr, FOR_TMA: gl.constexpr = False
) -> gl.tuple:
    PARTS: gl.constexpr = parts_of(CACHE)
    buffers: gl.tuple = ()
    for part in gl.static_range(len(PARTS)):
        buffer = gl.allocate_shared_memory(
            gl.int16, [STAGES, KEYS, CACHE.dim // PARTS[part]], buffer_layout(CACHE.dim // PARTS[part], FOR_TMA)
        )
        buffers += (buffer,)
    return buffers


@gluon.jit
def tile_at(buffers: gl.tuple, stage: gl.tensor) -> gl.tuple:
    return [buffer.index(stage) for buffer in buffers]


@gluon.jit
def next_stage(buffers: gl.tuple, stage: gl.tensor) -> gl.tensor:
    """Not `%`, for which the compiler would keep a counter for every address."""
    return gl.where(stage + 1 < buffers[0].shape[0], stage + 1, 0)


@gluon.jit
def run_steps(KEYS: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """Where each run starts in its tile."""
    RUN: gl.constexpr = 1 if SPEC.page_run == 1 else PAGE_RUN
    return RUN * gl.arange(0, KEYS // RUN, runs_layout(KEYS, gl.num_warps(), SPEC.page_run))


@gluon.jit
def locate_runs(lengths: Lengths, work: WorkTile, tile: gl.tensor, KEYS: gl.constexpr, SPEC: gl.constexpr) -> Runs:
    first_key, steps = work.begin + tile * KEYS, run_steps(KEYS, SPEC)
    present = steps < work.end - first_key
    pages = locate_pages(lengths.block_table, work.sizes.table_stride, work.sequence, first_key, steps, present, SPEC)
    return Runs(first_key, pages, locate_tokens(lengths.block_table, work.sequence, first_key, steps, SPEC))


@gluon.jit
def for_each_key(of_runs: gl.tensor, steps: gl.tensor) -> gl.tensor:
    by_run = steps.reshape(of_runs.shape[0], PAGE_RUN)
    repeated, _ = gl.broadcast(gl.convert_layout(of_runs, gl.SliceLayout(1, by_run.type.layout), True)[:, None], by_run)
    return gl.convert_layout(repeated.reshape(steps.shape), steps.type.layout, True)


@gluon.jit
def fetch_part(
    buffer: gl.shared_memory_descriptor,
    tensor: Strided,
    work: WorkTile,
    runs: Runs,
    FIRST_WORD: gl.constexpr,
    MAY_LEAD: gl.constexpr,
    SPEC: gl.constexpr,
    MASKED: gl.constexpr = True,
) -> None:
    KEYS: gl.constexpr = buffer.shape[0]
    LAYOUT: gl.constexpr = copy_layout(KEYS, buffer.shape[1], gl.num_warps(), SPEC.page_run)
    AT_ONCE: gl.constexpr = keys_at_once(KEYS, buffer.shape[1], gl.num_warps())
    DISTANCE_BITS: gl.constexpr = 0 if SPEC.page_run == 1 else PAGE_RUN - AT_ONCE
    ALIGNMENT_BYTES: gl.constexpr = 2 * tensor.alignment
    steps = gl.arange(0, KEYS, gl.SliceLayout(1, LAYOUT))
    # A thread's keys are a constant distance apart. Kept apart from its first key, that needs no registers.
    first_steps, distances = steps & ~DISTANCE_BITS, steps & DISTANCE_BITS
    present = distances < work.end - runs.first_key - first_steps
    batch, token = runs.batch, runs.token
    if SPEC.page_run == 1:
        batch = gl.convert_layout(batch, steps.type.layout)
        batch, token = split_entries(batch, locate_tokens(True, work.sequence, runs.first_key, steps, SPEC), SPEC)
    elif SPEC.page_size > 0:
        batch, token = for_each_key(batch, steps), for_each_key(token & -PAGE_RUN, steps) + (first_steps & PAGE_RUN - 1)
        if MAY_LEAD and SPEC.left_bounded:
            present &= distances >= work.first_seen - runs.first_key - first_steps
    rows = key_rows(tensor, tensor.data.to(gl.pointer_type(buffer.dtype)), batch, token, work.kv_head, first_steps)
    rows += row_offsets(tensor, 0, distances, 0)
    # A view may start at any token, and of an address Triton by itself notices only whether 16 divides it.
    # The hint is not on that sum: where the distances are all 0 it is folded away, and its hint with it.
    rows = gl.multiple_of(rows[:, None], [ALIGNMENT_BYTES, ALIGNMENT_BYTES])
    words = FIRST_WORD + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))
    cp_async(buffer, rows + words[None, :], present[:, None] if MASKED else None)


@gluon.jit
def fetch_tile(
    parts: gl.tuple,
    cache: Cache,
    work: WorkTile,
    runs: Runs,
    MAY_LEAD: gl.constexpr,
    CACHE: gl.constexpr,
    SPEC: gl.constexpr,
    FIRST: gl.constexpr = 0,
) -> None:
    """Starts to copy one of the work tile's tiles, from channel FIRST on, as one group of copies.

    Keys past its end become zeros, and with MAY_LEAD, which its first tile needs, those before `first_seen`.
    """
    PARTS: gl.constexpr = parts_of(CACHE)
    for part in gl.static_range(len(PARTS)):
        if PARTS[part] == SCALES:
            fetch_part(parts[part], cache.block_scales, work, runs, first_word(CACHE, part, FIRST), MAY_LEAD, SPEC)
        else:
            fetch_part(parts[part], cache.rows, work, runs, first_word(CACHE, part, FIRST), MAY_LEAD, SPEC)
    async_copy.commit_group()


@gluon.jit
def some_channels(parts: gl.tuple, FIRST: gl.constexpr, COUNT: gl.constexpr, CACHE: gl.constexpr) -> gl.tuple:
    PARTS: gl.constexpr = parts_of(CACHE)
    narrow: gl.tuple = ()
    for part in gl.static_range(len(PARTS)):
        narrow += (parts[part].slice(FIRST // PARTS[part], COUNT // PARTS[part], dim=1),)
    return narrow


@gluon.jit
def read_repeated(buffer: gl.shared_memory_descriptor, codes: gl.tensor) -> gl.tensor:
    """Repeats each of a part's words for all the words of `codes` that it serves."""
    served = codes.reshape(buffer.shape[0], buffer.shape[1], codes.shape[1] // buffer.shape[1])
    repeated, _ = gl.broadcast(buffer.load(gl.SliceLayout(2, served.type.layout))[:, :, None], served)
    return gl.convert_layout(repeated.reshape(codes.shape), codes.type.layout, True)


@gluon.jit
def read_tile(parts: gl.tuple, LAYOUT: gl.constexpr) -> gl.tuple:
    """From shared memory to registers, where every part has the shape and LAYOUT of the codes."""
    held: gl.tuple = (parts[0].load(LAYOUT),)
    for part in gl.static_range(1, len(parts)):
        held += (read_repeated(parts[part], held[0]),)
    return held


@gluon.jit
def dequantize(held: gl.tuple, CACHE: gl.constexpr) -> gl.tuple:
    """The planes of what `read_tile` returned: fp16, still to be multiplied by `tensor_scale`."""
    PARTS: gl.constexpr = parts_of(CACHE)
    PLANES: gl.constexpr = CACHE.planes
    words, fifth_bits, scales, minimums = held[0], None, None, None
    for part in gl.static_range(1, len(PARTS)):
        if PARTS[part] == FIFTH_BITS:
            columns = gl.arange(0, words.shape[1], gl.SliceLayout(0, words.type.layout))
            fifth_bits = held[part] >> (columns % 4 * 4).to(gl.int16)[None, :]
        elif part == 1:
            scales = held[part].to(gl.float16, bitcast=True)
        else:
            minimums = held[part].to(gl.float16, bitcast=True)
    planes: gl.tuple = ()
    for plane in gl.static_range(PLANES):
        planes += (scaled_plane(words, fifth_bits, scales, minimums, plane, CACHE),)
    return planes


@gluon.jit
def planes_of(held: gl.tuple, cache: Cache, CACHE: gl.constexpr) -> gl.tuple:
    """As `dequantize`, for a 16-bit cache too."""
    if CACHE.planes == 1:
        planes = (held[0].to(cache.rows.data.dtype.element_ty, bitcast=True),)
    else:
        planes = dequantize(held, CACHE)
    return planes
