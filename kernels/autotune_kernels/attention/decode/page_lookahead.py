"""Reads the block table for the Gluon kernels, many tiles at a time.

Loads return in order, so waiting for an entry means waiting for every copy that was started before it. But the threads
that copy one run would all read the same entry, so each reads that of a later tile, and they pass them round.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.attention.common.addressing import locate_pages, locate_tokens
from autotune_kernels.attention.common.arguments import Lengths, WorkTile
from autotune_kernels.attention.decode.kv_copy import Runs, run_steps, runs_layout


@gluon.jit
def read_entries(
    lengths: Lengths, work: WorkTile, tile: gl.tensor, KEYS: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """[runs, tiles], from `tile` on. With no block table, the sequence's batch."""
    LAYOUT: gl.constexpr = runs_layout(KEYS, gl.num_warps(), SPEC.page_run).parent
    tiles = gl.arange(0, LAYOUT.threads_per_warp[1], gl.SliceLayout(0, LAYOUT))
    first_key, steps = work.begin + tile * KEYS, run_steps(KEYS, SPEC)[:, None] + KEYS * tiles[None, :]
    present = steps < work.end - first_key
    return locate_pages(lengths.block_table, work.sizes.table_stride, work.sequence, first_key, steps, present, SPEC)


@gluon.jit
def take_runs(
    entries: gl.tensor, lengths: Lengths, work: WorkTile, tile: gl.tensor, KEYS: gl.constexpr, SPEC: gl.constexpr
) -> tuple[Runs, gl.tensor]:
    """Where `tile` lies, and the entries for the next. Tiles are taken in turn, from 0."""
    first_key, steps, pages = work.begin + tile * KEYS, run_steps(KEYS, SPEC), entries
    if lengths.block_table is not None:
        LAST: gl.constexpr = entries.shape[1] - 1
        if LAST > 0:
            pages = gl.gather(entries, gl.full([entries.shape[0], 1], tile & LAST, gl.int32, entries.type.layout), 1)
        pages = gl.convert_layout(pages.reshape(steps.shape), steps.type.layout, True)
        if tile & LAST == LAST:
            entries = read_entries(lengths, work, tile + 1, KEYS, SPEC)
    return Runs(first_key, pages, locate_tokens(lengths.block_table, work.sequence, first_key, steps, SPEC)), entries
