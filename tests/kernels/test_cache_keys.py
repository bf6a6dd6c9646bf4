SCRIPT = """
import sys
from autotune_kernels.kv_cache.append_kernel import append_kernel
from autotune_kernels.attention.decode.stream_k import balanced_streaming_attention
from autotune_kernels.attention.schedule.stream_k import balanced_tiled_attention
from autotune_kernels.attention.common.combine_partials import combine_pieces
from autotune_kernels.attention.sm90.prefill import hopper_attention
from autotune_kernels.attention.sm90.swap_ab.kernel import hopper_transposed_attention
from autotune_kernels.attention.common.combine_splits import combine_splits
from autotune_kernels.attention.decode.warp_split import sliced_attention
from autotune_kernels.attention.common.staging import stage_kv
from autotune_kernels.attention.portable.kernel import tiled_attention
from autotune_kernels.attention.decode.swap_ab import transposed_attention
from autotune_kernels.runtime.triton_internals import settle_hash

kernels = [append_kernel, hopper_attention, combine_splits, stage_kv, tiled_attention]
kernels += [transposed_attention, sliced_attention, hopper_transposed_attention]
kernels += [balanced_tiled_attention, balanced_streaming_attention, combine_pieces]
for kernel in kernels[:: int(sys.argv[1])]:
    settle_hash(kernel)
    kernel.cache_key
print([kernel.cache_key for kernel in kernels])
"""


def test_a_kernels_key_does_not_depend_on_which_ran_before(run_compiling):
    assert run_compiling("-c", SCRIPT, 1) == run_compiling("-c", SCRIPT, -1)
