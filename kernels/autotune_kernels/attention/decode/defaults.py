"""The default for a decode of a 16-bit cache, where one tile holds a KV head's rows. Only Hopper has been timed.

The memory is kept busy by a certain amount of loads under way. So the fewer programs there are, the more each loads.
"""

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import SLICED, TILED, TRANSPOSED, Tiling, uses_stream_k
from autotune_kernels.attention.schedule.whole_sequences import FEWEST_BUSY
from autotune_kernels.op import Config
from autotune_kernels.runtime.targets import Target

_FEWEST_KEYS_FOR_SMALL_TILES = 256
"""In a small batch. Below this the default is `tiled`, whose longer tiles make fewer splits."""
_FEWEST_KEYS_FOR_LARGE_TILES = 256
"""In a large batch. Below this a program's start takes much of its time, and many small programs hide that best."""
_MOST_KEYS_IN_WAVES = 4096
"""Longer sequences pay for being divided."""
MOST_SHORT_SEQUENCES_TO_DIVIDE = 256
"""Finding a worker among them, and publishing and combining their pieces, all take longer the more there are."""


def default_for_16_bits(problem: AttentionProblem, target: Target) -> Config | None:
    if target.capability != 90 or problem.phase != "decode":
        return None
    # With 8 rows, `transposed` has half the matmuls, and nothing to merge at its end.
    variant = SLICED if problem.q_len * problem.group_size > 8 else TRANSPOSED
    if problem.head_dim + problem.v_head_dim > 256:  # such heads are as fast in plain Triton, unless that is balanced
        config = _config(TRANSPOSED, 64, 4, 1, 2)
        return config if uses_stream_k(problem, config | {"variant": TILED}) else None
    crowding = problem.batch * problem.kv_heads / target.multiprocessors
    if not uses_stream_k(problem, _small_tiles(problem, variant)):
        return _without_stream_k(problem, variant, crowding)
    if crowding > 1:
        return _for_a_crowded_card(problem, variant, crowding, target)
    # Alone on its SM, a whole sequence needs ample loads. Divided ones end more evenly in small tiles.
    large_tiles = _large_tiles(problem, variant)
    stays_whole = crowding >= FEWEST_BUSY and Tiling.of(problem, large_tiles, target).stays_whole
    return large_tiles if stays_whole else _small_tiles(problem, variant)


def _without_stream_k(problem: AttentionProblem, variant: str, crowding: float) -> Config | None:
    """`crowding` is the programs for each SM, if no sequence is split."""
    if 0.5 < crowding <= 1:
        return _large_tiles(problem, variant) | {"splits_per_sm": 1}
    one_stage_will_do = variant == TRANSPOSED and _is_narrow(problem)
    if 4 < crowding <= 8 and one_stage_will_do:  # and then all run at once
        return _config(TRANSPOSED, 64, 2, 1, 8)
    # A second wave of small programs would fill the SMs that end first, and leave the others idle.
    small_at_once = 4 if variant == SLICED and not _is_narrow(problem) else 6
    if crowding > small_at_once and problem.keys_read >= _FEWEST_KEYS_FOR_LARGE_TILES:
        # With more loads under way than it takes, some SMs get ahead, and the waves end unevenly.
        return _large_tiles(problem, variant) | {"stages": 1 if one_stage_will_do else 2}
    is_worth_it = crowding > 1 or problem.keys_read >= _FEWEST_KEYS_FOR_SMALL_TILES
    return _small_tiles(problem, variant) if is_worth_it else None


def _for_a_crowded_card(problem: AttentionProblem, variant: str, crowding: float, target: Target) -> Config:
    """The fewest loads under way that keep sequences whole. With more, those on fuller SMs fall behind."""
    small_tiles = _small_tiles(problem, SLICED)  # two such programs gain from the shorter loop, however few the rows
    if crowding > 4:  # whole sequences take waves, and the last is thin, or long
        if problem.keys_read > _MOST_KEYS_IN_WAVES:
            return small_tiles
        if _is_narrow(problem):
            return small_tiles if problem.batch <= MOST_SHORT_SEQUENCES_TO_DIVIDE else _large_tiles(problem, SLICED)
        return _config(variant, 128, 4, 1, 2)
    keys = small_tiles["block_n"]
    four_short, three_long = _config(variant, keys, 2, 1, 4), _config(variant, 2 * keys, 2, 1, 3)
    if crowding <= 2:
        candidates = [small_tiles, small_tiles | {"stages": 3}]
    else:
        candidates = [three_long] if crowding < 2.5 else [four_short, three_long]
    return next((config for config in candidates if Tiling.of(problem, config, target).stays_whole), small_tiles)


def _is_narrow(problem: AttentionProblem) -> bool:
    return problem.head_dim + problem.v_head_dim == 128


def _small_tiles(problem: AttentionProblem, variant: str) -> Config:
    return _config(variant, 64 if _is_narrow(problem) else 32, 2, 2, 2)


def _large_tiles(problem: AttentionProblem, variant: str) -> Config:
    if _is_narrow(problem):
        return _config(variant, 128, 4, 2, 2)
    return _config(variant, 64, 2 if variant == SLICED else 4, 2, 2)  # a slice pays for its sums with 32 keys


def _config(variant: str, block_n: int, warps: int, stages: int, splits_per_sm: int) -> Config:
    tile = {"block_m": 16 if variant == SLICED else 8, "block_n": block_n, "warps": warps, "stages": stages}
    return {"variant": variant, **tile, "staged": False, "splits_per_sm": splits_per_sm}
