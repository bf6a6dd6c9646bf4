import dataclasses

from autotune_kernels.attention.portable.kernel import attend_portable
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.mainloop import with_mainloop
from autotune_kernels.attention.specs import cache_specs
from autotune_kernels.op import Config, Launch


def launch(problem: AttentionProblem, config: Config, draft: Launch, registers: int | None) -> Launch:
    # It looks up each key's page, and so need not start at a run of one.
    spec = dataclasses.replace(draft.arguments["SPEC"], page_run=1, integer_values=config.get("integer_values", False))
    constants = {
        "LOOP": config.get("unmasked_loop", False),
        "SPEC": spec,
        **cache_specs(problem, True, staged=spec.staged),
    }
    options = {"num_warps": config["warps"], "num_stages": config["stages"], "maxnreg": registers}
    return with_mainloop(draft, attend_portable, constants, **options)
