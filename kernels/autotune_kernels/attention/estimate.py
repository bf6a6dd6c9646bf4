"""Ranks configs that cannot be timed, by a rough model of one multiprocessor fed with the compiler's figures."""

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.tiling import HOPPER, Tiling, ceil_div, tile_widths
from autotune_kernels.attention.work import pairs_seen
from autotune_kernels.kv.formats import KV_FORMATS
from autotune_kernels.op import Config, Resources
from autotune_kernels.targets import Target

# All in cycles of one multiprocessor.
_MATMUL_FLOPS = {80: 2048, 90: 4096, 100: 4096}
_CONSUMER_MATMUL_FLOPS = 512
_DRAM_BYTES = {80: 10, 90: 13, 100: 24}
_CONSUMER_DRAM_BYTES = 6
_L2_BYTES = 32
_SHARED_BYTES = 128
_LANES = 128
_LOAD_LATENCY = 1200
_START_UP = 4000
_COMBINE = 3000


def estimate_cycles(problem: AttentionProblem, config: Config, target: Target, resources: Resources) -> float:
    tiling = Tiling.of(problem, config, target)
    block_m, block_n = max(config["block_m"], 16), config["block_n"]
    warps = config.get("warps", block_m // 16)
    programs = tiling.kv_heads * tiling.jobs_per_kv_head * tiling.splits
    resident = min(_resident_programs(warps, resources, target), ceil_div(programs, target.multiprocessors))

    tokens = min(ceil_div(block_m, tiling.packed_heads), problem.q_len)
    keys = min(pairs_seen(problem) / problem.q_len + (tokens + block_n) / 2, problem.keys_read)
    tiles = ceil_div(ceil_div(round(keys), block_n), tiling.splits)
    shared, alone = _tile_cycles(problem, config, target, resources, warps, rereads=tiling.jobs_per_kv_head)
    waves = programs / (resident * target.multiprocessors)
    # The last wave leaves multiprocessors idle.
    cycles = (max(waves, 1) + 0.5 * (waves > 1)) * (_START_UP + tiles * max(resident * shared, alone))

    moved = 0.0
    if tiling.splits > 1:
        cycles += _COMBINE
        moved += 8 * problem.batch * problem.q_len * problem.heads * problem.v_head_dim * tiling.splits
    if config["staged"]:
        cycles += _COMBINE
        moved += 8 * problem.batch * problem.kv_heads * problem.keys_read * (problem.head_dim + problem.v_head_dim)
    return float(cycles + moved / (_L2_BYTES * target.multiprocessors))


def _resident_programs(warps: int, resources: Resources, target: Target) -> int:
    by_registers = 65_536 // (32 * warps * max(resources.registers, 32))
    by_shared_memory = (target.shared_memory + 1024) // (resources.shared_memory + 1024)
    return max(min(by_registers, by_shared_memory, 48 // warps, 16), 1)


def _tile_cycles(
    problem: AttentionProblem, config: Config, target: Target, resources: Resources, warps: int, rereads: int
) -> tuple[float, float]:
    """What one tile of keys costs a busy multiprocessor, and how long it takes a program that runs alone."""
    block_m, block_n = max(config["block_m"], 16), config["block_n"]
    k_width, v_width = tile_widths(problem)
    values = block_n * (k_width + v_width)
    dequantizes = problem.is_quantized and not config["staged"]
    warpgroups = target.capability == 90 and block_m >= 64 and warps >= 4

    rate = _MATMUL_FLOPS.get(target.capability, _CONSUMER_MATMUL_FLOPS) * (
        1 if warpgroups or target.capability < 90 else 0.6
    )
    matmul = 2 * max(block_m, 16 * warps if warpgroups else 0) * values / rate
    readers = max(block_m // (64 if warpgroups else max(block_m // warps, 16)), 1)
    per_score = 6 if config.get("unmasked_loop", True) else 8
    instructions = per_score * block_m * block_n + block_m * v_width + (0.3 + 2 * dequantizes * readers) * values
    issue = (instructions + 32 * warps * (100 + 4 * resources.spill_bytes)) / _LANES
    compute = max(matmul, 2 * values * (readers + 1) / _SHARED_BYTES)
    compute = max(compute, issue) if config["variant"] == HOPPER else max(compute, issue) + 0.5 * min(compute, issue)

    row_bytes = KV_FORMATS[problem.k_quant].row_bytes(k_width) + KV_FORMATS[problem.v_quant].row_bytes(v_width)
    loaded = block_n * row_bytes if dequantizes else 2 * values
    memory = max(loaded / _L2_BYTES, loaded / rereads / _DRAM_BYTES.get(target.capability, _CONSUMER_DRAM_BYTES))
    running = compute * max(8 / warps, 1)
    waiting = _LOAD_LATENCY / max(config["stages"] - 1, 1)
    # A little of whichever is hidden shows through, which also breaks ties.
    return max(compute, memory) + 0.05 * min(compute, memory), max(running, waiting) + 0.3 * min(running, waiting)
