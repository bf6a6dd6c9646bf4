"""A chunk of queries against a quantized cache on Hopper, in Gluon, with no 16-bit copy of K or V in any memory.

It computes K·Qᵀ and Vᵀ·Pᵀ, since only the left operand of Hopper's matmul can come from registers, where K and V are
dequantized. One warpgroup loads, one turns keys into weights, and one for each 128 of V's channels sums the values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from autotune_kernels.device.addressing import admit_next_kernel, await_earlier_kernels
from autotune_kernels.device.arguments import Cache, Lengths, Outputs, ScoreTerms, Strided
from autotune_kernels.device.hopper_handover import GROUP_CHANNELS, STAGES, Handover, make_handover
from autotune_kernels.device.hopper_rings import await_tile, await_vacancy, release_tile
from autotune_kernels.device.hopper_summing import sum_values
from autotune_kernels.device.hopper_weighing import weigh_keys
from autotune_kernels.device.numerics import LOG2_E
from autotune_kernels.device.transposed_jobs import Job, Sizes, has_rows, locate_job
from autotune_kernels.device.transposed_loading import fetch_tile, make_buffers, next_stage, tile_at


@gluon.jit
def load_codes(
    k: Cache,
    v: Cache,
    k_buffers: gl.tuple,
    v_buffers: gl.tuple,
    handover: Handover,
    lengths: Lengths,
    job: Job,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Refills a tile's buffer of K once its weights are there, and of V once they are free."""
    for first_tile in range(STAGES):
        fetch_tile(tile_at(k_buffers, first_tile), k, lengths, job, first_tile, K, SPEC)
        fetch_tile(tile_at(v_buffers, first_tile), v, lengths, job, first_tile, V, SPEC)
    async_copy.wait_group(0)
    mbarrier.arrive(handover.started.index(0))
    stage = 0
    for tile in range(job.tiles):
        await_tile(handover.weights, tile)
        fetch_tile(tile_at(k_buffers, stage), k, lengths, job, tile + STAGES, K, SPEC)
        async_copy.wait_group(0)
        release_tile(handover.weights, tile)
        await_vacancy(handover.weights, tile + 2)  # which is this tile's buffer again
        fetch_tile(tile_at(v_buffers, stage), v, lengths, job, tile + STAGES, V, SPEC)
        stage = next_stage(k_buffers, stage)
    async_copy.wait_group(0)


@gluon.jit(do_not_specialize=Sizes._fields)
def hopper_transposed_attention(
    q: Strided,
    k: Cache,
    v: Cache,
    outputs: Outputs,
    lengths: Lengths,
    terms: ScoreTerms,
    softmax_scale: gl.tensor,
    q_len: gl.tensor,
    seqlen: gl.tensor,
    appended: gl.tensor,
    window_left: gl.tensor,
    window_right: gl.tensor,
    table_stride: gl.tensor,
    kv_heads: gl.tensor,
    first_head: gl.tensor,
    sections: gl.tensor,
    row_tiles: gl.tensor,
    section_heads: gl.tensor,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    SPEC: gl.constexpr,
) -> None:
    """Takes its arguments as `tiled_attention` does."""
    SUMMING_GROUPS: gl.constexpr = V.dim // GROUP_CHANNELS
    handover = make_handover(BLOCK_M, BLOCK_N, SUMMING_GROUPS)
    k_buffers, v_buffers = make_buffers(STAGES, BLOCK_N, K), make_buffers(STAGES, BLOCK_N, V)
    sizes = Sizes(
        q_len, seqlen, appended, window_left, window_right, table_stride, kv_heads, first_head, sections, row_tiles,
        section_heads,
    )  # fmt: skip
    scale = softmax_scale * LOG2_E
    await_earlier_kernels(SPEC.dependent_launch)
    admit_next_kernel(SPEC.dependent_launch)
    job = locate_job(lengths, sizes, BLOCK_M, BLOCK_N, SPEC)
    if not has_rows(job, SPEC):
        return
    # The first partition has the registers that the others leave.
    if SUMMING_GROUPS == 1:
        gl.warp_specialize(
            [
                (weigh_keys, (q, k, k_buffers, handover, terms, job, scale, K, SPEC)),
                (sum_values, (v, v_buffers, handover, outputs, job, 0, V, SPEC)),
                (load_codes, (k, v, k_buffers, v_buffers, handover, lengths, job, K, V, SPEC)),
            ],
            [4, 4],
            [224, 56],
        )
    else:
        gl.warp_specialize(
            [
                (weigh_keys, (q, k, k_buffers, handover, terms, job, scale, K, SPEC)),
                (sum_values, (v, v_buffers, handover, outputs, job, 0, V, SPEC)),
                (sum_values, (v, v_buffers, handover, outputs, job, 1, V, SPEC)),
                (load_codes, (k, v, k_buffers, v_buffers, handover, lengths, job, K, V, SPEC)),
            ],
            [4, 4, 4],
            [168, 168, 32],
        )
