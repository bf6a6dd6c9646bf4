"""A latent row is read in two runs of channels, each a power of two: V's, and a tail that only K has."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.attention.common.arguments import Cache, CacheSpec, WorkTile
from autotune_kernels.attention.decode.kv_copy import Runs, fetch_tile, make_buffers, tile_at
from autotune_kernels.runtime.numerics import rows_to_fp16

COPIES = gl.constexpr(2)
"""The groups of copies that a tile takes."""


@gluon.constexpr_function
def tail_of(keys: CacheSpec, values: CacheSpec) -> CacheSpec:
    return keys.with_dim(keys.dim - values.dim)


@gluon.jit
def like_the_keys(runs: gl.tuple, scale: gl.tensor, K: gl.constexpr) -> tuple[gl.tuple, gl.tensor]:
    """The queries' runs in the type that the keys will have, and each row's new scale."""
    if K.planes > 1 and runs[0].dtype == gl.bfloat16:
        runs, powers = rows_to_fp16(runs)
        scale *= gl.convert_layout(powers, scale.type.layout)
    return runs, scale


@gluon.jit
def make_latent_buffers(STAGES: gl.constexpr, KEYS: gl.constexpr, K: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return make_buffers(STAGES, KEYS, V), make_buffers(STAGES, KEYS, tail_of(K, V))


@gluon.jit
def fetch_latent(
    buffers: gl.tuple,
    stage: gl.tensor,
    k: Cache,
    work: WorkTile,
    runs: Runs,
    MAY_LEAD: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    fetch_tile(tile_at(buffers[0], stage), k, work, runs, MAY_LEAD, V, SPEC)
    fetch_tile(tile_at(buffers[1], stage), k, work, runs, MAY_LEAD, V, SPEC, V.dim)
