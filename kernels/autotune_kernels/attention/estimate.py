"""Ranks configs that cannot be timed, by a rough model of one SM fed with the compiler's figures."""

import math
from typing import NamedTuple

from autotune_kernels.arithmetic import ceil_div
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import Tiling, gains_from_stream_k
from autotune_kernels.attention.tiles import tile_widths
from autotune_kernels.attention.work import pairs_seen
from autotune_kernels.op import Config, Resources
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.runtime.targets import Target

# What one SM does in a cycle.
_MATMUL_FLOPS = {80: 2048, 90: 4096, 100: 4096}
_CONSUMER_MATMUL_FLOPS = 512
_DRAM_BYTES = {80: 10, 90: 19, 100: 24}
_CONSUMER_DRAM_BYTES = 6
_L2_BYTES = 32
_SHARED_BYTES = 128
_LANES = 128
_SHARE_WITHOUT_WARPGROUPS = 0.6

# The rest are fitted, by least squares on log times, to the presets' trials on an H200. Cycles:
_TILE_LATENCY = 260
_LOAD_LATENCY = 1200
_START_UP = 1800
_SECOND_LOOP = 1100
_HOPPER_START_UP = 3100
_COMBINE = 7600
_COMBINE_PER_SPLIT = 19
_STAGING = 2200
# Instructions:
_PER_SCORE = 12
_PER_MASKED_SCORE = 15
_PER_VALUE = 0.11
_PER_CODE = 2.7
_PER_THREAD = 22
_PER_SPILLED_BYTE = 2
_PER_SHARED_ROW = 5.2
# Factors:
_STAGED_BYTES = 1.6
_WARPS_TO_FILL = 4.4
_OUT_OF_REGISTERS = 1.2
_SHOWING_UNDER_MATMUL = 0.63
_SHOWING_UNDER_HOPPER_MATMUL = 0.019
_SHOWING_UNDER_MEMORY = 0.037
_SHOWING_UNDER_LATENCY = 0.2
_SHOWING_UNDER_OTHERS = 0.18
_FIRST_TILE = 0.35
_LAST_WAVE = 0.32

_RAGGED_WITHOUT_STREAM_K = 1.3
"""Not fitted: evenly spread lengths take 1.04 to 1.3 times as long, and one long sequence among short ones 3 times."""


class Traits(NamedTuple):
    """What the model needs to know of a variant's config."""

    math_warps: int
    matmul_rows: int
    """Tensor cores multiply 16 rows, however few the tile has, or 8 as their right operand."""
    tiles_ahead: int
    is_warp_specialized: bool = False
    hides_softmax: bool = False
    """Under another tile's matmul."""


def estimate_cycles(
    problem: AttentionProblem, config: Config, target: Target, resources: Resources, tiling: Tiling, traits: Traits
) -> float:
    block_m, block_n, warps = traits.matmul_rows, config["block_n"], traits.math_warps
    programs = round(tiling.kv_heads * tiling.work_per_kv_head * tiling.shares)
    resident = min(_resident_programs(warps, resources, target), ceil_div(programs, target.multiprocessors))

    tokens = min(ceil_div(block_m, tiling.packed_heads), problem.q_len)
    keys = min(pairs_seen(problem) / problem.q_len + (tokens + block_n) / 2, problem.keys_read)
    most_keys = min(2 * keys, problem.keys_read)
    tiles, most_tiles = (math.ceil(ceil_div(round(count), block_n) / tiling.shares) for count in (keys, most_keys))
    compute = _compute_cycles(problem, config, target, resources, traits)
    busy = _overlapped(compute, _memory_cycles(problem, config, target, tiling), _SHOWING_UNDER_MEMORY)
    running = compute * max(_WARPS_TO_FILL / warps, 1) + _TILE_LATENCY
    alone = _overlapped(running, _LOAD_LATENCY / traits.tiles_ahead, _SHOWING_UNDER_LATENCY)

    # A program's first tile also waits for its instructions, and a second loop has to fill the pipeline again.
    start_up = _START_UP + _FIRST_TILE * running + _SECOND_LOOP * config.get("unmasked_loop", False)
    waves = programs / (resident * target.multiprocessors)
    # A last, partial wave leaves SMs idle.
    waves = waves + _LAST_WAVE * min(-waves % 1, waves - 1) if waves > 1 else 1
    cycles = waves * (start_up + tiles * _overlapped(resident * busy, alone, _SHOWING_UNDER_OTHERS))
    cycles = max(cycles, start_up + most_tiles * _overlapped(busy, alone, _SHOWING_UNDER_OTHERS))
    if traits.is_warp_specialized:
        cycles += _HOPPER_START_UP * (1 if config.get("persistent") else waves)
    if gains_from_stream_k(problem) and not tiling.workers:
        cycles *= _RAGGED_WITHOUT_STREAM_K
    return float(cycles + _other_launches_cycles(problem, config, target, tiling))


