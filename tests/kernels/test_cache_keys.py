SCRIPT = """
import sys
from autotune_kernels.device.append import append_kernel
from autotune_kernels.device.balanced_streaming import balanced_streaming_attention
from autotune_kernels.device.balancing import balanced_tiled_attention
from autotune_kernels.device.combining_pieces import combine_pieces
from autotune_kernels.device.hopper import hopper_attention
from autotune_kernels.device.hopper_transposed import hopper_transposed_attention
from autotune_kernels.device.combining_splits import combine_splits
from autotune_kernels.device.sliced import sliced_attention
from autotune_kernels.device.staging import stage_kv
from autotune_kernels.device.tiled import tiled_attention
from autotune_kernels.device.transposed import transposed_attention
from autotune_kernels.triton_internals import settle_hash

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
