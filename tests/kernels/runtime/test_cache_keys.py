SCRIPT = """
import sys
from triton.runtime.jit import JITCallable
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.samples import sample_defaults
from autotune_kernels.kv_cache.append_kernel import append_kernel
from autotune_kernels.op import Launch
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from autotune_kernels.runtime.triton_internals import settle_hashes

target, launches = KNOWN_TARGETS["sm90"], [Launch(append_kernel, (), {})]
for problem, config in sample_defaults(target):
    launches += ATTENTION.plan(problem, config, ATTENTION.make_inputs(problem, "meta", 0), target)


def keys_of(launch):
    settle_hashes(launch.kernel, launch.arguments)
    return [each.cache_key for each in (launch.kernel, *launch.arguments.values()) if isinstance(each, JITCallable)]


for launch in launches[:: int(sys.argv[1])]:
    keys_of(launch)
print([keys_of(launch) for launch in launches])
"""


def test_a_kernels_key_does_not_depend_on_which_ran_before(run_compiling):
    assert run_compiling("-c", SCRIPT, 1) == run_compiling("-c", SCRIPT, -1)
