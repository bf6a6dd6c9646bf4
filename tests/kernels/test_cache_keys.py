SCRIPT = """
import sys
from autotune_kernels.kv_cache.append_kernel import append_kernel
from autotune_kernels.attention.decode.stream_k import stream_k_decode_attention
from autotune_kernels.attention.schedule.stream_k import stream_k_portable_attention
from autotune_kernels.attention.common.combine_partials import combine_partials
from autotune_kernels.attention.sm90.prefill import sm90_attention
from autotune_kernels.attention.sm90.swap_ab.kernel import sm90_swap_ab_attention
from autotune_kernels.attention.common.combine_splits import combine_splits
from autotune_kernels.attention.decode.warp_split import warp_split_attention
from autotune_kernels.attention.common.staging import stage_kv
from autotune_kernels.attention.portable.kernel import portable_attention
from autotune_kernels.attention.decode.swap_ab import swap_ab_attention
from autotune_kernels.runtime.triton_internals import settle_hash

kernels = [append_kernel, sm90_attention, combine_splits, stage_kv, portable_attention]
kernels += [swap_ab_attention, warp_split_attention, sm90_swap_ab_attention]
kernels += [stream_k_portable_attention, stream_k_decode_attention, combine_partials]
for kernel in kernels[:: int(sys.argv[1])]:
    settle_hash(kernel)
    kernel.cache_key
print([kernel.cache_key for kernel in kernels])
"""


def test_a_kernels_key_does_not_depend_on_which_ran_before(run_compiling):
    assert run_compiling("-c", SCRIPT, 1) == run_compiling("-c", SCRIPT, -1)
