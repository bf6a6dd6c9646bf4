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
_WARPS_TO_FILL = 6
_SHARE_WITHOUT_WARPGROUPS = 0.6
_TILE_LATENCY = 300
_LOAD_LATENCY = 1200
_START_UP = 2500
_HOPPER_START_UP = 6000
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
    # A last, partial wave leaves multiprocessors idle.
    waves = waves + 0.5 if waves > 1 else 1
    cycles = waves * (_START_UP + tiles * _overlapped(resident * shared, alone, 0.3))
    if config["variant"] == HOPPER:
        cycles += _HOPPER_START_UP * (1 if config["persistent"] else waves)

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
    compute = _compute_cycles(problem, config, target, resources, warps)
    k_width, v_width = tile_widths(problem)
    row_bytes = KV_FORMATS[problem.k_quant].row_bytes(k_width) + KV_FORMATS[problem.v_quant].row_bytes(v_width)
    loaded = config["block_n"] * (2 * (k_width + v_width) if config["staged"] else row_bytes)
    memory = max(loaded / _L2_BYTES, loaded / rereads / _DRAM_BYTES.get(target.capability, _CONSUMER_DRAM_BYTES))
    running = compute * max(_WARPS_TO_FILL / warps, 1) + _TILE_LATENCY
    waiting = _LOAD_LATENCY / max(config["stages"] - 1, 1)
    return _overlapped(compute, memory, 0.1), _overlapped(running, waiting, 0.3)


def _overlapped(first: float, second: float, showing: float) -> float:
    """Two costs that run side by side. A share of the smaller still shows."""
    return max(first, second) + showing * min(first, second)


def _compute_cycles(
    problem: AttentionProblem, config: Config, target: Target, resources: Resources, warps: int
) -> float:
    block_m, block_n = max(config["block_m"], 16), config["block_n"]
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
    shared = 2 * (values * (kv_readers + 1) + q_readers * block_m * (k_width + block_n)) / _SHARED_BYTES

    scores = repeats * max(config["block_m"], 8) * block_n
    per_score = 6 if config.get("unmasked_loop", True) else 7
    per_value = 0.3 + 3.5 * (problem.is_quantized and not config["staged"]) * (1 if warpgroups else kv_readers)
    per_thread = 100 + resources.spill_bytes + (0 if by_rows or warps == 1 else 2 * block_m)
    issue = (per_score * scores + block_m * v_width + per_value * values + 32 * warps * per_thread) / _LANES
    return _overlapped(max(matmul, shared), issue, 0.1 if config["variant"] == HOPPER else 0.8)