def _other_launches_cycles(problem: AttentionProblem, config: Config, target: Target, tiling: Tiling) -> float:
    cycles = 0.0
    if tiling.pieces > 1:
        partials = 8 * problem.batch * problem.q_len * problem.heads * problem.v_head_dim * tiling.pieces
        cycles += _COMBINE + _COMBINE_PER_SPLIT * tiling.pieces + partials / (_L2_BYTES * target.multiprocessors)
    if config.get("staged"):
        values = tiling.kv_heads * problem.keys_read * (problem.head_dim + problem.v_head_dim)
        cycles += _STAGING + _STAGED_BYTES * values / (_dram_bytes(target) * target.multiprocessors)
    return cycles


def _dram_bytes(target: Target) -> int:
    return _DRAM_BYTES.get(target.capability, _CONSUMER_DRAM_BYTES)


def _resident_programs(warps: int, resources: Resources, target: Target) -> int:
    by_registers = 65_536 // (32 * warps * max(resources.registers, 32))
    by_shared_memory = (target.shared_memory + 1024) // (resources.shared_memory + 1024)
    return max(min(by_registers, by_shared_memory, 48 // warps, 16), 1)


def _overlapped(first: float, second: float, showing: float) -> float:
    """Two costs that run side by side. A share of the smaller still shows."""
    return max(first, second) + showing * min(first, second)


def _memory_cycles(problem: AttentionProblem, config: Config, target: Target, tiling: Tiling) -> float:
    """To load one tile of keys. Of the work tiles that read it, all but one find it in L2."""
    k_width, v_width = tile_widths(problem)
    row_bytes = KV_FORMATS[problem.k_quant].row_bytes(k_width) + KV_FORMATS[problem.v_quant].row_bytes(v_width)
    loaded: int = config["block_n"] * (2 * (k_width + v_width) if config.get("staged") else row_bytes)
    return max(loaded / _L2_BYTES, loaded / tiling.work_per_kv_head / _dram_bytes(target))


def _compute_cycles(
    problem: AttentionProblem, config: Config, target: Target, resources: Resources, traits: Traits
) -> float:
    """What one tile of keys costs an SM that is kept busy."""
    block_m, block_n, warps = traits.matmul_rows, config["block_n"], traits.math_warps
    k_width, v_width = tile_widths(problem)
    values = block_n * (k_width + v_width)

    # How Triton lays the warps out: down the rows, or else across the columns, where each may repeat another's work.
    warpgroups = target.capability == 90 and block_m >= 64 and warps >= 4
    by_rows = warpgroups or block_m >= v_width
    repeats = max(16 * warps / block_m if by_rows else 8 * warps / block_n, 1)
    kv_readers = ceil_div(block_m, 64) if warpgroups else warps if by_rows else 1
    q_readers = 1 if by_rows else warps

    rate = _MATMUL_FLOPS.get(target.capability, _CONSUMER_MATMUL_FLOPS)
    matmul = 2 * block_m * block_n * (repeats * k_width + v_width) / rate
    if target.capability >= 90 and not warpgroups:
        matmul /= _SHARE_WITHOUT_WARPGROUPS
    shared = 2 * (values * (kv_readers + 1) + q_readers * config["block_m"] * (k_width + block_n)) / _SHARED_BYTES

    scores = repeats * max(config["block_m"], 8) * block_n
    per_score = _PER_SCORE if config.get("unmasked_loop", True) else _PER_MASKED_SCORE
    dequantizes = problem.is_quantized and not config.get("staged")
    per_value = _PER_VALUE + _PER_CODE * dequantizes * (1 if warpgroups else kv_readers)
    per_thread = _PER_THREAD + _PER_SPILLED_BYTE * resources.spill_bytes
    if not by_rows and warps > 1:
        per_thread += _PER_SHARED_ROW * config["block_m"]
    issue = (per_score * scores + block_m * v_width + per_value * values + 32 * warps * per_thread) / _LANES
    if resources.registers == 255:
        issue *= _OUT_OF_REGISTERS
    showing = _SHOWING_UNDER_HOPPER_MATMUL if traits.hides_softmax else _SHOWING_UNDER_MATMUL
    return _overlapped(max(matmul, shared), issue, showing)
