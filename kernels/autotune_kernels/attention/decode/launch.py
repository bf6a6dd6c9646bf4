from collections.abc import Hashable

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.mainloop import with_mainloop
from autotune_kernels.attention.specs import for_async_copies, gluon_function
from autotune_kernels.op import Config, Launch


def launch(
    module: str, variant: str, problem: AttentionProblem, config: Config, draft: Launch, loop: Hashable, registers: int
) -> Launch:
    attend = gluon_function(module, f"attend_{variant}")
    constants = {"LOOP": loop, **for_async_copies(variant, problem, draft.arguments)}
    return with_mainloop(draft, attend, constants, num_warps=config["warps"], maxnreg=registers)
