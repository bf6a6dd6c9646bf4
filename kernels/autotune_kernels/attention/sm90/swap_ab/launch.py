from autotune_kernels.attention import operands
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.mainloop import launch_of
from autotune_kernels.attention.specs import for_async_copies, gluon_function
from autotune_kernels.op import Launch


def launch(problem: AttentionProblem, draft: Launch, registers: int) -> Launch:
    kernel = gluon_function("sm90.swap_ab.kernel", "sm90_swap_ab_attention")
    arguments = {**draft.arguments, **for_async_copies("sm90_swap_ab", problem, draft.arguments)}
    # TMA needs rows of 16 bytes, as the scales of 256 channels are.
    parts = [part for name in "kv" for part in operands.strided_parts(arguments[name])]
    by_tma = (
        not problem.page_size and problem.head_dim == problem.v_head_dim == 256 and all(map(operands.suits_tma, parts))
    )
    return launch_of(kernel, draft.grid, {**arguments, "BY_TMA": by_tma}, num_warps=4, maxnreg=registers)
