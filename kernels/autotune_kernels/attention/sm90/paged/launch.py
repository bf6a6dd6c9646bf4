import torch
import triton.language as tl

from autotune_kernels.attention import operands
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.mainloop import launch_of
from autotune_kernels.attention.schedule.tiling import STAGING_BYTES
from autotune_kernels.attention.sm90.paged.staging import Staging, stage_pages
from autotune_kernels.attention.sm90.sizes import Registers, held_channels, query_stages, starting_registers
from autotune_kernels.attention.specs import for_async_copies, gluon_function
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.op import Config, Launch, Scratch
from autotune_kernels.runtime.targets import Target

_ROOM_FOR_TILES = 192
"""Of a consumer's registers. The previous tile's weights need some of it too."""
_STAGERS_PER_SM = 4
"""As many as have 128 registers each."""


def launches(problem: AttentionProblem, config: Config, draft: Launch, target: Target) -> list[Launch]:
    kernel, q = gluon_function("sm90.paged.kernel", "sm90_paged_attention"), draft.arguments["q"]
    arguments = {**draft.arguments, **for_async_copies("sm90_paged", problem, draft.arguments)}
    if not operands.suits_tma(q._replace(token_stride=1)):
        raise UnsupportedError("the sm90_paged variant needs q in contiguous rows that are aligned to 16 bytes")
    if not problem.is_quantized:  # a thread's keys are then constant offsets apart, which need no instructions
        arguments |= {name: operands.with_constant_token_stride(arguments[name]) for name in "kv"}
    registers = Registers(consumers=2, producer=56 if problem.is_quantized else 40)
    arguments |= {
        "staging": _staging(problem, config, q.data.dtype) if config["staged_reads"] else None,
        "STAGES": config["stages"],
        "Q_STAGES": query_stages(problem),
        "Q_HELD": held_channels(problem, config["block_n"], _ROOM_FOR_TILES - config["block_n"] // 4),
        "CONSUMER_REGISTERS": registers.consumer,
        "PRODUCER_REGISTERS": registers.producer,
    }
    attend = launch_of(kernel, draft.grid, arguments, num_warps=4, maxnreg=starting_registers(2))
    if not config["staged_reads"]:
        return [attend]
    stagers = (_STAGERS_PER_SM * target.multiprocessors,)
    return [launch_of(stage_pages, stagers, arguments, num_warps=4, maxnreg=512 // _STAGERS_PER_SM), attend]


def _staging(problem: AttentionProblem, config: Config, dtype: torch.dtype) -> Staging:
    dtype, block_n = torch.float16 if problem.is_quantized else dtype, config["block_n"]
    tiles = STAGING_BYTES // (2 * block_n * (problem.head_dim + problem.v_head_dim))
    k, v = (Scratch(tiles * block_n * dim, dtype) for dim in (problem.head_dim, problem.v_head_dim))
    return Staging(k, v, config["staged_reads"], tl.constexpr(tiles))
