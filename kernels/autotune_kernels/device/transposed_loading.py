"""Tiles of quantized K or V for the transposed kernels: copied to shared memory as they are, dequantized in registers.

A tile is a tuple of its format's parts, each [keys, 16-bit words]: the codes, then such of the scales, minimums and
fifth bits as there are.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from autotune_kernels.device.addressing import key_rows, locate_keys, row_offsets
from autotune_kernels.device.arguments import Cache, CacheSpec, Lengths, Strided
from autotune_kernels.device.kv_loading import scaled_plane
from autotune_kernels.device.transposed_jobs import Job

SCALES, FIFTH_BITS = gl.constexpr(32), gl.constexpr(16)
"""Parts are known by the channels that one of their words serves."""


@gluon.constexpr_function
def parts_of(cache: CacheSpec) -> tuple[int, ...]:
    scales = 0 if cache.format.startswith("fp8") else 2 if cache.format in ("q4_1", "q5_1") else 1
    return (cache.planes,) + (SCALES.value,) * scales + (FIFTH_BITS.value,) * cache.format.startswith("q5")


@gluon.constexpr_function
def first_word(cache: CacheSpec, part: int) -> int:
    """Where a part starts in its row, of the codes or of the scales."""
    if parts_of(cache)[part] == FIFTH_BITS.value:
        return cache.dim // cache.planes
    return cache.dim // 32 if part == 2 else 0


@gluon.constexpr_function
def buffer_layout(words: int, for_tma: bool) -> gl.SwizzledSharedLayout | gl.NVMMASharedLayout:
    """The same 16 bytes of eight keys lie in different banks."""
    if for_tma:
        return gl.NVMMASharedLayout(min(2 * words, 128) if words > 8 else 0, 16)
    return gl.SwizzledSharedLayout(min(words, 8), max(64 // words, 1), min(max(words // 8, 1), 8), [1, 0])


@gluon.constexpr_function
def copy_layout(words: int, warps: int) -> gl.BlockedLayout:
    lanes = min(max(words // 8, 1), 32)
    return gl.BlockedLayout([1, min(words, 8)], [32 // lanes, lanes], [warps, 1], [1, 0])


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
def fetch_part(
    buffer: gl.shared_memory_descriptor,
    tensor: Strided,
    lengths: Lengths,
    job: Job,
    tile: gl.tensor,
    FIRST_WORD: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    KEYS: gl.constexpr = buffer.shape[0]
    LAYOUT: gl.constexpr = copy_layout(buffer.shape[1], gl.num_warps())
    AT_ONCE: gl.constexpr = LAYOUT.threads_per_warp[0] * LAYOUT.warps_per_cta[0]
    ALIGNMENT_BYTES: gl.constexpr = 2 * tensor.alignment
    first_key, steps = job.begin + tile * KEYS, gl.arange(0, KEYS, gl.SliceLayout(1, LAYOUT))
    # A thread's keys are a constant distance apart. Kept apart from its first key, that needs no registers.
    first_steps, distances = steps % AT_ONCE, steps // AT_ONCE * AT_ONCE
    present = distances < job.end - first_key - first_steps
    batch, token = locate_keys(
        lengths.block_table, job.sizes.table_stride, job.sequence, first_key, steps, present, SPEC
    )
    rows = key_rows(tensor, tensor.data.to(gl.pointer_type(gl.int16)), batch, token, job.kv_head, first_steps)
    if lengths.block_table is None:
        rows += row_offsets(tensor, 0, distances, 0)
    # A view may start at any token, and of an address Triton by itself notices only whether 16 divides it.
    rows = gl.multiple_of(rows, ALIGNMENT_BYTES)
    words = FIRST_WORD + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))
    async_copy.async_copy_global_to_shared(buffer, rows[:, None] + words[None, :], present[:, None])


@gluon.jit
def fetch_tile(
    parts: gl.tuple, cache: Cache, lengths: Lengths, job: Job, tile: gl.tensor, CACHE: gl.constexpr, SPEC: gl.constexpr
) -> None:
    """Starts to copy one of the job's tiles, as one group of copies. Keys past the job's end become zeros."""
    PARTS: gl.constexpr = parts_of(CACHE)
    for part in gl.static_range(len(PARTS)):
        if PARTS[part] == SCALES:
            fetch_part(parts[part], cache.block_scales, lengths, job, tile, first_word(CACHE, part), SPEC)
        else:
            fetch_part(parts[part], cache.rows, lengths, job, tile, first_word(CACHE, part), SPEC)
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
