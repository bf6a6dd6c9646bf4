import dataclasses

import torch

from autotune_kernels.attention import operands
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.mainloop import launch_of
from autotune_kernels.attention.sm90.sizes import Registers, query_stages, run_widths, starting_registers
from autotune_kernels.attention.specs import cache_specs, gluon_function
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.op import Config, Launch, Scratch
from autotune_kernels.runtime.targets import Target


def launches(
    problem: AttentionProblem, config: Config, draft: Launch, held_channels: int, registers: Registers, target: Target
) -> list[Launch]:
    kernel, (programs, splits) = gluon_function("sm90.prefill", "sm90_attention"), draft.grid
    spec = dataclasses.replace(draft.arguments["SPEC"], claims_tiles=config["claims_tiles"])
    arguments = {
        **draft.arguments,
        **{name: draft.arguments[name].rows for name in "kv"},
        "claimed": Scratch(splits, torch.int32) if spec.claims_tiles else None,
        "STAGES": config["stages"],
        "Q_STAGES": query_stages(problem),
        "Q_HELD": held_channels,
        "GROUPS": registers.consumers,
        "CONSUMER_REGISTERS": registers.consumer,
        "PRODUCER_REGISTERS": registers.producer,
        "SPEC": spec,
        "DEPENDENT_LAUNCH": spec.dependent_launch,
    }
    for (name, cache), (width, tail_width) in zip(
        cache_specs(problem, False, staged=True).items(), run_widths(problem), strict=True
    ):
        arguments[name] = dataclasses.replace(cache, width=width, tail_width=tail_width)
    for name in "qkv":
        if not operands.suits_tma(arguments[name]):
            raise UnsupportedError(f"the sm90 variant needs {name} in contiguous rows that are aligned to 16 bytes")
        if not operands.fits_one_descriptor(arguments[name]):
            raise UnsupportedError(f"the sm90 variant needs {name} to lie within 32 GiB")
    if config["persistent"]:
        programs = min(programs, max(target.multiprocessors // splits, 1))
    attend = launch_of(
        kernel, (programs, splits), arguments, num_warps=4, maxnreg=starting_registers(registers.consumers)
    )
    if not spec.claims_tiles:
        return [attend]
    return [launch_of(gluon_function("schedule.persistent", "reset_claims"), (splits,), arguments, num_warps=1), attend]
