"""Keeps the memory busy while a stream-K 16-bit decode waits for its lengths, by guessing that sequences stay whole.

A prefetch goes only as far as the L2 cache, which is coherent, so it need not wait for earlier kernels. Nor need the
one real load here, of the block table, which only steers prefetches.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.attention.common.addressing import locate_rows, row_offsets, tile_pointers
from autotune_kernels.attention.common.arguments import Cache, Lengths, Strided
from autotune_kernels.attention.schedule.workers import BatchSizes

KEYS = gl.constexpr(64)
"""For each program, at least. Reading them takes about as long as the wait."""
LINE_CHANNELS, LINE_INTEGERS = gl.constexpr(64), gl.constexpr(32)
"""In the 128 bytes that one prefetch brings."""


@gluon.constexpr_function
def lines_layout(dim: int, warps: int) -> gl.BlockedLayout:
    """Every warp has all the lines, so that one can ask for them alone."""
    lines = dim // LINE_CHANNELS.value
    return gl.BlockedLayout([1, 1], [32 // lines, lines], [1, warps], [1, 0])


@gluon.jit
def prefetch(pointers: gl.tensor) -> None:
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def is_prefetching_warp() -> gl.tensor:
    """The last one. The others go ahead and ask for the lengths, which would otherwise queue behind the keys."""
    thread = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, True, 1)
    return thread >= 32 * (gl.num_warps() - 1)


@gluon.jit
def row_numbers(ROWS: gl.constexpr, DIM: gl.constexpr) -> gl.tensor:
    return gl.arange(0, ROWS, gl.SliceLayout(1, lines_layout(DIM, gl.num_warps())))


@gluon.jit
def prefetch_rows(tensor: Strided, batch: gl.tensor, tokens: gl.tensor, heads: gl.tensor, DIM: gl.constexpr) -> None:
    lines = gl.arange(0, DIM // LINE_CHANNELS, gl.SliceLayout(0, lines_layout(DIM, gl.num_warps())))
    prefetch(tile_pointers(tensor, row_offsets(tensor, batch, tokens, heads), lines * LINE_CHANNELS))


@gluon.jit
def locate_first_keys(
    lengths: Lengths, batch: gl.tensor, sizes: BatchSizes, last_page: gl.tensor, DIM: gl.constexpr, SPEC: gl.constexpr
) -> gl.tuple:
    """The (batch, tokens) of a sequence's first keys, or their likely (pages, slots)."""
    # At least a line for each thread, since larger programs are fewer.
    ROWS: gl.constexpr = max(KEYS, 32 * gl.num_warps() * LINE_CHANNELS // DIM)
    tokens = gl.minimum(row_numbers(ROWS, DIM), sizes.seqlen - 1)
    if lengths.block_table is not None:
        entries = lengths.block_table + batch.to(gl.int64) * sizes.table_stride + tokens // SPEC.page_size
        # An earlier kernel may yet write these, so they stay out of the L1 cache, and may name no page.
        pages = gl.load(entries, cache_modifier=".cg")
        places = gl.minimum(gl.maximum(pages, 0), last_page), tokens % SPEC.page_size
    else:
        places = batch, tokens
    return places


@gluon.jit
def prefetch_block_table(lanes: gl.tensor, block_table: gl.tensor, sizes: BatchSizes, SPEC: gl.constexpr) -> None:
    """One row for each worker. Where sequences are divided after all, another worker will want it."""
    batch = gl.program_id(1) * sizes.laps
    if (gl.program_id(0) == 0) & (batch < sizes.batch_size):
        entries = gl.minimum(lanes * LINE_INTEGERS, (sizes.seqlen - 1) // SPEC.page_size)
        prefetch(block_table + batch.to(gl.int64) * sizes.table_stride + entries)


@gluon.jit
def prefetch_first_sequence(
    lanes: gl.tensor,
    q: Strided,
    k: Cache,
    v: Cache,
    lengths: Lengths,
    sizes: BatchSizes,
    last_page: gl.tensor,
    BLOCK_M: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """The start of this worker's first sequence, as far as it can be guessed. It has one tile of rows."""
    kv_head, batch = gl.program_id(0), gl.minimum(gl.program_id(1) * sizes.laps, sizes.batch_size - 1)
    # By one program, since requests for one line take turns.
    if lengths.seqused_k is not None:
        if kv_head + batch == 0:
            prefetch(lengths.seqused_k + gl.minimum(lanes * LINE_INTEGERS, sizes.batch_size - 1))
    if lengths.cu_seqlens_q is None:
        tokens, heads = locate_rows(row_numbers(BLOCK_M, K.dim), kv_head, SPEC)
        prefetch_rows(q, batch, gl.minimum(tokens, sizes.q_len - 1), heads, K.dim)
    IS_PACKED: gl.constexpr = lengths.cu_seqlens_k is not None and lengths.block_table is None
    if not IS_PACKED and lengths.cache_batch_idx is None and lengths.cache_leftpad is None:
        k_batch, k_tokens = locate_first_keys(lengths, batch, sizes, last_page, K.dim, SPEC)
        v_batch, v_tokens = locate_first_keys(lengths, batch, sizes, last_page, V.dim, SPEC)
        prefetch_rows(k.rows, k_batch, k_tokens, kv_head, K.dim)
        prefetch_rows(v.rows, v_batch, v_tokens, kv_head, V.dim)
