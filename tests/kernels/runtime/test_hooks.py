SCRIPT = """
from triton import knobs
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.runtime.launching import compile_plan
from autotune_kernels.runtime.targets import KNOWN_TARGETS

knobs.runtime.jit_post_compile_hook = lambda fn, **others: print(config["variant"], fn.name)
fields = {"phase": "decode", "head_dim": 128, "seqlen": 4096, "kv_quant": "q8_0"}
target, problem = KNOWN_TARGETS["sm86"], AttentionProblem.from_fields(fields)
configs = {config["variant"]: config for config in reversed(ATTENTION.default_configs(problem, target))}
for config in configs.values():
    compile_plan(ATTENTION.plan(problem, config, ATTENTION.make_inputs(problem, "meta", 0), target), target)
"""


def test_kernels_compile_under_a_jit_hook_and_it_hears_of_them(run_compiling):
    heard = run_compiling("-c", SCRIPT).splitlines()
    assert {"portable split_kv_attention", "swap_ab split_kv_attention"} <= set(heard)
